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
FinishStrip = Callable[[Rows, Any], Any]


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

    def add(self, tree: Any, window: Any, index: Any) -> Any:
        return self.put(tree, add(self.window(tree, index), window), index)

    def loop(self, step: Callable[[Any, Any], Any], carry: Any) -> Any:
        return step(0, carry) if self.tiles == 1 else lax.fori_loop(0, self.tiles, step, carry)

    def _start(self, index: Any) -> Array:
        return jnp.minimum(index * self.size, self.rows - self.size)


class Tiling:
    """Sums a function over the tiles of a block, in strips of images.

    While a sum runs, `per_text` is a stack of tiles, each as the function gives it. With `by_rows`
    it is [M] or [M, d] throughout, so that cuBLAS adds to its rows in place.
    """

    def __init__(
        self,
        function: TileFunction,
        finish_strip: FinishStrip,
        images: Rows,
        texts: Rows,
        shape: tuple[int, int],
        by_rows: bool,
    ) -> None:
        self.function, self.finish_strip = function, finish_strip
        self.images, self.by_rows = images, by_rows
        self.down, self.across = map(Split.of, (images.length, texts.length), shape)

        def first() -> tuple[Sums, Any]:
            rows = self.down.take(images, 0)
            tile = function(rows)(self.across.take(texts, 0))
            return tile, finish_strip(rows, tile.per_image)

        self._tile, self._strip = jax.eval_shape(first)

    def zeros(self) -> Sums:
        rows, tiles, _ = self.across
        return Sums(
            _zeros(self._tile.total),
            _zeros(self._strip, lambda shape: (self.down.rows, *shape[1:])),
            _zeros(self._tile.per_text, lambda s: (rows, *s[:-1]) if self.by_rows else (tiles, *s)),
        )

    def add_block(self, texts: Rows, sums: Sums) -> Sums:
        """`sums` plus the function of every tile of the images × `texts`."""

        def add_strip(i: Any, sums: Sums) -> Sums:
            rows = self.down.take(self.images, i)
            against = self.function(rows)

            def add_tile(j: Any, strip: Sums) -> Sums:
                tile = against(self.across.take(texts, j))
                total, per_image = add(strip[:2], tile[:2])
                return Sums(total, per_image, self._add_per_text(strip.per_text, tile.per_text, j))

            strip = sums._replace(per_image=vary(_zeros(self._tile.per_image), varying_axes(sums)))
            strip = self.across.loop(add_tile, strip)
            finished = self.finish_strip(rows, strip.per_image)
            return strip._replace(per_image=self.down.add(sums.per_image, finished, i))

        return self.down.loop(add_strip, sums)

    def finish(self, sums: Sums) -> Sums:
        """With `per_text` as [M] or [M, d]."""
        if self.by_rows:
            return sums
        size, overlap = self.across.size, self.across.overlap

        def unstack(stack: Array) -> Array:
            stack = jnp.moveaxis(stack, -1, 1)
            whole = lax.collapse(stack, 0, 2)
            return jnp.concatenate([whole[:-size], stack[-1, overlap:]]) if overlap else whole

        return sums._replace(per_text=jax.tree.map(unstack, sums.per_text))

    def _add_per_text(self, sums: Any, tile: Any, j: Any) -> Any:
        if self.by_rows:
            return self.across.add(sums, jax.tree.map(jnp.transpose, tile), j)
        tile = add(jax.tree.map(lambda stack: stack[j], sums), tile)
        return jax.tree.map(lambda a, b: lax.dynamic_update_index_in_dim(a, b, j, 0), sums, tile)


def _zeros(tree: Any, shape: Callable[[tuple[int, ...]], tuple[int, ...]] = tuple) -> Any:
    return jax.tree.map(lambda leaf: jnp.zeros(shape(leaf.shape), leaf.dtype), tree)
