"""From a batch and weights to embeddings, and from those to the loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from siglip_jax.losses import sigmoid_loss, softmax_loss
from siglip_jax.models.weights import Weights, build
from siglip_jax.sharding import row_sharding
from siglip_jax.train.plan import Plan

Metrics = dict[str, Array]


class Batch(NamedTuple):
    images: Any  # uint8 [N, size, size, 3], or cached embeddings [N, d]
    tokens: Any  # [N, length]
    ids: Any  # [N, 2, 2]: wide ids of the picture and of the caption
    valid: Any  # [N]
    index: Any  # [N]: the example's place in the global batch, whichever device holds it


def abstract_batch(plan: Plan) -> Batch:
    image, text = plan.model.image, plan.model.text

    def rows(dtype: str, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            (plan.config.batch_size, *shape), dtype, sharding=row_sharding(plan.mesh)
        )

    pixels, cached = rows("uint8", image.size, image.size, 3), rows("float32", image.width)
    return Batch(
        cached if plan.cached_images else pixels,
        rows("int32", text.length),
        rows("uint32", 2, 2),
        rows("bool"),
        rows("int32"),
    )


def embed(plan: Plan, weights: Weights, batch: Batch, key: Array) -> tuple[Array, Array]:
    if whole := plan.compute.layer_sharding:  # Layers are gathered one at a time, as they run.
        rest = {name: array for name, array in weights.items() if "/layers/" not in name}
        weights = weights | lax.with_sharding_constraint(rest, whole)
    model = build(plan.model, weights, plan.compute)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, batch.index)
    texts = _in_pieces(plan, lambda x, keys: model.encode_text(x, keys=keys), batch.tokens, keys)
    if plan.cached_images:
        return batch.images, texts
    locked = plan.config.lock_image

    def encode_image(pixels: Array, keys: Array) -> Array:
        return model.encode_image(pixels, keys=None if locked else keys)

    return _in_pieces(plan, encode_image, batch.images, keys), texts


def pairing(plan: Plan, batch: Batch) -> dict[str, Any]:
    """The keywords that tell a loss which pairs match, and where they are."""
    ids = batch.ids if plan.config.loss.match_repeats else None
    return {"mesh": plan.mesh, "mask": batch.valid, "image_ids": ids, "text_ids": ids}


def batch_loss(plan: Plan, weights: Weights, batch: Batch, key: Array) -> tuple[Array, Metrics]:
    images, texts = embed(plan, weights, batch, key)
    scale, bias, options = jnp.exp(weights["log_scale"]), weights["bias"], pairing(plan, batch)
    if plan.config.loss.kind == "softmax":
        gamma = plan.config.loss.focal_gamma
        loss = softmax_loss(images, texts, scale, focal_gamma=gamma, **options)
        return loss, {"loss": loss, "scale": scale}
    loss, sums = sigmoid_loss(images, texts, scale, bias, return_gradient_sums=True, **options)
    return loss, {
        "loss": loss,
        "scale": scale,
        "bias": bias,
        "positive_gradient": sums.positive,
        "negative_gradient": sums.negative,
        "gradient_balance": -sums.negative / sums.positive,
    }


def _in_pieces(
    plan: Plan, encode: Callable[[Array, Array], Array], inputs: Array, keys: Array
) -> Array:
    """`encode(inputs, keys)`, one micro-batch at a time.

    The forward pass keeps only embeddings, so the loss sees the whole batch; the backward pass
    then runs each piece again. The gradient is exact, and activations exist for one piece only.
    """
    rows, devices, pieces = row_sharding(plan.mesh), plan.mesh.size, plan.pieces(len(inputs))
    if pieces == 1:
        return lax.with_sharding_constraint(encode(inputs, keys), rows)

    @jax.checkpoint
    def encode_piece(index: Array) -> Array:
        def piece(array: Array) -> Array:  # Each device contributes rows that it already holds.
            split = array.reshape(devices, pieces, -1, *array.shape[1:])
            return lax.collapse(lax.dynamic_index_in_dim(split, index, 1, keepdims=False), 0, 2)

        embeddings = encode(lax.with_sharding_constraint(piece(inputs), rows), piece(keys))
        return lax.with_sharding_constraint(embeddings, rows)

    stacked = lax.map(encode_piece, jnp.arange(pieces))  # [pieces, micro-batch, d]
    by_device = stacked.reshape(pieces, devices, -1, stacked.shape[-1]).swapaxes(0, 1)
    return lax.collapse(by_device, 0, 3)
