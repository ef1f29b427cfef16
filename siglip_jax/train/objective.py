"""From a batch and weights to embeddings, and from those to the loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from siglip_jax.losses import Teacher, distillation_loss, sigmoid_loss, softmax_loss
from siglip_jax.models.layers import Keys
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
    offsets: Any = None  # [N]: the bias of each caption's class
    teacher: Any = None


def abstract_batch(plan: Plan, teacher_width: int | None = None) -> Batch:
    image, text = plan.model.image, plan.model.text

    def rows(dtype: str, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            (plan.config.batch_size, *shape), dtype, sharding=row_sharding(plan.mesh)
        )

    pixels, cached = rows("uint8", image.size, image.size, 3), rows("float32", plan.model.width)
    scalar = jax.ShapeDtypeStruct((), "float32")
    views = rows(plan.compute.dtype, teacher_width or 1)
    return Batch(
        cached if plan.cached_images else pixels,
        rows("int32", text.length),
        rows("uint32", 2, 2),
        rows("bool"),
        rows("int32"),
        rows("float32") if plan.config.loss.class_bias else None,
        Teacher(views, views, scalar, scalar) if teacher_width else None,  # type: ignore[arg-type]
    )


def embed(
    plan: Plan, weights: Weights, batch: Batch, key: Array | None
) -> tuple[Array, Array, Weights]:
    """The images' and the texts' embeddings, and any new running statistics."""
    if whole := plan.compute.layer_sharding:  # Layers are gathered one at a time, as they run.
        rest = {name: array for name, array in weights.items() if "/layers/" not in name}
        weights = weights | lax.with_sharding_constraint(rest, whole)
    model = build(plan.model, weights, plan.compute)
    keys = None if key is None else jax.vmap(jax.random.fold_in, (None, 0))(key, batch.index)
    texts = _in_pieces(plan, model.text, batch.tokens, keys)
    if plan.cached_images:
        return batch.images, texts, {}
    if plan.uses_batch_statistics(len(batch.valid)):
        images, running = model.image.with_batch_statistics(batch.images, batch.valid)
        return images, texts, {f"image/{name}": array for name, array in running.items()}
    keys = None if plan.config.lock_image else keys
    return _in_pieces(plan, model.image, batch.images, keys), texts, {}


def pairing(plan: Plan, batch: Batch) -> dict[str, Any]:
    """The keywords that tell a loss which pairs match, and where they are."""
    ids = batch.ids if plan.config.loss.match_repeats else None
    matches = {"image_ids": ids, "text_ids": ids, "mask": batch.valid}
    return {"mesh": plan.mesh, "bias_offsets": batch.offsets, **matches}


def batch_loss(
    plan: Plan, weights: Weights, batch: Batch, key: Array
) -> tuple[Array, Metrics, Weights]:
    """The loss, what to log, and any new running statistics."""
    config, loss_key = plan.config.loss, jax.random.fold_in(key, len(batch.index))  # no example's
    images, texts, running = embed(plan, weights, batch, key)
    scale, bias, options = jnp.exp(weights["log_scale"]), weights["bias"], pairing(plan, batch)
    variant: dict[str, Any] = {"focal_gamma": config.focal_gamma, **options}
    if config.kind == "softmax":
        loss = softmax_loss(images, texts, scale, direction=config.direction, **variant)
        metrics = {"scale": scale}
    else:
        variant |= {"negatives": config.negatives, "keep": config.keep, "key": loss_key}
        loss, sums = sigmoid_loss(images, texts, scale, bias, return_gradient_sums=True, **variant)
        metrics = {
            "scale": scale,
            "bias": bias,
            "positive_gradient": sums.positive,
            "negative_gradient": sums.negative,
            "gradient_balance": -sums.negative / sums.positive,
        }
    loss *= config.label_weight
    if config.distils:
        distance = distillation_loss(images, texts, scale, bias, batch.teacher, **options)
        loss, metrics["distillation_loss"] = loss + config.teacher_weight * distance, distance
    return loss, metrics | {"loss": loss}, running


def _in_pieces(
    plan: Plan, encode: Callable[[Array, Keys], Array], inputs: Array, keys: Keys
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

        embeddings = encode(
            lax.with_sharding_constraint(piece(inputs), rows), jax.tree.map(piece, keys)
        )
        return lax.with_sharding_constraint(embeddings, rows)

    stacked = lax.map(encode_piece, jnp.arange(pieces))  # [pieces, micro-batch, d]
    by_device = stacked.reshape(pieces, devices, -1, stacked.shape[-1]).swapaxes(0, 1)
    return lax.collapse(by_device, 0, 3)
