"""A loss and all its gradients from the same pass: three matrix products, nothing recomputed."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from siglip_jax.losses.pairs import Pairs, Tile, per_norms
from siglip_jax.losses.rows import Rows
from siglip_jax.losses.sums import Sums
from siglip_jax.losses.tiling import Split

# Of the loss summed over devices: ∂images, ∂texts, this device's part of ∂t and ∂b, and ∂offsets.
Gradients = tuple[Array | None, ...]
# One device's part of a loss, the gradients unless only values are wanted, and any metrics.
LocalLoss = tuple[Array, Gradients | None, Any]


def sum_with_gradients(
    pairs: Pairs, pair_function: Callable[[Tile], tuple[Any, Array]], divisor: Array | int = 1
) -> tuple[Any, Gradients | None]:
    """One turn of the ring. `pair_function` gives what to total for a tile, and ∂loss/∂logits.

    Totals and gradients come divided by `divisor`, so that bf16 gradients are rounded only once.
    """
    # Gradients underflow in fp16. bf16 has the range, and keeps the products on fast hardware.
    given = pairs.images.embeddings.dtype
    dtype = given if given == jnp.bfloat16 else pairs.dtype
    factor = pairs.scale / divisor

    def divided(tree: Any) -> Any:
        return jax.tree.map(lambda total: total / divisor, tree)

    def of_tile(tile: Tile) -> tuple[Any, Array]:
        """The totals, and ∂loss/∂(x_i·y_j) but for `factor`."""
        total, gradient = pair_function(tile)
        cotangents = per_norms(gradient, tile.images, tile.texts).astype(dtype)
        return (total, None if pairs.value_only else gradient.sum()), cotangents

    def of_rows(images: Rows) -> Callable[[Rows], Sums]:
        tile_against, left = pairs.tiles(images), images.zero_padded().astype(dtype)
        # Transposed for a CPU, which would otherwise transpose every tile of cotangents.
        subscripts, left = ("id,ij->dj", left) if pairs.chip.is_gpu else ("di,ij->dj", left.T)

        def against(texts: Rows) -> Sums:
            if pairs.backend == "hopper":  # The back ends differ only in this.
                from siglip_jax.losses.hopper.tile import fused  # loads Pallas

                total, cotangents = fused(pairs, of_tile, images, texts)
            else:
                total, cotangents = of_tile(tile_against(texts))
            if pairs.value_only:
                return Sums(total)
            per_image = pairs.product("ij,jd->id", cotangents, texts.zero_padded().astype(dtype))
            offsets = _offset_gradients(cotangents, images, texts)
            return Sums(total, per_image, (pairs.product(subscripts, left, cotangents), offsets))

        return against

    def through_norm(rows: Rows, gradient: Array) -> tuple[Array, Array]:
        """Also gives x_i·gradient_i = Σ_j ∂loss/∂logit_ij·cosine_ij, which sums to ∂t."""
        radial = pairs.row_products(rows.zero_padded(), gradient)
        if pairs.normalize:  # Lengthening a vector changes nothing, so that component goes.
            gradient -= (radial * rows.inverse_norms**2)[:, None] * rows.zero_padded()
        return gradient, radial

    def image_gradients(images: Rows, gradient: Array) -> tuple[Array, Array]:
        gradient, radial = through_norm(images, gradient)
        # With no other shard to come, a GPU's strip is final, and needs no fp32 copy.
        final = pairs.chip.is_gpu and pairs.ring.size == 1
        return (factor * gradient).astype(dtype if final else pairs.dtype), radial

    def text_gradients(gradient: Array) -> Array:
        texts = pairs.completed(pairs.texts)
        # A GPU fuses this into the cast of the result; a CPU would make whole copies.
        split = Split.of(texts.length, texts.length if pairs.chip.is_gpu else pairs.tile_shape[1])

        def update_tile(j: Any, whole: Array) -> Array:
            tile, _ = through_norm(split.take(texts, j), split.window(whole, j))
            return split.put(whole, tile, j)

        return factor * split.loop(update_tile, gradient)

    if pairs.value_only:
        return divided(pairs.sum_rows(of_rows).total[0]), None
    (total, bias), (images, radial), (texts, offsets) = pairs.sum_rows(of_rows, image_gradients)
    scalars = divided((radial.sum(), bias, offsets))
    return divided(total), (images, text_gradients(texts), *scalars)


def _offset_gradients(cotangents: Array, images: Rows, texts: Rows) -> Array | None:
    """Σ_i ∂loss/∂logit_ij. It comes from the cotangents, which are all that leaves a kernel."""
    if texts.offsets is None:
        return None
    if images.inverse_norms is None:
        return cotangents.sum(0, texts.offsets.dtype)
    return (cotangents * (1 / images.inverse_norms)[:, None]).sum(0) / texts.inverse_norms


def differentiable(pairs: Pairs, function: Callable[..., LocalLoss], *settings: Any) -> Any:
    """The loss and the metrics of `function(pairs, *settings)`, summed over devices.

    JAX differentiates the loss by the gradients that `function` gives, and removes the products
    that are not used: one is left when nothing is differentiated. The metrics count as constants.
    """
    # Behind a rule of its own, the pass is safe from `grad`, which would lift the invariant parts
    # out of its loops and store them: a copy of the texts, and constants as large as a tile.
    one_pass = jax.custom_jvp(lambda pairs: function(pairs, *settings))
    one_pass.defjvp(lambda primals, tangents: jax.jvp(one_pass.fun, primals, tangents))

    @jax.custom_jvp
    def local(pairs: Pairs) -> tuple[Array, Any]:
        loss, _, metrics = function(dataclasses.replace(pairs, value_only=True), *settings)
        return loss, metrics

    @local.defjvp
    def local_jvp(primals: tuple[Pairs], tangents: tuple[Pairs]) -> tuple[Any, Any]:
        loss, gradients, metrics = one_pass(*primals)
        (d,) = tangents
        inputs = d.images.embeddings, d.texts.embeddings, d.scale, d.bias, d.texts.offsets
        # Transposed, this scales the gradients by the cotangent (an fp16 loss scale, say) in fp32,
        # before they are cast to the inputs' type.
        wide = jax.tree.map(lambda leaf: leaf.astype(loss.dtype), (gradients, inputs))
        terms = jax.tree.leaves(jax.tree.map(lambda left, right: (left * right).sum(), *wide))
        return (loss, metrics), (sum(terms), jax.tree.map(jnp.zeros_like, metrics))

    # The rule is right only for the sum over devices. Leaving that sum to JAX keeps gradients
    # equal to a dense loss's, whether `check_vma` is on or off.
    return pairs.ring.sum(local(pairs))
