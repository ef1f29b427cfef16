"""A global batch as the step takes it."""

from typing import Any, NamedTuple

import jax
import numpy as np

from siglip_jax.models.config import ModelConfig
from siglip_jax.sharding import row_sharding
from siglip_jax.train.plan import Plan


class Batch(NamedTuple):
    """N images and M texts: each image's caption, followed by any hard negatives."""

    images: Any  # uint8 [N, size, size, 3], cached embeddings [N, d], or a user's pytree
    tokens: Any  # [M, length], or only the distinct texts if there are `caption_rows`
    ids: Any  # [N, 2, 2]: wide ids of the picture and of the caption
    valid: Any  # [N]
    index: Any  # [N]: the example's place in the global batch, whichever device holds it
    offsets: Any = None  # [M]: the bias of each caption's class
    text_ids: Any = None  # [M, 2, 2], if there are hard negatives
    text_valid: Any = None  # [M], likewise
    caption_rows: Any = None  # [M]: each text's row in `tokens`
    extras: Any = None  # by term: what its `prepare` made

    @property
    def text_mask(self) -> Any:
        return self.valid if self.text_valid is None else self.text_valid

    @property
    def texts_per_image(self) -> int:
        return len(self.text_mask) // len(self.valid)


def with_shared_captions(plan: Plan, batch: Batch) -> Batch:
    """A host's batch with each distinct caption once, if that halves the text tower's work.

    Several hosts would have to agree on a shape at every step, and dropout makes captions differ.
    """
    config, devices, tokens = plan.config, plan.mesh.size, batch.tokens
    if not config.compute.share_captions or config.dropout or jax.process_count() > 1:
        return batch
    rows = np.ascontiguousarray(tokens).view(f"V{tokens[0].nbytes}").ravel()  # quick to sort
    _, firsts, rows = np.unique(rows, return_index=True, return_inverse=True)
    padded = devices * 2 ** ((len(firsts) - 1) // devices).bit_length()  # few shapes to compile
    if 2 * padded > len(tokens):
        return batch
    distinct = tokens[np.resize(firsts, padded)]
    return batch._replace(tokens=distinct, caption_rows=rows.astype(np.int32))


def abstract_batch(plan: Plan, model: ModelConfig) -> Batch:
    """Without `extras`."""
    config, side = plan.config, model.image.size
    negatives = config.data.negatives_per_picture if config.data.negative_column else 0
    n, m = config.batch_size, config.batch_size * (1 + negatives)

    def array(dtype: str, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=row_sharding(plan.mesh))

    pixels, embeddings = array("uint8", n, side, side, 3), array("float32", n, model.width)
    return Batch(
        images=embeddings if plan.cached_images else pixels,
        tokens=array("int32", m, model.text.length),
        ids=array("uint32", n, 2, 2),
        valid=array("bool", n),
        index=array("int32", n),
        offsets=array("float32", m) if config.loss.class_bias else None,
        text_ids=array("uint32", m, 2, 2) if negatives else None,
        text_valid=array("bool", m) if negatives else None,
    )
