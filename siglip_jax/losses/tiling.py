"""One block of pairs on one device, visited tile by tile, so that no N×M array exists."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from siglip_jax.losses.rows import Rows
from siglip_jax.losses.sums import Sums, add

TileFunction = Callable[[Rows, Rows], Sums]


def default_tile_size() -> int:
    # A CPU wants the tile in its cache; an accelerator wants few, large products.
    return 1024 if jax.default_backend() == "cpu" else 4096


class _Split(NamedTuple):
    """`rows` cut into `tiles` equal tiles. The last one steps back rather than overrun."""

    rows: int
    tiles: int
    size: int

    @classmethod
    def of(cls, rows: int, largest: int) -> "_Split":
        lanes = math.gcd(largest, 128)
        size = min(rows, lanes * math.ceil(rows / math.ceil(rows / largest) / lanes))
        return cls(rows, math.ceil(rows / size), size)

    def start(self, index: Array) -> Array:
        return jnp.minimum(index * self.size, self.rows - self.size)

    def window(self, tree: Any, index: Array) -> Any:
        start = self.start(index)
        return jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, self.size), tree)

    def take(self, rows: Rows, index: Array) -> Rows:
        tile = self.window(rows, index)
        if self.rows % self.size == 0:
            return tile
        unseen = self.start(index) + jnp.arange(self.size) >= index * self.size
        return tile._replace(valid=unseen if tile.valid is None else unseen & tile.valid)

    def add_to(self, whole: Any, part: Any, index: Array) -> Any:
        return jax.tree.map(
            lambda leaf, new: lax.dynamic_update_slice_in_dim(leaf, new, self.start(index), 0),
            whole,
            add(self.window(whole, index), part),
        )


def add_block(function: TileFunction, images: Rows, texts: Rows, sums: Sums, size: int) -> Sums:
    """`sums` plus `function` of every tile, of at most `size` × `size` pairs, of images × texts."""
    down, across = _Split.of(images.length, size), _Split.of(texts.length, size)
    if down.tiles == across.tiles == 1:
        return add(sums, function(images, texts))

    def add_tile(index: Array, sums: Sums) -> Sums:
        i, j = jnp.divmod(index, across.tiles)
        part = function(down.take(images, i), across.take(texts, j))
        return Sums(
            add(sums.total, part.total),
            down.add_to(sums.per_image, part.per_image, i),
            across.add_to(sums.per_text, part.per_text, j),
        )

    return lax.fori_loop(0, down.tiles * across.tiles, add_tile, sums)
