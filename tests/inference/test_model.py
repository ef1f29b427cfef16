import dataclasses
import hashlib
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from PIL import Image

from siglip_jax import Model
from siglip_jax.data.images import ImageSpec
from siglip_jax.errors import UserError
from siglip_jax.inference import batching
from siglip_jax.inference.classify import classify
from siglip_jax.models.config import BertConfig, ModelConfig, ResNetConfig, VitConfig
from siglip_jax.models.weights import weight_shapes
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


def test_one_value_is_a_list_of_one(model, tmp_path):
    path, _ = write_pictures(tmp_path)
    expected = model.logits([path], ["a cat"])
    with Image.open(path) as opened:
        for image in (path, str(path), path.read_bytes(), opened, np.array(str(path))):
            np.testing.assert_array_equal(model.logits(image, "a cat"), expected, strict=True)
    ((match,),) = classify(model, path, "cat", "a {}")
    assert (match.label, match.logit) == ("cat", expected[0, 0])


def test_patch_features_of_any_number_of_pictures(model):
    features = model.patch_features(PIXELS[:257])
    assert (features.shape, features.dtype) == ((257, 9, 24), np.float32)
    for index in (0, 255, 256):
        patches, positions = reference.cut(SPEC.config, PIXELS[index]), WEIGHTS["image/positions"]
        expected = reference.patch_features(SPEC.config, WEIGHTS, patches, positions)
        np.testing.assert_allclose(features[index], expected, atol=1e-5)
    assert model.patch_features([]).shape == (0, 9, 24)


@pytest.mark.parametrize("text", [None, "caf\udce9"])
def test_what_is_not_text_is_refused(model, text):
    with pytest.raises(UserError, match="valid Unicode"):
        model.embed_texts(["a cat", text])


def test_fingerprint_follows_weights_and_preprocessing(model):
    assert Model(*small_model()).fingerprint == model.fingerprint
    assert Model(SPEC, WEIGHTS | {"bias": WEIGHTS["bias"] + 1}).fingerprint != model.fingerprint
    bilinear = dataclasses.replace(SPEC, image=ImageSpec(14, "bilinear"))
    assert Model(bilinear, WEIGHTS).fingerprint != model.fingerprint


def stored_fingerprint(spec, weights):
    """As indexes and drift references hold it."""
    described = json.dumps(spec.describe(), sort_keys=True) + spec.tokenizer.backend.to_str()
    arrays = (np.asarray(weights[name]).tobytes() for name in sorted(weights))
    return hashlib.sha256(described.encode() + b"".join(arrays)).hexdigest()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    "config",
    [
        SPEC.config,
        ModelConfig(VitConfig(14, 7, 8, 11, 2, 8, layer_scale=True), SPEC.config.text),
        ModelConfig(ResNetConfig(14, 8, 4, (8, 16), (1, 2)), BertConfig(**vars(SPEC.config.text))),
    ],
)
def test_fingerprint_is_the_stored_one_and_sees_every_weight(config, dtype):
    spec, rng = dataclasses.replace(SPEC, config=config), np.random.default_rng(0)
    weights = {name: rng.random(w.shape, "f4") for name, w in weight_shapes(config).items()}
    model = Model(spec, weights, dtype=dtype)
    assert model.fingerprint == stored_fingerprint(spec, weights)
    state = nnx.state(model.module)
    nnx.update(model.module, jax.tree.map(np.array, state))  # other arrays, of the same values
    assert model.fingerprint == stored_fingerprint(spec, weights)
    if dtype == "float32":
        nnx.update(model.module, jax.tree.map(lambda array: 2 * np.asarray(array), state))
        assert model.fingerprint == stored_fingerprint(spec, jax.tree.map(lambda w: 2 * w, weights))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_all_follows_a_module_that_is_trained_in_place(dtype):
    model = Model(SPEC, WEIGHTS, dtype=dtype)
    module, scale, bias, seen = model.module, model.scale, model.bias, {model.fingerprint}
    head = nnx.Optimizer(module.text.head, optax.sgd(1.0), wrt=nnx.Param)
    head.update(module.text.head, nnx.grad(lambda layer: layer.kernel[...].sum())(module.text.head))
    seen.add(model.fingerprint)
    module.log_scale[...] += np.log(2)
    module.bias[...] += 1
    seen.add(model.fingerprint)
    module.text.extra = nnx.Param(jnp.ones(2))
    assert len(seen | {model.fingerprint}) == 4
    assert (model.scale, model.bias) == pytest.approx((2 * scale, bias + 1))
    cosines = model.embed_pixels(PIXELS[:7]) @ model.embed_texts(CAPTIONS).T
    expected = 2 * scale * cosines + bias + 1
    np.testing.assert_allclose(model.logits(PIXELS[:7], CAPTIONS), expected, atol=1e-4)


def test_arrays_alone_in_a_list_and_as_a_batch(model, tmp_path):
    batch = np.random.default_rng(0).integers(0, 256, (2, 20, 30, 3), np.uint8)
    expected = model.embed_images([Image.fromarray(picture) for picture in batch])
    opaque = np.pad(batch, [(0, 0)] * 3 + [(0, 1)], constant_values=255)
    channels_first = batch.transpose(0, 3, 1, 2)
    halves = jnp.asarray(batch, jnp.bfloat16)
    for same in (batch, batch / 255, batch.astype(int), halves, opaque, channels_first):
        np.testing.assert_array_equal(model.embed_images(same), expected)
        np.testing.assert_array_equal(model.embed_images(list(same)), expected)
    for alone in (batch[0], jnp.asarray(batch[0])):
        np.testing.assert_allclose(model.embed_images(alone), expected[:1], atol=1e-6)
    grey = model.embed_images([Image.fromarray(picture) for picture in batch[..., 0]])
    np.testing.assert_array_equal(model.embed_images(batch[..., 0]), grey)
    np.testing.assert_allclose(model.embed_images(batch[0, ..., 0]), grey[:1], atol=1e-6)
    assert len(classify(model, batch[0], np.array(["a cat", "a cup"]))) == 1
    paths = np.array([str(path) for path in write_pictures(tmp_path)])
    np.testing.assert_array_equal(model.embed_images(paths), model.embed_images(list(paths)))


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (np.zeros((3, 20, 30)), "one picture or 3 grey ones"),
        (np.full((20, 30, 3), -0.5), "scale them to 0-1"),
        (np.full((20, 30, 3), -5), "scale them to 0-1"),
        ([np.zeros((2, 20, 30, 3))], r"float64\[2, 20, 30, 3\] is no picture"),
        ([np.zeros((0, 30, 3))], "is no picture"),
        ([None], "NoneType is no picture"),
        (None, "NoneType is no picture"),
    ],
)
def test_what_is_no_picture_is_named(model, images, message):
    with pytest.raises(UserError, match=message):
        model.embed_images(images)
