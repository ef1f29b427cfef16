"""One block of pairs on one device, visited tile by tile, so that no N×M array exists."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from siglip_jax.losses.rows import Rows
from siglip_jax.losses.sums import Sums, add, vary, varying_axes

# Given a images and then b texts, so that work on the images alone is done once for a whole strip
# of tiles. Its sums are the tile's margins: [a] or [a, d] per image, and [b] or [d, b] per text.
TileFunction = Callable[[Rows], Callable[[Rows], Sums]]
# Given a strip's images and their sums over one shard of texts: what to add up in their place.
Settle = Callable[[Rows, Any], Any]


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

    @property
    def overlap(self) -> int:
        return self.tiles * self.size - self.rows

    def take(self, rows: Rows, index: Any) -> Rows:
        """A tile, in which the rows that an earlier one covered are marked invalid."""
        tile = self.window(rows, index)
        if not self.overlap:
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


class Tiling:
    """While a sum runs, `per_text` is a stack of tiles, each as the function gives it."""

    def __init__(
        self,
        function: TileFunction,
        settle: Settle,
        images: Rows,
        texts: Rows,
        shape: tuple[int, int],
    ) -> None:
        self.function, self.settle, self.images = function, settle, images
        self.down, self.across = map(Split.of, (images.length, texts.length), shape)

        def first() -> tuple[Sums, Any]:
            rows = self.down.take(images, 0)
            tile = function(rows)(self.across.take(texts, 0))
            return tile, settle(rows, tile.per_image)

        self._tile, self._settled = jax.eval_shape(first)

    def zeros(self) -> Sums:
        return Sums(
            _zeros(self._tile.total),
            _zeros(self._settled, lambda shape: (self.down.rows, *shape[1:])),
            self._text_zeros(self._tile.per_text),
        )

    def add_block(self, texts: Rows, sums: Sums) -> Sums:
        """`sums` plus the function of every tile of the images × `texts`."""

        def add_strip(i: Any, sums: Sums) -> Sums:
            rows = self.down.take(self.images, i)
            strip = sums._replace(per_image=vary(_zeros(self._tile.per_image), varying_axes(sums)))
            strip = self._add_tiles(self.function(rows), texts, strip)
            window = add(self.down.window(sums.per_image, i), self.settle(rows, strip.per_image))
            return strip._replace(per_image=self.down.put(sums.per_image, window, i))

        return self.down.loop(add_strip, sums)

    def finish(self, sums: Sums) -> Sums:
        """With `per_text` as [M] or [M, d]."""
        size, overlap = self.across.size, self.across.overlap

        def unstack(stack: Array) -> Array:
            stack = jnp.moveaxis(stack, -1, 1)
            whole = lax.collapse(stack, 0, 2)
            return jnp.concatenate([whole[:-size], stack[-1, overlap:]]) if overlap else whole

        return sums._replace(per_text=jax.tree.map(unstack, sums.per_text))

    def _text_zeros(self, tile: Any) -> Any:
        return _zeros(tile, lambda shape: (self.across.tiles, *shape))

    def _add_tiles(self, against: Callable[[Rows], Sums], texts: Rows, strip: Sums) -> Sums:
        def add_tile(j: Any, strip: Sums) -> Sums:
            def store(stack: Array, tile: Array) -> Array:
                return lax.dynamic_update_index_in_dim(stack, tile, j, 0)

            stack = strip.per_text
            tile = strip._replace(per_text=jax.tree.map(lambda leaf: leaf[j], stack))
            tile = add(tile, against(self.across.take(texts, j)))
            return tile._replace(per_text=jax.tree.map(store, stack, tile.per_text))

        return self.across.loop(add_tile, strip)


class GpuTiling(Tiling):
    """`per_text` is [M] or [M, d] throughout, so that cuBLAS adds to its rows in place."""

    def finish(self, sums: Sums) -> Sums:
        return sums

    def _text_zeros(self, tile: Any) -> Any:
        return _zeros(tile, lambda shape: (self.across.rows, *shape[:-1]))

    def _add_tiles(self, against: Callable[[Rows], Sums], texts: Rows, strip: Sums) -> Sums:
        def add_tile(j: Any, strip: Sums) -> Sums:
            tile = against(self.across.take(texts, j))
            tile = tile._replace(per_text=jax.tree.map(jnp.transpose, tile.per_text))
            tile = add(strip._replace(per_text=self.across.window(strip.per_text, j)), tile)
            return tile._replace(per_text=self.across.put(strip.per_text, tile.per_text, j))

        return self.across.loop(add_tile, strip)


def _zeros(tree: Any, shape: Callable[[tuple[int, ...]], tuple[int, ...]] = tuple) -> Any:
    return jax.tree.map(lambda leaf: jnp.zeros(shape(leaf.shape), leaf.dtype), tree)
