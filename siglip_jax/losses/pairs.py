"""All image-text pairs of a global batch, as one device sees them."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from siglip_jax.hardware import Chip
from siglip_jax.losses.ring import Ring
from siglip_jax.losses.rows import Rows
from siglip_jax.losses.sums import Sums, vary, varying_axes
from siglip_jax.losses.tiling import FinishStrip, TileFunction, Tiling

Backend = Literal["xla", "hopper"]


class Tile(NamedTuple):
    """What a pair function sees: a images against b texts."""

    logits: Array  # [a, b]
    match: Array  # [a, b]; never true for padding
    valid: Array | bool  # [a, b]
    images: Rows
    texts: Rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pairs:
    images: Rows
    texts: Rows
    scale: Array
    bias: Array
    shared: Any  # whatever else a pair function needs that is the same for all rows
    ring: Ring = dataclasses.field(metadata={"static": True})
    normalize: bool = dataclasses.field(metadata={"static": True})
    precision: Any = dataclasses.field(metadata={"static": True})
    tile_shape: tuple[int, int] = dataclasses.field(metadata={"static": True})
    backend: Backend = dataclasses.field(metadata={"static": True})
    chip: Chip = dataclasses.field(metadata={"static": True})
    # No gradient will be used. JAX sees that for itself, but cannot prune a kernel.
    value_only: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def dtype(self) -> jnp.dtype:
        """Of logits and sums: at least fp32."""
        return self.scale.dtype

    def image_count(self) -> Array:
        """The valid images on all devices, but at least 1: the divisor of a mean."""
        valid = self.images.valid
        return jnp.maximum(self.ring.sum(self.images.length if valid is None else valid.sum()), 1)

    def global_index(self, rows: Rows) -> Array:
        return self.ring.index() * rows.length + jnp.arange(rows.length, dtype=jnp.int32)

    def with_statistics(self, images: Any, texts: Any, **changes: Any) -> "Pairs":
        return dataclasses.replace(
            self,
            images=self.images._replace(statistics=images),
            texts=self.texts._replace(statistics=texts),
            **changes,
        )

    def completed(self, rows: Rows) -> Rows:
        """`rows` with inverse norms, if normalising, and ids as a vector per column and word."""
        ids = self.global_index(rows)[:, None, None] if rows.ids is None else rows.ids
        rows = rows._replace(ids=[jnp.unstack(words, axis=1) for words in jnp.unstack(ids, axis=1)])
        if self.normalize:
            rows = rows._replace(inverse_norms=self.inverse_norms(rows.zero_padded()))
        return rows

    def inverse_norms(self, embeddings: Array) -> Array:
        squares = self.row_products(embeddings, embeddings)
        # `== 0` rather than `> 0`, which would hide a NaN behind a finite loss.
        return lax.rsqrt(jnp.where(squares == 0, 1, squares))

    def row_products(self, left: Array, right: Array) -> Array:
        return (left.astype(self.dtype) * right.astype(self.dtype)).sum(1)

    def product(self, subscripts: str, left: Array, right: Array) -> Array:
        return jnp.einsum(
            subscripts, left, right, precision=self.precision, preferred_element_type=self.dtype
        )

    def tiles(self, images: Rows) -> Callable[[Rows], Tile]:
        """The tile of `images` against any texts."""
        embeddings = images.zero_padded()
        # The inputs are multiplied as given: rounding unit vectors to bf16 costs accuracy.
        return lambda texts: self.tile(
            self.product("id,jd->ij", embeddings, texts.zero_padded()), images, texts
        )

    def tile(self, products: Array, images: Rows, texts: Rows) -> Tile:
        logits = self.scale * per_norms(products, images, texts) + self.bias
        valid: Array | bool = True
        for rows, axis in ((images, 1), (texts, 0)):
            if rows.offsets is not None:
                logits += jnp.expand_dims(rows.offsets, axis)
            if rows.valid is not None:
                valid &= jnp.expand_dims(rows.valid, axis)
        return Tile(logits, _matches(images.ids, texts.ids) & valid, valid, images, texts)

    def sum(self, function: Callable[[Tile], Sums]) -> Sums:
        """Sums a function of tiles over all pairs, in one turn of the ring (see `Ring.turn`)."""

        def of_rows(images: Rows) -> Callable[[Rows], Sums]:
            tile = self.tiles(images)
            return lambda texts: function(tile(texts))

        return self.sum_rows(of_rows)

    def sum_rows(
        self, of_rows: TileFunction, finish_strip: FinishStrip = lambda _, sums: sums
    ) -> Sums:
        """As `sum`, for a function that makes its own tiles."""
        images, texts = self.completed(self.images), self.completed(self.texts)
        height, width = self.tile_shape
        if self.ring.size == 1 and images.length <= height and texts.length <= width:
            total, per_image, per_text = of_rows(images)(texts)  # nothing to add up
            return Sums(
                total, finish_strip(images, per_image), jax.tree.map(jnp.transpose, per_text)
            )
        tiling = Tiling(of_rows, finish_strip, images, texts, self.tile_shape, self.chip.is_gpu)
        texts, zeros = vary((texts, tiling.zeros()), varying_axes(self))
        return tiling.finish(self.ring.turn(tiling.add_block, texts, zeros))


def per_norms(values: Array, images: Rows, texts: Rows) -> Array:
    """values_ij / (‖x_i‖·‖y_j‖), if the embeddings are to be normalised."""
    if images.inverse_norms is None:
        return values
    return values * images.inverse_norms[:, None] * texts.inverse_norms[None, :]


def _matches(image_ids: list[Any], text_ids: list[Any]) -> Array:
    """[a, b]: the ids agree, in all their words, in some column."""
    equal = jax.tree.map(lambda ours, theirs: ours[:, None] == theirs[None, :], image_ids, text_ids)
    return functools.reduce(operator.or_, (functools.reduce(operator.and_, k) for k in equal))
