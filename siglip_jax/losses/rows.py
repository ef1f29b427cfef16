"""One side of a batch, images or texts, and the checks on what callers pass for it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike


class Rows(NamedTuple):
    """Everything that is known per image, or per text. Each leaf has n rows."""

    embeddings: Array  # [n, d], as the caller gave them
    ids: Any = None  # [n, K, words]
    valid: Any = None  # [n]; None if all are
    offsets: Any = None  # [n], added to the row's logits
    inverse_norms: Any = None  # [n]; None if the embeddings are taken as they are
    statistics: Any = None  # whatever else a pair function needs, often from an earlier turn

    @property
    def length(self) -> int:
        return len(self.embeddings)

    def zero_padded(self) -> Array:
        """The embeddings with padding rows zeroed: they may hold anything, and 0·NaN is NaN."""
        if self.valid is None:
            return self.embeddings
        return jnp.where(self.valid[:, None], self.embeddings, 0)


def wide_ids(ids: ArrayLike) -> Any:
    """Splits ids of up to 64 bits into two 32-bit words each: [N] or [N, K] → [N, K, 2].

    JAX cuts int64 to 32 bits on the way into `jit`, so distinct hashes could come to match. Call
    this on the host and pass the result as `image_ids` or `text_ids`. NumPy ids that are handed
    straight to a loss need no such step.

    >>> wide_ids(np.array([7, 7 + 2**32])).tolist()
    [[[7, 0]], [[7, 1]]]
    """
    xp: Any = jnp if isinstance(ids, Array) else np
    numbers = xp.asarray(ids)
    if numbers.ndim == 3 and numbers.shape[2] == 2 and numbers.dtype == np.uint32:
        return numbers
    if numbers.ndim not in (1, 2) or not jnp.issubdtype(numbers.dtype, jnp.integer):
        raise ValueError(
            f"ids must be integers of shape [N] or [N, K], got {numbers.dtype}{list(numbers.shape)}"
        )
    high = numbers >> 32 if numbers.dtype.itemsize == 8 else xp.where(numbers < 0, -1, 0)
    words = xp.stack([numbers.astype(np.uint32), high.astype(np.uint32)], axis=-1)
    return words[:, None] if numbers.ndim == 1 else words


def checked_rows(name: str, embeddings: Any, ids: Any, mask: Any) -> Rows:
    embeddings = jnp.asarray(embeddings)
    if embeddings.ndim != 2 or 0 in embeddings.shape:
        raise ValueError(
            f"{name} must have shape [rows, d] and not be empty, got {list(embeddings.shape)}"
        )
    if not jnp.issubdtype(embeddings.dtype, jnp.floating):
        raise ValueError(f"{name} must hold floating-point embeddings, got {embeddings.dtype}")
    rows = len(embeddings)
    if ids is not None and len(ids := wide_ids(ids)) != rows:
        raise ValueError(f"{name}_ids has {len(ids)} rows, but {name} has {rows}")
    if mask is not None and (mask := jnp.asarray(mask, bool)).shape != (rows,):
        raise ValueError(f"the {name} mask must have shape [{rows}], got {list(mask.shape)}")
    return Rows(embeddings, ids, mask)


def check_sides_agree(images: Rows, texts: Rows) -> None:
    (n, image_width), (m, text_width) = images.embeddings.shape, texts.embeddings.shape
    if image_width != text_width:
        raise ValueError(f"image is {image_width} wide but text is {text_width} wide")
    if (images.ids is None) != (texts.ids is None):
        raise ValueError("give both image_ids and text_ids, or neither")
    if images.ids is None and n != m:
        raise ValueError(f"{n} images and {m} texts need image_ids and text_ids to be paired")
    if images.ids is not None and images.ids.shape[1] != texts.ids.shape[1]:
        raise ValueError(
            f"image_ids has {images.ids.shape[1]} columns but text_ids has {texts.ids.shape[1]}"
        )


def checked_scalar(name: str, value: ArrayLike, dtype: jax.typing.DTypeLike) -> Array:
    value = jnp.asarray(value, dtype)
    if value.size != 1:
        raise ValueError(f"{name} must be a scalar, got shape {list(value.shape)}")
    return value.reshape(())
