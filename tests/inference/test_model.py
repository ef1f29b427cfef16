import dataclasses

import jax
import numpy as np
import pytest
from PIL import Image

from siglip_jax import Model
from siglip_jax.data.images import ImageSpec
from siglip_jax.errors import UserError
from siglip_jax.inference import batching
from tests.checkpoints.small import CAPTIONS, small_model
from tests.inference.samples import write_pictures
from tests.models import reference

SPEC, WEIGHTS = small_model()
PIXELS, _ = reference.random_inputs(SPEC.config, 300)  # more than one batch


@pytest.fixture(scope="module")
def model():
    return Model(SPEC, WEIGHTS)


def test_logits_from_paths_bytes_and_pil_images(model, tmp_path):
    wide, tall = write_pictures(tmp_path)
    pixels = [
        np.asarray(Image.open(path).resize((14, 14), Image.Resampling.BICUBIC))
        for path in (wide, tall, wide)
    ]
    images, texts = (
        rows / np.linalg.norm(rows, axis=1, keepdims=True)
        for rows in reference.encode(SPEC.config, WEIGHTS, pixels, SPEC.tokenizer(CAPTIONS))
    )
    expected = np.exp(WEIGHTS["log_scale"]) * images @ texts.T + WEIGHTS["bias"]
    with Image.open(wide) as opened:
        logits = model.logits([str(wide), tall.read_bytes(), opened], iter(CAPTIONS))
    np.testing.assert_allclose(logits, expected, atol=1e-5)


def test_an_embedding_does_not_depend_on_its_batch_mates(model):
    together = model.embed_pixels(PIXELS)
    for index in (0, 255, 256, 299):
        np.testing.assert_allclose(
            model.embed_pixels(PIXELS[[index]])[0], together[index], atol=1e-6
        )
    short, long = (model.embed_texts(["a cat", mate])[0] for mate in ("", "a dog " * 50))
    np.testing.assert_array_equal(short, long)


def test_odd_sizes_and_new_weights_do_not_recompile(model):
    model.embed_pixels(PIXELS[:16])
    compilations = batching.unit_embeddings._cache_size()
    other = Model(*small_model(seed=1))
    for count in range(9, 16):
        assert other.embed_pixels(PIXELS[:count]).shape == (count, 24)
    assert batching.unit_embeddings._cache_size() == compilations


def test_several_devices_and_half_precision(model):
    expected = model.embed_pixels(PIXELS[:7])
    spread = Model(SPEC, WEIGHTS, devices=jax.devices()[:3]).embed_pixels(PIXELS[:7])
    np.testing.assert_allclose(spread, expected, atol=1e-6)
    rounded = Model(SPEC, WEIGHTS, dtype="bfloat16").embed_pixels(PIXELS[:7])
    assert rounded.dtype == np.float32
    assert 0 < np.abs(rounded - expected).max() < 0.02


def test_no_inputs(model):
    assert model.embed_images([]).shape == model.embed_texts([]).shape == (0, 24)
    assert model.logits([], ["a cat"]).shape == (0, 1)


def test_a_single_input_is_not_taken_for_a_list(model):
    with pytest.raises(UserError, match="must be a list"):
        model.embed_texts("a cat")
    with pytest.raises(UserError, match="must be a list"):
        model.embed_images("cat.png")


@pytest.mark.parametrize("text", [None, "caf\udce9"])
def test_what_is_not_text_is_refused(model, text):
    with pytest.raises(UserError, match="valid Unicode"):
        model.embed_texts(["a cat", text])


def test_fingerprint_follows_weights_and_preprocessing(model):
    assert Model(*small_model()).fingerprint == model.fingerprint
    assert Model(SPEC, WEIGHTS | {"bias": WEIGHTS["bias"] + 1}).fingerprint != model.fingerprint
    bilinear = dataclasses.replace(SPEC, image=ImageSpec(14, "bilinear"))
    assert Model(bilinear, WEIGHTS).fingerprint != model.fingerprint
