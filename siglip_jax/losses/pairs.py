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
from siglip_jax.losses.tiling import Split, Tiling


class Tile(NamedTuple):
    """What a pair function sees: a images against b texts."""

    logits: Array  # [a, b]
    match: Array  # [a, b]; never true for padding
    valid: Array | bool  # [a, b]
    images: Rows
    texts: Rows
    image_columns: Array  # [d, a]: the images' embeddings, transposed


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
    tile_size: int = dataclasses.field(metadata={"static": True})

    @property
    def dtype(self) -> jnp.dtype:
        """Of logits and sums: at least fp32."""
        return self.scale.dtype

    def image_count(self) -> Array:
        """The valid images on all devices, but at least 1: the divisor of a mean."""
        return jnp.maximum(self.ring.sum(self.images.valid_count()), 1)

    def global_index(self, rows: Rows) -> Array:
        return self.ring.index() * rows.length + jnp.arange(rows.length)

    def with_statistics(self, images: Any, texts: Any, **changes: Any) -> "Pairs":
        return dataclasses.replace(
            self,
            images=self.images._replace(statistics=images),
            texts=self.texts._replace(statistics=texts),
            **changes,
        )

    def completed(self, rows: Rows) -> Rows:
        """`rows` with ids (by default their global index) and, if normalising, inverse norms."""
        if rows.ids is None:
            rows = rows._replace(ids=self.global_index(rows)[:, None, None])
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
        columns = embeddings.T

        def tile(texts: Rows) -> Tile:
            # The inputs are multiplied as given: rounding unit vectors to bf16 costs accuracy.
            products = self.product("id,jd->ij", embeddings, texts.zero_padded())
            logits = self.scale * per_norms(products, images, texts) + self.bias
            valid: Array | bool = True
            for rows, axis in ((images, 1), (texts, 0)):
                if rows.offsets is not None:
                    logits += jnp.expand_dims(rows.offsets, axis)
                if rows.valid is not None:
                    valid &= jnp.expand_dims(rows.valid, axis)
            match = _matches(images.ids, texts.ids) & valid
            return Tile(logits, match, valid, images, texts, columns)

        return tile

    def sum(self, function: Callable[[Tile], Sums]) -> Sums:
        """Sums a function of tiles over all pairs, in one turn of the ring (see `Ring.turn`)."""
        images, texts = self.completed(self.images), self.completed(self.texts)

        def of_rows(images: Rows) -> Callable[[Rows], Sums]:
            tile = self.tiles(images)
            return lambda texts: function(tile(texts))

        tiling = Tiling(of_rows, self.split(images), self.split(texts))
        if self.ring.size == tiling.down.tiles == tiling.across.tiles == 1:  # nothing to add up
            sums = of_rows(images)(texts)
            return sums._replace(per_text=jax.tree.map(jnp.transpose, sums.per_text))
        texts, zeros = vary((texts, tiling.zeros(images, texts)), varying_axes(self))
        add_shard = functools.partial(tiling.add_block, images)
        return tiling.finish(self.ring.turn(add_shard, texts, zeros))

    def split(self, rows: Rows) -> Split:
        return Split.of(rows.length, self.tile_size)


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
