"""From a tile's rows to its totals and cotangents, with the pair function inside the product."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from siglip_jax.losses.hopper.epilogue import replay
from siglip_jax.losses.hopper.kernel import DEPTH, PATCH, PIECE, fused_product
from siglip_jax.losses.pairs import Pairs, Tile
from siglip_jax.losses.rows import Rows
from siglip_jax.losses.sums import vary, varying_axes


def fused(
    pairs: Pairs, function: Callable[[Tile], tuple[Any, Array]], images: Rows, texts: Rows
) -> tuple[Any, Any]:
    """`function` of the tile: its sums, and unless only values are wanted, its bf16 [a, b].

    It must work pair by pair, and may not read the embeddings.
    """
    a, b, store = images.length, texts.length, not pairs.value_only
    sides = [_whole_patches(rows) for rows in (images, texts)]
    vectors = [jax.tree.leaves(side) for side in sides]

    def of_piece(products: Array, images: Rows, texts: Rows, scale: Array, bias: Array) -> Any:
        bare = dataclasses.replace(pairs, scale=scale, bias=bias)
        total, cotangents = function(bare.tile(products, images, texts))
        return total, cotangents if store else None

    like = jax.ShapeDtypeStruct
    program, (totals, _) = jax.make_jaxpr(of_piece, return_shape=True)(
        like((PIECE, PIECE), jnp.float32),
        *jax.tree.map(lambda vector: like((PIECE,), vector.dtype), sides),
        *[like((), jnp.float32)] * 2,
    )
    structure: Any = jax.tree.structure(totals)

    def epilogue(products: Array, rows: list[Array], columns: list[Array], scalars: Any) -> Any:
        unpacked = map(_unpack, rows + columns, [v.dtype for side in vectors for v in side])
        results = replay(program, [products, *unpacked, *scalars])
        return results[: structure.num_leaves], results[-1] if store else None

    @jax.custom_jvp
    def kernel(*operands: Array) -> tuple[Array, Array | None]:
        return fused_product(
            epilogue,
            *operands,
            totals=structure.num_leaves,
            store=store,
            multiprocessors=pairs.chip.multiprocessors or 1,
        )

    @kernel.defjvp
    def refuse(*_: Any) -> Any:
        raise ValueError("backend='hopper' has first derivatives only")

    operands = (
        *(_pad(rows.zero_padded(), PATCH, DEPTH) for rows in (images, texts)),
        *(jnp.stack([_pack(vector) for vector in side]) for side in vectors),
        jnp.stack([pairs.scale, pairs.bias]),
    )
    sums, cotangents = vary(kernel(*operands), varying_axes(operands))
    return structure.unflatten(list(sums)), cotangents[:a, :b] if store else None


def _pad(array: Array, *multiples: int) -> Array:
    return jnp.pad(array, [(0, -size % k) for size, k in zip(array.shape, multiples, strict=True)])


def _whole_patches(rows: Any) -> Rows:
    """The vectors of `rows`, padded with invalid rows."""
    if rows.length % PATCH and rows.valid is None:
        rows = rows._replace(valid=jnp.ones(rows.length, bool))
    return jax.tree.map(lambda vector: _pad(vector, PATCH), rows._replace(embeddings=None))


def _pack(vector: Array) -> Array:
    """As int32, so that one copy fetches all that is known about a side."""
    if vector.dtype == jnp.float32:
        return lax.bitcast_convert_type(vector, jnp.int32)
    return vector.astype(jnp.int32)


def _unpack(words: Array, dtype: jnp.dtype) -> Array:
    return words != 0 if dtype == jnp.bool else lax.bitcast_convert_type(words, dtype)
