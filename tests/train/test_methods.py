"""Each method as a config choice: policies, teachers, class biases and other towers."""

import dataclasses
import functools
import math

import jax
import numpy as np
import pytest
from PIL import Image
from scipy.special import logit

import siglip_jax
from siglip_jax.checkpoints.hf import export_hf
from siglip_jax.checkpoints.runs import read_run
from siglip_jax.data.sources import open_source
from siglip_jax.errors import UserError
from siglip_jax.models.config import BertConfig, ModelConfig, ResNetConfig
from siglip_jax.train import forward
from siglip_jax.train.feed.feed import _class_offsets
from siglip_jax.train.forward import step_key
from siglip_jax.train.networks import choice
from siglip_jax.train.networks.towers import Towers
from siglip_jax.train.optimizer import OptimizerConfig, make_optimizer
from siglip_jax.train.state import create_state
from siglip_jax.train.trainer import train
from tests.losses import reference
from tests.train import small
from tests.train.test_step import make_plan

pytestmark = pytest.mark.xdist_group("methods")
CLIP = ModelConfig(ResNetConfig(16, 8, 4, (8, 16), (1, 1)), BertConfig(12, 300, 16, 1, 2, 32))
NO_SIZES = {key: None for key in small.SETTINGS if key.startswith("model.")}


def embed(plan, weights, batch, key):
    return forward.embed(plan, plan.network.build(weights, plan.compute), batch, key)


def before_step(plan, *arguments):
    return plan.objective.lead.before_step(plan, *arguments)


@pytest.fixture(scope="module")
def fresh():
    plan = make_plan()
    return create_state(plan, {}), jax.device_put(small.random_batch(plan))


@pytest.mark.parametrize(
    ("changes", "step", "last_size", "expected"),
    [
        ({"loss.bias": -3.0}, 0, None, -3),
        ({"loss.bias": "none"}, 0, None, 0),
        ({"loss.bias": "prior"}, 0, None, -math.log(15)),
        ({"init": "a model"}, 0, None, -10),
        ({"loss.bias_policy": "reset", "loss.policy_every": 4}, 8, 16, -math.log(15)),
        ({"loss.bias_policy": "reset", "loss.policy_every": 4}, 9, 16, -10),
        ({"loss.bias_policy": "frozen"}, 1000, 8, -10 - math.log(15 / 7)),
        ({"loss.bias": "none"}, 5, 8, -10),
    ],
)
def test_bias_policies(fresh, changes, step, last_size, expected):
    plan = make_plan(changes | {"loss.match_repeats": False})
    plan, (state, batch) = dataclasses.replace(plan, starts_with_bias="init" in changes), fresh
    if step == 0:
        state = create_state(plan, jax.device_get(state.weights))
    state = before_step(plan, state, batch, step, last_size)
    assert float(state.weights["bias"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("changes", "learned"),
    [
        ({}, {"log_scale", "bias"}),
        ({"loss.bias": "none", "loss.scale_policy": "frozen"}, set()),
        ({"loss.bias_policy": "frozen"}, {"log_scale"}),
        ({"loss.bias_policy": "reset", "loss.scale_policy": "dynamic"}, {"bias"}),
        ({"loss.kind": "softmax"}, {"log_scale"}),
    ],
)
def test_what_the_optimiser_trains(changes, learned):
    assert make_plan(changes).trained({"log_scale": 0, "bias": 0}).keys() == learned


def test_the_dynamic_temperature_is_the_same_on_any_devices(fresh):
    state, batch = fresh
    changes = {"loss.kind": "softmax", "loss.scale_policy": "dynamic", "loss.policy_every": 3}
    images, texts, _ = jax.jit(functools.partial(embed, make_plan()))(state.weights, batch, None)
    valid = np.asarray(batch.valid)
    expected = reference.temperature(images, texts, image_mask=valid, text_mask=valid)
    for devices in ((1, 1), (4, 1)):
        plan = make_plan(changes, devices)
        state = create_state(plan, jax.device_get(state.weights))
        assert before_step(plan, state, small.random_batch(plan), 4, 16) is state
        moved = before_step(plan, state, small.random_batch(plan), 6, 16)
        assert np.exp(-moved.weights["log_scale"]) == pytest.approx(expected, rel=1e-5)


def test_batch_norm_spans_all_devices_ignores_padding_and_freezes_under_micro_batching():
    def run(devices, pixel=0, **top_level):
        plan = dataclasses.replace(make_plan(devices=devices, **top_level), network=Towers(CLIP))
        state, batch = create_state(plan, {}), small.random_batch(plan)
        batch.images[~batch.valid] = pixel
        images, _, running = jax.jit(functools.partial(embed, plan))(
            state.weights, batch, step_key(state)
        )
        return np.asarray(images)[batch.valid], jax.device_get(running)

    alone, spread = run((1, 1)), run((4, 1), pixel=255)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), spread, alone)
    assert alone[1]["image/stem/running_mean"].any()
    images, running = run((1, 1), micro_batch_size=8)
    assert not running
    assert not np.allclose(images, alone[0], atol=1e-2)


@pytest.fixture(scope="module")
def clip_run(tmp_path_factory, table):
    folder = tmp_path_factory.mktemp("clip")
    changes = {"model.preset": "clip", "data.source": table, "loss.kind": "softmax", "steps": 3}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(choice.PRESETS, "clip", CLIP)
        train(small.config(NO_SIZES | changes), folder)
    return folder


def test_a_resnet_and_bert_train_and_load(clip_run, tmp_path):
    spec, weights = read_run(clip_run)
    assert spec.config.image == CLIP.image
    assert (weights["image/stem/running_var"] != 1).all()
    assert small.rows(clip_run)[0]["scale"] == pytest.approx(1 / 0.07)
    assert siglip_jax.load(clip_run).logits([Image.new("RGB", (9, 7))], ["a", "b"]).shape == (1, 2)
    with pytest.raises(UserError, match="no bert tower"):
        export_hf(spec, weights, tmp_path / "export")


def test_a_student_that_is_its_teacher_has_nothing_to_learn(clip_run, table, tmp_path):
    """Only if both see the same pairs and crops. It also takes a softmax run on by sigmoid."""
    changes = {
        "init": str(clip_run),
        "lock_image": True,
        "steps": 2,
        "data.source": table,
        "data.crop": 0.5,
        "loss.teacher": str(clip_run),
        "loss.negatives": "random",
        "loss.keep": 3,
        "optimizer.learning_rate": 0.0,
    }
    with pytest.raises(UserError, match=r"image\.width is 32, but the tower .* has 16"):
        train(small.config(NO_SIZES | changes | {"model.image.width": 32}), tmp_path)
    train(small.config(NO_SIZES | changes), tmp_path)
    for row in small.rows(tmp_path):
        assert abs(row["distillation_loss"]) < 1e-5 < row["loss"]
        assert row["bias"] == siglip_jax.load(clip_run).bias != 0


def test_distillation_alone_follows_a_teacher_of_another_shape(clip_run, table, tmp_path):
    loss = {"teacher": str(clip_run), "label_weight": 0.0, "bias": "teacher", "scale": "teacher"}
    changes = {f"loss.{key}": value for key, value in loss.items()}
    train(
        small.config(changes | {"data.source": table, "model.image.size": 32, "steps": 30}),
        tmp_path,
    )
    (first, *_, last), teacher = small.rows(tmp_path), siglip_jax.load(clip_run)
    assert (first["scale"], first["bias"]) == pytest.approx((teacher.scale, teacher.bias))
    assert last["loss"] == last["distillation_loss"] < first["loss"] / 3


def test_class_biases_give_each_class_its_own_prior(tmp_path):
    for number, name in enumerate(["common"] * 48 + ["rare"] * 16):
        (tmp_path / "data" / name).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), (number, 0, 0)).save(tmp_path / "data" / name / f"{number}.png")
    offsets = _class_offsets(open_source(str(tmp_path / "data")))
    np.testing.assert_allclose(offsets, logit([0.75, 0.25]) - logit(0.625), atol=1e-6)

    changes = {"data.source": str(tmp_path / "data"), "loss.class_bias": True, "loss.scale": 1e-6}
    train(small.config(changes, steps=1, batch_size=64), tmp_path / "run")
    entropy = -(0.75 * math.log(0.75) + 0.25 * math.log(0.25))
    assert small.rows(tmp_path / "run")[0]["loss"] == pytest.approx(64 * entropy, rel=1e-4)
    with pytest.raises(UserError, match="class labels"):
        _class_offsets(open_source("scenes"))


def test_a_pretrained_image_tower_gets_a_tenth_of_the_rate_and_no_decay():
    names = "image/patches/kernel", "image/head/kernel", "text/head/kernel"
    weights = dict.fromkeys(names, np.ones((2, 2), np.float32))
    optimizer = make_optimizer(OptimizerConfig("adamw"), -1, pretrained_image=True)
    updates, _ = optimizer.update(weights, optimizer.init(weights), weights)
    assert [updates[name][0, 0].item() for name in names] == pytest.approx(
        [0.1, 1.1, 1.1], rel=1e-4
    )
