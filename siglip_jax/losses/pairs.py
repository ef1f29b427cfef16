"""All image-text pairs of a global batch, as one device sees them."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from siglip_jax.losses.ring import Ring
from siglip_jax.losses.rows import Rows
from siglip_jax.losses.sums import Sums, vary, varying_axes
from siglip_jax.losses.tiling import add_block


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
    ring: Ring = dataclasses.field(metadata={"static": True})
    normalize: bool = dataclasses.field(metadata={"static": True})
    precision: Any = dataclasses.field(metadata={"static": True})
    tile_size: int = dataclasses.field(metadata={"static": True})

    @property
    def dtype(self) -> jnp.dtype:
        """Of logits and sums: at least fp32."""
        return self.scale.dtype

    def completed(self, rows: Rows) -> Rows:
        """`rows` with ids (by default their global index) and, if normalising, inverse norms."""
        if rows.ids is None:
            index = self.ring.index() * rows.length + jnp.arange(rows.length)
            rows = rows._replace(ids=index[:, None, None])
        if self.normalize:
            embeddings = rows.zero_padded()
            squares = self.row_products(embeddings, embeddings)
            # `== 0` rather than `> 0`, which would hide a NaN behind a finite loss.
            rows = rows._replace(inverse_norms=lax.rsqrt(jnp.where(squares == 0, 1, squares)))
        return rows

    def row_products(self, left: Array, right: Array) -> Array:
        return (left.astype(self.dtype) * right.astype(self.dtype)).sum(1)

    def product(self, subscripts: str, left: Array, right: Array) -> Array:
        return jnp.einsum(
            subscripts, left, right, precision=self.precision, preferred_element_type=self.dtype
        )

    def tile(self, images: Rows, texts: Rows) -> Tile:
        # The inputs are multiplied as given: rounding unit vectors to bf16 would cost accuracy.
        products = self.product("id,jd->ij", images.zero_padded(), texts.zero_padded())
        logits = self.scale * per_norms(products, images, texts) + self.bias
        valid: Array | bool = True
        if images.valid is not None:
            valid &= images.valid[:, None]
        if texts.valid is not None:
            valid &= texts.valid[None, :]
        return Tile(logits, _matches(images.ids, texts.ids) & valid, valid, images, texts)

    def sum(self, function: Callable[[Tile], Sums]) -> Sums:
        """Sums a function of tiles over all pairs, in one turn of the ring (see `Ring.turn`)."""
        images, texts = self.completed(self.images), self.completed(self.texts)

        def of_rows(images: Rows, texts: Rows) -> Sums:
            return function(self.tile(images, texts))

        def add_shard(shard: Rows, sums: Sums) -> Sums:
            return add_block(of_rows, images, shard, sums, self.tile_size)

        shapes = jax.eval_shape(of_rows, images, texts)
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        return self.ring.turn(add_shard, *vary((texts, zeros), varying_axes(self)))


def per_norms(values: Array, images: Rows, texts: Rows) -> Array:
    """values_ij / (‖x_i‖·‖y_j‖), if the embeddings are to be normalised."""
    if images.inverse_norms is None:
        return values
    return values * images.inverse_norms[:, None] * texts.inverse_norms[None, :]


def _matches(image_ids: Array, text_ids: Array) -> Array:
    """[a, b]: the ids agree, in all their words, in some column."""
    _, columns, words = image_ids.shape

    def agree(k: int) -> Array:
        equal = (image_ids[:, k, w, None] == text_ids[None, :, k, w] for w in range(words))
        return functools.reduce(operator.and_, equal)

    return functools.reduce(operator.or_, map(agree, range(columns)))
