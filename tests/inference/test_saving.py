import dataclasses
import pathlib

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from siglip_jax import Model, load
from siglip_jax.checkpoints import saved
from siglip_jax.checkpoints.formats import read_spec
from siglip_jax.errors import UserError
from siglip_jax.models.config import BertConfig, ModelConfig, ResNetConfig, VitConfig
from tests.checkpoints.small import small_model
from tests.models.reference import random_inputs, random_weights

SPEC, WEIGHTS = small_model()
OTHER = random_weights(SPEC.config, seed=1)
UP = "text/layers/mlp/up/kernel"


def assert_same(weights, expected):
    assert weights.keys() == expected.keys()
    for name, array in weights.items():
        np.testing.assert_array_equal(array, expected[name], name, strict=True)


def test_weights_are_unrounded_copies_that_follow_the_module():
    model = Model(SPEC, WEIGHTS, dtype="bfloat16")
    model.weights["text/tokens"][...] = 0
    assert_same(model.weights, small_model()[1])
    model.module.text.layers.blocks[1].mlp.up.kernel[...] *= 0
    changed = WEIGHTS[UP] * np.float32([1, 0, 1])[:, None, None]
    assert_same(model.weights, WEIGHTS | {UP: changed})
    assert model.fingerprint == Model(SPEC, model.weights).fingerprint


def test_weights_of_an_altered_module_are_refused():
    model = Model(SPEC, WEIGHTS)
    model.module.text.extra = nnx.Param(jnp.ones(2))
    with pytest.raises(UserError, match=r"module\.text\.extra has been added"):
        _ = model.weights
    del model.module.text.extra
    model.module.text.head.bias = nnx.Param(jnp.ones(1))
    with pytest.raises(UserError, match=r"module\.text\.head\.bias has been .* reshaped"):
        _ = model.weights


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_all_follows_new_weights(dtype):
    model, expected = Model(SPEC, WEIGHTS, dtype=dtype), Model(SPEC, OTHER, dtype=dtype)
    module, before = model.module, model.fingerprint
    model.set_weights(OTHER)
    assert model.module is module
    assert before != model.fingerprint == expected.fingerprint
    assert (model.scale, model.bias) == (expected.scale, expected.bias)
    assert_same(model.weights, OTHER)
    pixels, _ = random_inputs(SPEC.config, 1)
    np.testing.assert_array_equal(model.embed_pixels(pixels), expected.embed_pixels(pixels))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (OTHER | {"extra": 1}, "no weight named extra"),
        ({"bias": OTHER["bias"]}, "is missing"),
        (OTHER | {UP: OTHER[UP][0]}, r"has shape \(20, 28\), not \(3, 20, 28\)"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(weights, message):
    model = Model(SPEC, WEIGHTS)
    with pytest.raises(UserError, match=message):
        model.set_weights(weights)
    assert_same(model.weights, WEIGHTS)


def test_every_kind_is_saved_over_the_last_and_opens_as_it_was(tmp_path):
    for config in (
        SPEC.config,
        ModelConfig(VitConfig(14, 7, 8, 2, 2, 8, layer_scale=True), SPEC.config.text),
        ModelConfig(ResNetConfig(14, 8, 4, (8, 16), (1, 2)), BertConfig(**vars(SPEC.config.text))),
    ):
        model = Model(dataclasses.replace(SPEC, config=config), random_weights(config))
        model.module.bias[...] += 1
        model.save(tmp_path / "new" / "model")
        assert load(tmp_path / "new" / "model").fingerprint == model.fingerprint
        assert read_spec(tmp_path / "new" / "model").config == config


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("notes.txt", "holds notes.txt"),
        ("run.json", "is a run folder"),
        (saved.FILE_NAME, "is not a saved model"),
    ],
)
def test_saving_replaces_nothing_else(tmp_path, name, message):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=message):
        Model(SPEC, WEIGHTS).save(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "mine")]


def test_a_save_that_fails_leaves_the_earlier_model(tmp_path, monkeypatch):
    Model(SPEC, WEIGHTS).save(tmp_path)

    def write_half(path, content):
        pathlib.Path(path).write_bytes(content[: len(content) // 2])
        raise OSError("the disk is full")

    monkeypatch.setattr(saved.Path, "write_bytes", write_half)
    with pytest.raises(OSError, match="full"):
        Model(SPEC, OTHER).save(tmp_path)
    assert_same(load(tmp_path).weights, WEIGHTS)


def test_a_newer_or_damaged_file_is_named(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(saved, "FORMAT_VERSION", 2)
        Model(SPEC, WEIGHTS).save(tmp_path)
    with pytest.raises(UserError, match="format version 2"):
        load(tmp_path)
    Model(SPEC, WEIGHTS).save(tmp_path)
    content = (tmp_path / saved.FILE_NAME).read_bytes()
    for length in (100, len(content) - 100):
        (tmp_path / saved.FILE_NAME).write_bytes(content[:length])
        with pytest.raises(UserError, match="safetensors is damaged"):
            load(tmp_path)


def test_a_run_of_the_users_own_module_says_how_to_open_it(tmp_path):
    (tmp_path / "run.json").write_text("{}")
    for open_it in (load, read_spec):
        with pytest.raises(UserError, match=r"your own NNX module.*call `fit` again"):
            open_it(tmp_path)
