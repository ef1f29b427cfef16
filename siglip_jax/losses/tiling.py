"""One block of pairs on one device, visited tile by tile, so that no N×M array exists."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from siglip_jax.losses.rows import Rows
from siglip_jax.losses.sums import Sums, add

# Given a images and then b texts, so that work on the images alone is done once for a whole strip
# of tiles. Its sums are the tile's margins: [a] or [a, d] per image, and [b] or [d, b] per text.
TileFunction = Callable[[Rows], Callable[[Rows], Sums]]


def default_tile_size() -> int:
    # A CPU wants the tile in its cache; an accelerator wants few, large products.
    return 1024 if jax.default_backend() == "cpu" else 4096


class Split(NamedTuple):
    """`rows` cut into `tiles` equal tiles. The last one steps back rather than overrun."""

    rows: int
    tiles: int
    size: int

    @classmethod
    def of(cls, rows: int, largest: int) -> "Split":
        lanes = math.gcd(largest, 128)
        size = min(rows, lanes * math.ceil(rows / math.ceil(rows / largest) / lanes))
        return cls(rows, math.ceil(rows / size), size)

    def take(self, rows: Rows, index: Any) -> Rows:
        """A tile, in which the rows that an earlier one covered are marked invalid."""
        tile = self.window(rows, index)
        if self.rows % self.size == 0:
            return tile
        unseen = self._start(index) + jnp.arange(self.size) >= index * self.size
        return tile._replace(valid=unseen if tile.valid is None else unseen & tile.valid)

    def window(self, tree: Any, index: Any) -> Any:
        start = self._start(index)
        return jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, self.size), tree)

    def put(self, tree: Any, window: Any, index: Any) -> Any:
        start = self._start(index)
        return jax.tree.map(
            lambda a, b: lax.dynamic_update_slice_in_dim(a, b, start, 0), tree, window
        )

    def loop(self, step: Callable[[Any, Any], Any], carry: Any) -> Any:
        return step(0, carry) if self.tiles == 1 else lax.fori_loop(0, self.tiles, step, carry)

    def _start(self, index: Any) -> Array:
        return jnp.minimum(index * self.size, self.rows - self.size)


class Tiling(NamedTuple):
    """While a sum runs, `per_text` is a stack of tiles, each as the function gives it."""

    function: TileFunction
    down: Split
    across: Split

    def zeros(self, images: Rows, texts: Rows) -> Sums:
        tile = jax.eval_shape(
            lambda: self.function(self.down.take(images, 0))(self.across.take(texts, 0))
        )

        def zeros(tree: Any, shape: Callable[[tuple[int, ...]], tuple[int, ...]]) -> Any:
            return jax.tree.map(lambda leaf: jnp.zeros(shape(leaf.shape), leaf.dtype), tree)

        return Sums(
            zeros(tile.total, lambda shape: shape),
            zeros(tile.per_image, lambda shape: (self.down.rows, *shape[1:])),
            zeros(tile.per_text, lambda shape: (self.across.tiles, *shape)),
        )

    def add_block(self, images: Rows, texts: Rows, sums: Sums) -> Sums:
        """`sums` plus the function of every tile of images × texts."""

        def add_strip(i: Any, sums: Sums) -> Sums:
            against = self.function(self.down.take(images, i))

            def add_tile(j: Any, strip: Sums) -> Sums:
                def store(stack: Array, tile: Array) -> Array:
                    return lax.dynamic_update_index_in_dim(stack, tile, j, 0)

                stack = strip.per_text
                tile = strip._replace(per_text=jax.tree.map(lambda leaf: leaf[j], stack))
                tile = add(tile, against(self.across.take(texts, j)))
                return tile._replace(per_text=jax.tree.map(store, stack, tile.per_text))

            strip = sums._replace(per_image=self.down.window(sums.per_image, i))
            strip = self.across.loop(add_tile, strip)
            return strip._replace(per_image=self.down.put(sums.per_image, strip.per_image, i))

        return self.down.loop(add_strip, sums)

    def finish(self, sums: Sums) -> Sums:
        """With `per_text` as [M] or [M, d]."""
        rows, tiles, size = self.across

        def unstack(stack: Array) -> Array:
            stack = jnp.moveaxis(stack, -1, 1)
            whole, overlap = lax.collapse(stack, 0, 2), tiles * size - rows
            return jnp.concatenate([whole[:-size], stack[-1, overlap:]]) if overlap else whole

        return sums._replace(per_text=jax.tree.map(unstack, sums.per_text))
