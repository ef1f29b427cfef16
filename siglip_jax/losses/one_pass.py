"""A loss and all its gradients from the same pass: three matrix products, nothing recomputed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from siglip_jax.losses.pairs import Pairs, Tile, per_norms
from siglip_jax.losses.rows import Rows
from siglip_jax.losses.sums import Sums


class Gradients(NamedTuple):
    """Of the loss summed over devices. `scale` and `bias` hold this device's share."""

    images: Array
    texts: Array
    scale: Array
    bias: Array
    offsets: Array | None


def sum_with_gradients(
    pairs: Pairs, pair_function: Callable[[Tile], tuple[Any, Array]]
) -> tuple[Any, Gradients]:
    """One turn of the ring. `pair_function` gives what to total for a tile, and ∂loss/∂logits."""
    # Gradients underflow in fp16. bf16 has the range, and keeps the products on fast hardware.
    given = pairs.images.embeddings.dtype
    dtype = given if given == jnp.bfloat16 else pairs.dtype

    def of_tile(tile: Tile) -> Sums:
        total, gradient = pair_function(tile)
        weights = per_norms(gradient, tile.images, tile.texts).astype(dtype)
        # Transposed, since a CPU would otherwise transpose every tile of weights.
        text_pull = pairs.product("di,ij->dj", tile.image_columns.astype(dtype), weights)
        return Sums(
            (total, gradient.sum()),
            pairs.product("ij,jd->id", weights, tile.texts.zero_padded().astype(dtype)),
            (text_pull, None if tile.texts.offsets is None else gradient.sum(0)),
        )

    def through_norm(rows: Rows, pull: Array) -> tuple[Array, Array]:
        """Also gives Σ_i x_i·pull_i = Σ_ij gradient_ij·cosine_ij, which is ∂t."""
        rows, split = pairs.completed(rows), pairs.split(rows)

        def update_tile(i: Any, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            pull, total = carry
            tile, window = split.take(rows, i), split.window(pull, i)
            along = pairs.row_products(tile.zero_padded(), window)
            if pairs.normalize:  # Lengthening a vector changes nothing, so that component goes.
                window -= (along * tile.inverse_norms**2)[:, None] * tile.zero_padded()
            return split.put(pull, window, i), total + along.sum()

        return split.loop(update_tile, (pull, jnp.zeros_like(pairs.scale)))

    (total, bias), image_pull, (text_pull, offsets) = pairs.sum(of_tile)
    images, scale = through_norm(pairs.images, image_pull)
    texts, _ = through_norm(pairs.texts, text_pull)
    return total, Gradients(pairs.scale * images, pairs.scale * texts, scale, bias, offsets)


def differentiable(
    function: Callable[[Pairs], tuple[Array, Any, Gradients]], pairs: Pairs
) -> tuple[Array, Any]:
    """(loss, extras) summed over devices, from a `function` that also gives the loss's gradients.

    JAX removes the products that a caller does not use: one is left when nothing is
    differentiated. The extras count as constants.
    """

    @jax.custom_jvp
    def local(pairs: Pairs) -> tuple[Array, Any]:
        return function(pairs)[:2]

    @local.defjvp
    def local_jvp(primals: tuple[Pairs], tangents: tuple[Pairs]) -> tuple[Any, Any]:
        loss, extras, gradients = function(*primals)
        (moves,) = tangents
        images, texts = moves.images, moves.texts
        along = Gradients(
            images.embeddings, texts.embeddings, moves.scale, moves.bias, texts.offsets
        )
        # Transposed, this scales the fp32 gradients by the cotangent (an fp16 loss scale, say)
        # before they are cast to the inputs' type.
        terms = jax.tree.map(lambda g, move: (g * move.astype(g.dtype)).sum(), gradients, along)
        change = sum(jax.tree.leaves(terms))
        return (loss, extras), (change, jax.tree.map(jnp.zeros_like, extras))

    # The rule is right only for the sum over devices. Leaving that sum to JAX keeps gradients
    # equal to a dense loss's, whether `check_vma` is on or off.
    return pairs.ring.sum(local(pairs))
