"""Pictures of any aspect ratio, as padded sequences of patches (NaFlex, arXiv 2502.14786)."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from siglip_jax.errors import require
from siglip_jax.models.pixels import are_pixels


class Patches(NamedTuple):
    patches: jax.Array  # [N, length, patch·patch·3], as uint8 or in [−1, 1], row by row
    grid: jax.Array  # [N, 2] integers: each picture's rows and columns of patches
    mask: jax.Array  # [N, length], false for padding


def checked_patches(inputs: Patches | Mapping, patch_size: int) -> Patches:
    """From `Patches`, or a dictionary with its three keys."""
    given = Patches(**inputs) if isinstance(inputs, Mapping) else inputs
    patches, grid, mask = map(jnp.asarray, given)
    width = 3 * patch_size**2
    require(
        (patches.shape[2:], patches.shape[:2]) == ((width,), mask.shape)
        and grid.shape == (len(patches), 2)
        and are_pixels(patches),
        f"patches are {patches.dtype}{list(patches.shape)}, with a grid of {list(grid.shape)} and "
        f"a mask of {list(mask.shape)}; this model takes uint8 or floats [N, length, {width}], "
        "[N, 2] and [N, length]",
    )
    return Patches(patches, grid, mask.astype(bool))


def positions_on_grids(positions: jax.Array, grids: jax.Array, length: int) -> jax.Array:
    """Square position embeddings [side², w], resized to each of `grids` [N, 2]: [N, length, w].

    It is bilinear with anti-aliasing, as `jax.image.resize`, but one compilation serves all grids.
    """
    side, index = math.isqrt(len(positions)), jnp.arange(length)
    rows, columns = jnp.split(jnp.maximum(grids, 1).astype(jnp.int32), 2, axis=1)
    down = _triangle_filter(jnp.minimum(index // columns, rows - 1), rows, side)
    across = _triangle_filter(index % columns, columns, side)
    both = (down[..., :, None] * across[..., None, :]).reshape(len(grids), length, side**2)
    return jnp.matmul(both, positions, precision="highest")


def _triangle_filter(index: jax.Array, new: jax.Array, old: int) -> jax.Array:
    """[N, length, old]: how much of each old row goes into row `index` of `new` [N, 1] rows."""
    stride = (old / new)[..., None]
    distances = jnp.abs((index[..., None] + 0.5) * stride - 0.5 - jnp.arange(old))
    weights = jnp.maximum(1 - distances / jnp.maximum(stride, 1), 0)
    return weights / weights.sum(-1, keepdims=True)
