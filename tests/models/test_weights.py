import dataclasses
import functools

import jax
import numpy as np
import pytest

from siglip_jax.errors import UserError
from siglip_jax.models.config import Compute
from siglip_jax.models.lora import init_adapters, merge_adapters
from siglip_jax.models.presets import PRESETS
from siglip_jax.models.weights import build, init_weights, resize_positions, weight_shapes
from tests.models.reference import ODD, random_weights


@pytest.mark.parametrize("name", PRESETS)
def test_preset_shapes(name):
    config = PRESETS[name]
    shapes = jax.eval_shape(functools.partial(init_weights, config), jax.random.key(0))
    assert shapes == weight_shapes(config)

    def encode(weights, pixels, tokens):
        model = build(config, weights, Compute(dtype="bfloat16"))
        return model.encode_image(pixels), model.encode_text(tokens)

    pixels = jax.ShapeDtypeStruct((2, config.image.size, config.image.size, 3), "uint8")
    tokens = jax.ShapeDtypeStruct((2, config.text.length), "int32")
    expected = jax.ShapeDtypeStruct((2, config.width), "bfloat16")
    assert jax.eval_shape(encode, shapes, pixels, tokens) == (expected, expected)


@pytest.mark.parametrize(("name", "millions"), [("B/16", 203), ("L/16", 652), ("So400m/14", 877)])
def test_presets_have_the_released_models_sizes(name, millions):
    assert sum(shape.size for shape in weight_shapes(PRESETS[name]).values()) // 10**6 == millions


def test_initial_spread_ignores_the_layer_axis():
    weights = jax.jit(functools.partial(init_weights, PRESETS["tiny"]))(jax.random.key(0))
    for name, variance in {
        "image/layers/mlp/up/kernel": 2 / (64 + 256),
        "text/layers/attention/query/kernel": 1 / 64,
        "image/patches/kernel": 1 / 192,
        "text/tokens": 1 / 64,
    }.items():
        assert np.var(weights[name]) == pytest.approx(variance, rel=0.05), name
    query, key = (weights[f"text/layers/attention/{part}/kernel"] for part in ("query", "key"))
    assert not np.allclose(query, key)
    assert not np.allclose(query[0], query[1])


def test_resized_positions_keep_their_place():
    weights = random_weights(ODD)
    config, resized = resize_positions(ODD, weights, 36)
    assert (config.image.size, config.text) == (36, ODD.text)
    centres = resized["image/positions"].reshape(9, 9, -1)[1::3, 1::3]
    np.testing.assert_allclose(centres.reshape(9, -1), weights["image/positions"], atol=1e-6)
    same = resize_positions(ODD, weights, ODD.image.size)[1]
    np.testing.assert_array_equal(same["image/positions"], weights["image/positions"])


def test_adapters_start_as_no_change_and_merge_as_a_product():
    weights = random_weights(ODD)
    adapters = init_adapters(weights, 2, jax.random.key(0), towers=["text"])
    assert len(adapters) == 2 * 6
    jax.tree.map(np.testing.assert_array_equal, merge_adapters(weights | adapters), weights)

    name = "text/layers/mlp/up/kernel"
    gradients = jax.grad(lambda a: merge_adapters(weights | a)[name].sum())(adapters)
    a, b = adapters[f"{name}/lora_a"], gradients[f"{name}/lora_b"]
    assert np.all(b != 0)
    merged = merge_adapters(weights | adapters | {f"{name}/lora_b": b})
    np.testing.assert_allclose(merged[name], weights[name] + np.matmul(a, b), atol=1e-5)


def test_adapters_run_apart_as_they_do_merged():
    weights = random_weights(ODD)
    adapted = weights | {
        name: np.random.default_rng(0).normal(0, 0.2, array.shape).astype(np.float32)
        for name, array in init_adapters(weights, 2, jax.random.key(0)).items()
    }
    tokens = np.arange(ODD.text.length)[None] % ODD.text.vocab_size
    encode = jax.jit(lambda weights: build(ODD, weights).encode_text(tokens))
    np.testing.assert_allclose(encode(adapted), encode(merge_adapters(adapted)), atol=1e-4)
    assert not np.allclose(encode(adapted), encode(weights), atol=1e-2)


@pytest.mark.parametrize(
    ("config", "change", "message"),
    [
        (ODD.image, {"heads": 5}, "no multiple"),
        (ODD.image, {"size": 3}, "below the patch size"),
        (ODD.text, {"depth": 0}, "positive"),
        (Compute(), {"dtype": "bf16"}, "bfloat16"),
        (Compute(), {"patch_drop": 1.0}, "below 1"),
    ],
)
def test_bad_configs_are_refused(config, change, message):
    with pytest.raises(UserError, match=message):
        dataclasses.replace(config, **change)
