"""A global batch as the step takes it."""

from typing import Any, NamedTuple

import jax
import numpy as np

from siglip_jax.losses import Teacher
from siglip_jax.sharding import row_sharding
from siglip_jax.train.plan import Plan


class Batch(NamedTuple):
    images: Any  # uint8 [N, size, size, 3], or cached embeddings [N, d]
    tokens: Any  # [N, length], or only the distinct captions if there are `caption_rows`
    ids: Any  # [N, 2, 2]: wide ids of the picture and of the caption
    valid: Any  # [N]
    index: Any  # [N]: the example's place in the global batch, whichever device holds it
    offsets: Any = None  # [N]: the bias of each caption's class
    teacher: Any = None
    caption_rows: Any = None  # [N]: each example's row in `tokens`


def with_shared_captions(plan: Plan, batch: Batch) -> Batch:
    """A host's batch with each distinct caption once, if that halves the text tower's work.

    Several hosts would have to agree on a shape at every step, and dropout makes captions differ.
    """
    config, devices, tokens = plan.config, plan.mesh.size, batch.tokens
    if not config.compute.share_captions or config.dropout or jax.process_count() > 1:
        return batch
    as_bytes = tokens.view(f"V{tokens[0].nbytes}").ravel()  # far quicker to sort than rows
    _, firsts, rows = np.unique(as_bytes, return_index=True, return_inverse=True)
    padded = devices * 2 ** ((len(firsts) - 1) // devices).bit_length()  # few shapes to compile
    if 2 * padded > len(tokens):
        return batch
    distinct = tokens[np.resize(firsts, padded)]
    return batch._replace(tokens=distinct, caption_rows=rows.astype(np.int32))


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
