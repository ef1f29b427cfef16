"""Patch features, and pictures given as padded patches."""

import dataclasses

import jax
import numpy as np
import pytest

from siglip_jax.errors import UserError
from siglip_jax.models.config import PLAIN, Compute, ModelConfig, ResNetConfig, VitConfig
from siglip_jax.models.patches import Patches
from siglip_jax.models.weights import build
from tests.models import reference
from tests.models.reference import ODD, random_inputs, random_weights

WEIGHTS = random_weights(ODD)
PIXELS, _ = random_inputs(ODD, 2)
GRIDS = [(3, 3), (2, 5), (7, 1), (1, 1)]  # the model's own; and smaller or larger, either way
LENGTH = 12


@jax.jit
def features(inputs):
    return build(ODD, WEIGHTS).image.features(inputs)


def padded(length=LENGTH, padding=np.nan):
    """The first picture is `PIXELS[0]`. The second has a hole."""
    patches = np.random.default_rng(0).uniform(-1, 1, (len(GRIDS), 20, 48))[:, :length]
    patches[0, :9] = reference.cut(ODD, PIXELS[0])
    mask = np.arange(length) < np.prod(GRIDS, axis=1)[:, None]
    mask[1, 3] = False
    return Patches(np.float32(np.where(mask[..., None], patches, padding)), np.array(GRIDS), mask)


def test_each_picture_is_encoded_as_if_alone_on_its_own_grid():
    inputs, square = padded(), WEIGHTS["image/positions"].reshape(3, 3, -1)
    resized = jax.jit(lambda: [jax.image.resize(square, (*g, 24), "bilinear") for g in GRIDS])()
    for patches, _, mask, pooled, found, positions in zip(
        *inputs, *map(np.asarray, features(inputs)), resized, strict=True
    ):
        kept = np.flatnonzero(mask)
        positions = np.asarray(positions).reshape(-1, 24)[kept]
        expected = reference.patch_features(ODD, WEIGHTS, patches[kept], positions)
        np.testing.assert_allclose(found[kept], expected, atol=1e-5)
        np.testing.assert_allclose(pooled, reference.pool(ODD, WEIGHTS, expected), atol=1e-5)
        assert not found[~mask].any()


def test_a_full_square_grid_is_the_pixels():
    for of_patches, of_pixels in zip(features(padded()), features(PIXELS), strict=True):
        expected = np.asarray(of_pixels)[0]
        np.testing.assert_allclose(np.asarray(of_patches)[0, : len(expected)], expected, atol=1e-5)


def test_padding_changes_neither_embeddings_nor_gradients_even_with_dropout():
    keys = jax.random.split(jax.random.key(0), len(GRIDS))
    config = dataclasses.replace(ODD, image=dataclasses.replace(ODD.image, depth=1))
    weights = random_weights(config)

    def total(positions, inputs):
        model = build(config, weights | {"image/positions": positions}, Compute(dropout=0.2))
        embeddings = model.encode_image(inputs, keys=keys)
        return (embeddings**2).sum(), embeddings

    run = jax.jit(jax.grad(total, has_aux=True))
    short, long = padded(), padded(17, 5.0)._asdict()
    for a, b in zip(*(run(weights["image/positions"], x) for x in (short, long)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize(
    ("image", "shape"),
    [
        (VitConfig(14, 4, 8, 1, 2, 8, 10), (9, 8)),
        (ResNetConfig(14, 10, 4, (8, 16), (1, 1)), (4, 16)),
    ],
)
def test_other_towers_give_patches_and_their_embedding_in_one_pass(image, shape):
    config = ModelConfig(image, ODD.text)
    weights = {n: abs(w) if n.endswith("_var") else w for n, w in random_weights(config).items()}

    @jax.jit
    def run():
        model = build(config, weights)
        return (
            model.encode_image(PIXELS),
            model.image.features(PIXELS),
            model.patch_features(PIXELS),
        )

    embeddings, (pooled, patches), alone = jax.device_get(run())
    assert patches.shape == (2, *shape)
    np.testing.assert_allclose(pooled, embeddings, atol=1e-5, equal_nan=False)
    np.testing.assert_array_equal(alone, patches)
    if image.kind == "resnet":
        means = reference.linear(weights, "image/head", patches.mean(1))
        np.testing.assert_allclose(means, embeddings, atol=1e-5)
    with pytest.raises(UserError, match="the input is a Patches; this model takes"):
        build(config, weights).encode_image(padded())


@pytest.mark.parametrize(
    ("change", "compute", "message"),
    [
        ({"patches": np.zeros((4, LENGTH, 47))}, PLAIN, r"\[N, length, 48\]"),
        ({"patches": np.zeros((4, LENGTH, 48), int)}, PLAIN, "uint8 or floats"),
        ({"mask": np.ones((4, 3))}, PLAIN, r"a mask of \[4, 3\]"),
        ({"grid": np.ones(2)}, PLAIN, r"a grid of \[2\]"),
        ({}, Compute(patch_drop=0.5), "patch_drop is for pixels"),
    ],
)
def test_wrong_patches_are_refused(change, compute, message):
    def run(inputs):
        keys = jax.random.split(jax.random.key(0), 4)
        return build(ODD, WEIGHTS, compute).encode_image(inputs, keys=keys)

    with pytest.raises(UserError, match=message):
        jax.eval_shape(run, padded()._replace(**change))
