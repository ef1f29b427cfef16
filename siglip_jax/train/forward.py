"""The forward pass: from a batch to its embeddings, in micro-batches where it is too large."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from siglip_jax.models.layers import Keys
from siglip_jax.models.weights import Weights
from siglip_jax.sharding import row_sharding
from siglip_jax.train.feed.batch import Batch
from siglip_jax.train.plan import Plan
from siglip_jax.train.state import TrainState


def step_key(state: TrainState) -> Array:
    return jax.random.fold_in(jax.random.key(state.seed), state.step)


def embed(
    plan: Plan, model: nnx.Module, batch: Batch, key: Array | None
) -> tuple[Array, Array, Weights]:
    """The images' and the texts' embeddings, and any new running statistics.

    Without a `key`, the model runs as in inference.
    """
    keys = None if key is None else jax.vmap(jax.random.fold_in, (None, 0))(key, batch.index)
    if batch.caption_rows is None:
        text_keys = _for_each_text(keys, batch.texts_per_image)
        texts, running = _encode(plan, model, "text", batch.tokens, text_keys, batch.text_mask)
    else:  # Through fp32, in which the gradients of a caption's many copies are then summed.
        distinct, running = _encode(plan, model, "text", batch.tokens, None, None)
        texts = distinct.astype(jnp.float32)[batch.caption_rows].astype(distinct.dtype)
    if plan.cached_images:
        return batch.images.astype(texts.dtype), texts, running  # or the loss would widen both
    keys = None if plan.config.lock_image else keys
    images, more = _encode(plan, model, "image", batch.images, keys, batch.valid)
    return images, texts, running | more


def pairing(plan: Plan, batch: Batch) -> dict[str, Any]:
    """The keywords that tell a loss which pairs match, and where they are."""
    has_negatives = batch.text_ids is not None
    ids = batch.ids if has_negatives or plan.config.loss.match_repeats else None
    return {
        "image_ids": ids,
        "text_ids": batch.text_ids if has_negatives else ids,
        "image_mask": batch.valid,
        "text_mask": batch.text_mask,
        "bias_offsets": batch.offsets,
        "mesh": plan.mesh,
        "chip": plan.chip,
    }


def _for_each_text(keys: Keys, count: int) -> Keys:
    if keys is None or count == 1:
        return keys
    return jax.vmap(lambda key: jax.random.split(key, count))(keys).reshape(-1)


def _encode(
    plan: Plan, model: nnx.Module, tower: Any, inputs: Any, keys: Keys, valid: Array | None
) -> tuple[Array, Weights]:
    """One micro-batch at a time, with batch norms frozen if there are several.

    The forward pass keeps only embeddings, so the loss sees the whole batch; the backward pass
    then runs each micro-batch again. The gradient is exact, and activations exist for one only.
    """
    encode = functools.partial(plan.network.encode, model, tower)
    rows, devices = row_sharding(plan.mesh), plan.mesh.size
    count = plan.micro_batches(len(jax.tree.leaves(inputs)[0]))
    if count == 1:
        is_frozen = keys is None or plan.config.lora_rank
        embeddings, running = encode(inputs, keys, None if is_frozen else valid)
        return lax.with_sharding_constraint(embeddings, rows), running

    @jax.checkpoint
    def encode_micro_batch(index: Array) -> Array:
        def part(array: Array) -> Array:  # Each device contributes rows that it already holds.
            split = array.reshape(devices, count, -1, *array.shape[1:])
            return lax.collapse(lax.dynamic_index_in_dim(split, index, 1, keepdims=False), 0, 2)

        own = lax.with_sharding_constraint(jax.tree.map(part, inputs), rows)
        return lax.with_sharding_constraint(encode(own, jax.tree.map(part, keys))[0], rows)

    stacked = lax.map(encode_micro_batch, jnp.arange(count))  # [count, micro-batch, d]
    by_device = stacked.reshape(count, devices, -1, stacked.shape[-1]).swapaxes(0, 1)
    return lax.collapse(by_device, 0, 3), {}
