import tracemalloc

import numpy as np
import pytest

from siglip_jax.evaluation.ranking import match_ranks
from tests.evaluation.reference import both_ranks, unit


def diagonal(count):
    return np.column_stack([np.arange(count)] * 2)


@pytest.mark.parametrize("tile", [1, 7, 37, 2048])
def test_equals_brute_force_with_many_to_many_matches_and_exact_ties(tile):
    rng = np.random.default_rng(0)
    images = unit(rng.normal(size=(25, 8)))[rng.integers(25, size=37)]
    texts = unit(rng.normal(size=(40, 8)))[rng.integers(40, size=61)]
    matches = np.column_stack([rng.integers(37, size=120), rng.integers(61, size=120)])
    found = match_ranks(images, texts, matches, tile=tile)
    for actual, expected in zip(found, both_ranks(images, texts, matches), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("noise", [0, 2e-7])
def test_a_collapsed_model_ranks_last_whatever_the_rounding(noise):
    rng = np.random.default_rng(0)
    point = rng.normal(size=768)
    images, texts = unit(point * (1 + noise * rng.normal(size=(2, 301, 768))))
    for ranks in match_ranks(images, texts, diagonal(301), tile=128):
        assert (ranks == 300).all()


def test_a_narrow_win_is_a_win():
    texts = unit(np.array([[1, 0], [1, 0.005]]))  # similarities of 1 and 1 − 1.25e-5
    assert match_ranks(texts[:1], texts, diagonal(1))[0] == [0]


def test_nan_neither_hits_nor_is_beaten():
    images = np.eye(3, dtype=np.float32)
    texts = images.copy()
    texts[2] = np.nan
    for_images, for_texts = match_ranks(images, texts, diagonal(3))
    assert for_images.tolist() == [1, 1, np.inf]
    assert for_texts.tolist() == [0, 0, np.inf]


def test_memory_is_a_few_tiles():
    vectors = unit(np.random.default_rng(0).normal(size=(12_000, 32)))
    tracemalloc.start()
    ranks = match_ranks(vectors, vectors, diagonal(12_000))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert not np.any(ranks)
    assert peak < 48 * 2**20  # all similarities at once would take 549 MiB
