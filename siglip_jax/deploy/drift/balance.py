"""The bias that balances each side of a pool. It falls as batches grow, so all have one size."""

import jax
import numpy as np
from jax import Array, lax

from siglip_jax.deploy.drift.pool import Pool
from siglip_jax.losses import calibrate_bias

MAX_BATCH_SIZE = 128
BATCHES = 16  # for each side


def common_batch_size(pool: Pool) -> int:
    """A power of two, so that checks of similar size give comparable biases."""
    half = max(2, pool.smaller_side // 2)
    return min(MAX_BATCH_SIZE, 2 ** (half.bit_length() - 1))


def balancing_biases(
    pool: Pool, side: np.ndarray, scale: float, rng: np.random.Generator
) -> np.ndarray:
    """For random batches from the clusters that `side` marks, but not those of one caption alone.

    No batch takes two pairs from a cluster: they would match more often in a small sample.
    """
    rows, size = np.flatnonzero(side[pool.cluster]), common_batch_size(pool)

    def batch() -> np.ndarray:
        shuffled = rng.permutation(rows)
        _, first_of_cluster = np.unique(pool.cluster[shuffled], return_index=True)
        return shuffled[np.sort(first_of_cluster)[:size]]

    batches = pool.pairs[np.stack([batch() for _ in range(BATCHES)])]
    _, ids = np.unique(batches.caption_ids, return_inverse=True)
    biases = np.asarray(_calibrate_each(batches.images, batches.texts, ids.astype("int32"), scale))
    return biases[np.isfinite(biases)].astype(float)


@jax.jit
def _calibrate_each(images: Array, texts: Array, ids: Array, scale: float) -> Array:
    def calibrate(batch: tuple[Array, Array, Array]) -> Array:
        image, text, same = batch
        return calibrate_bias(image, text, scale, image_ids=same, text_ids=same, normalize=False)

    return lax.map(calibrate, (images, texts, ids))
