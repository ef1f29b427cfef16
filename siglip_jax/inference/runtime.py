"""What a `Model` asks of whatever runs its towers."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import numpy as np

from siglip_jax.models.config import ModelConfig

Tower = Literal["image", "text"]
TOWERS: tuple[Tower, ...] = ("image", "text")
Items = Sequence[Any] | np.ndarray
Prepare = Callable[[Any], np.ndarray]  # from a slice of the items to a tower's input

MAX_ROWS = 256


class Runtime(Protocol):
    def embed(self, tower: Tower, items: Items, prepare: Prepare) -> np.ndarray:
        """Unit embeddings [len(items), width]."""


def rows_that_fit(config: ModelConfig, tower: Tower, activations: int) -> int:
    """The largest batch, a power of two, whose widest activation has at most so many elements."""
    widest = getattr(config, tower).widest_activation
    return min(2 ** (max(1, activations // widest).bit_length() - 1), MAX_ROWS)


def example_input(config: ModelConfig, tower: Tower) -> np.ndarray:
    """One row, with the shape and type that an exported tower takes."""
    return getattr(config, tower).example()
