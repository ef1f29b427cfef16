"""What the step asks of the model that it trains."""

from typing import Any, Protocol

import jax
from flax import nnx
from jax import Array

from siglip_jax.models.config import Compute
from siglip_jax.models.layers import Keys
from siglip_jax.models.weights import Weights


class Network(Protocol):
    """A model without its arrays. Those are flat and named, and include "log_scale" and "bias"."""

    @property
    def width(self) -> int:
        """Of the embeddings."""

    @property
    def shapes(self) -> dict[str, jax.ShapeDtypeStruct]: ...

    def init(self, key: Array) -> Weights:
        """Fresh arrays, at least for all that the starting model may lack."""

    def is_parameter(self, name: str) -> bool:
        """Whether an array can be trained, as a running mean cannot."""

    def build(self, weights: Weights, compute: Compute, key: Array | None = None) -> nnx.Module:
        """`key` seeds any random streams that the module keeps."""

    def encode(
        self, model: Any, tower: str, inputs: Any, keys: Keys, valid: Array | None = None
    ) -> tuple[Array, Weights]:
        """Embeddings by what `build` gave, and any new running statistics.

        With `keys`, one for each row, dropout applies. With `valid`, which marks the rows that are
        not padding, batch norms use the batch's own statistics.
        """
