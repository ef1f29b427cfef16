"""Where the right answer ranks among all candidates, both ways, without an N × M array."""

import numpy as np

# Similarities this close are tied. Equal embeddings can differ by a few units of float32
# rounding (6e-8), according to their place in a batch or a tile, and that must not decide a rank.
TIE = 1e-6
TILE = 2048


def match_ranks(
    images: np.ndarray, texts: np.ndarray, matches: np.ndarray, *, tile: int = TILE
) -> tuple[np.ndarray, np.ndarray]:
    """For each image, and for each text: how many wrong candidates its best match fails to beat.

    Args:
        images: [N, d] unit vectors.
        texts: [M, d] unit vectors.
        matches: [P, 2] integers, the (image, text) rows that belong together.
        tile: the side of the block of similarities that is held at once.

    Returns:
        [N] and [M] ranks, 0 being first. A tie counts as a loss, and so does a NaN candidate.
        The rank is infinite where no match has a similarity that is a number.
    """
    rows, columns = matches.T
    matched = _similarities_of(images, texts, matches, tile)
    image_threshold = _thresholds(len(images), rows, matched)
    text_threshold = _thresholds(len(texts), columns, matched)
    image_ranks = np.where(np.isnan(image_threshold), np.inf, 0)
    text_ranks = np.where(np.isnan(text_threshold), np.inf, 0)
    for top in range(0, len(images), tile):
        down = slice(top, top + tile)
        in_band = matches[rows // tile == top // tile]
        for left in range(0, len(texts), tile):
            across = slice(left, left + tile)
            block = images[down] @ texts[across].T
            in_block = in_band[in_band[:, 1] // tile == left // tile] % tile
            block[tuple(in_block.T)] = -np.inf  # matches do not compete with one another
            image_ranks[down] += _count_unbeaten(block, image_threshold[down, None], axis=1)
            text_ranks[across] += _count_unbeaten(block, text_threshold[None, across], axis=0)
    return image_ranks, text_ranks


def _similarities_of(
    images: np.ndarray, texts: np.ndarray, matches: np.ndarray, tile: int
) -> np.ndarray:
    pieces = np.split(matches, range(tile, len(matches), tile))
    return np.concatenate([np.vecdot(images[piece[:, 0]], texts[piece[:, 1]]) for piece in pieces])


def _thresholds(count: int, owners: np.ndarray, matched: np.ndarray) -> np.ndarray:
    """The similarity below which a candidate is beaten by each query's best match."""
    best = np.full(count, np.nan, np.float32)
    np.fmax.at(best, owners, matched)
    return best - np.float32(TIE)


def _count_unbeaten(block: np.ndarray, thresholds: np.ndarray, axis: int) -> np.ndarray:
    # Not `>=`, which would leave NaN out.
    return block.shape[axis] - (block < thresholds).sum(axis, dtype=np.int32)
