"""The compiled step: micro-batches, optimisers, non-finite steps, and what it communicates."""

import dataclasses
import functools
import math
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

from siglip_jax import losses
from siglip_jax.models.config import BertConfig, ModelConfig, ResNetConfig
from siglip_jax.sharding import MIN_SHARDED_SIZE
from siglip_jax.train.config_file import load_config
from siglip_jax.train.feed.batch import abstract_batch, with_shared_captions
from siglip_jax.train.networks.towers import Towers
from siglip_jax.train.objectives import sigmoid
from siglip_jax.train.optimizer import OptimizerConfig, learning_rate, make_optimizer
from siglip_jax.train.sizing.collectives import transfers
from siglip_jax.train.sizing.throughput import step_flops
from siglip_jax.train.state import abstract_state, create_state
from siglip_jax.train.step import gradients, jit_step
from tests.train import small


def make_plan(changes=None, devices=(1, 1), **top_level):
    config = small.config(changes, **top_level)
    grid = np.reshape(jax.devices()[: math.prod(devices)], devices)
    return small.plan(config, Mesh(grid, ("data", "fsdp")))


def compiled(plan):
    return (
        jit_step(plan)
        .lower(abstract_state(plan), abstract_batch(plan, plan.network.config))
        .compile()
    )


def gradient_of(plan, batch=None):
    function = jax.jit(functools.partial(gradients, plan))
    return jax.device_get(function(create_state(plan, {}), batch or small.random_batch(plan))[0])


def assert_same_gradient(actual, wanted):
    for name, expected in wanted.items():
        assert expected.any() or name.endswith("key/bias"), name
        atol = 2e-5 * np.abs(expected).max()
        np.testing.assert_allclose(actual[name], expected, rtol=0, atol=atol, err_msg=name)


def test_micro_batches_give_the_same_gradient_on_every_leaf():
    noisy = {"dropout": 0.2, "patch_drop": 0.5, "compute.unroll": False, "model.text.depth": 2}
    whole = gradient_of(make_plan(noisy))
    for devices, micro in (((1, 1), 8), ((2, 2), 4)):
        split = gradient_of(
            make_plan(noisy | {"compute.fsdp": devices[1]}, devices, micro_batch_size=micro)
        )
        assert_same_gradient(split, whole)
    quiet = gradient_of(make_plan(noisy | {"dropout": 0.0, "patch_drop": 0.0}))
    assert abs(quiet["log_scale"] - whole["log_scale"]) > 1e-3 * abs(whole["log_scale"])


def test_activation_memory_follows_the_micro_batch():
    def working_bytes(micro):
        plan = make_plan({"model.image.size": 128}, batch_size=256, micro_batch_size=micro)
        return compiled(plan).memory_analysis().temp_size_in_bytes

    whole, half, quarter = map(working_bytes, (256, 128, 64))
    assert half < 0.6 * whole
    assert quarter < 0.6 * half


def test_micro_batches_never_exceed_their_size():
    plan = make_plan(devices=(2, 1), micro_batch_size=10)
    assert [plan.micro_batches(size) for size in (8, 20, 24, 28)] == [1, 2, 3, 7]


def test_the_step_permutes_embeddings_and_never_gathers_them(monkeypatch):
    def collectives():
        program = compiled(make_plan(devices=(8, 1))).as_text()
        return set(re.findall(r" (collective-permute|all-gather|all-to-all)[\w-]*\(", program))

    assert collectives() == {"collective-permute"}

    def dense(*arguments, return_gradient_sums, focal_gamma, backend, negatives, keep, key, **rest):
        loss = losses.dense_sigmoid_loss(*arguments, **rest)
        return loss, losses.GradientSums(loss, loss)

    monkeypatch.setattr(sigmoid, "sigmoid_loss", dense)
    assert collectives() == {"all-gather"}


def test_fsdp_sends_weights_and_token_rows_and_no_other_activations():
    changes = {"compute.fsdp": 4, "compute.unroll": False, "model.image.depth": 2}
    plan = make_plan(changes, devices=(2, 4), batch_size=8 * 13)
    made = transfers(compiled(plan).as_text())
    text = plan.network.config.text
    gathered = {t.shape for t in made if t.operation == "all-gather"}
    assert (16, 256) in {shape[-2:] for shape in gathered}
    assert [shape for shape in gathered if any(n % 13 == 0 for n in shape)] == [(52, text.length)]
    assert all(math.prod(t.shape) < text.vocab_size * text.width for t in made)
    exchanged = sum(t.bytes * n for t, n in made.items() if t.operation == "all-to-all")
    assert exchanged == 2 * 4 * 13 * text.length * text.width  # the rows, and their gradient


@pytest.mark.parametrize("preset", ["tiny", "ResNet-50+BERT"])
def test_fsdp_gathers_kernels_in_the_compute_dtype(preset):
    """In fp16, since a CPU widens bf16 for its collectives."""
    plan = make_plan({"compute.fsdp": 4, "compute.dtype": "float16"}, devices=(1, 4))
    if preset != "tiny":
        towers = ResNetConfig(16, 64, 64, (256,), (1,)), BertConfig(12, 1024, 16, 1, 2, 256)
        plan = dataclasses.replace(plan, network=Towers(ModelConfig(*towers)))
    gathered = [t for t in transfers(compiled(plan).as_text()) if t.operation == "all-gather"]
    assert {t.dtype for t in gathered if math.prod(t.shape) >= MIN_SHARDED_SIZE} == {"f16"}


def test_micro_batches_add_up_their_bf16_gradients_in_fp32():
    changes = {"compute.fsdp": 2, "compute.dtype": "bfloat16"}
    gradient = gradient_of(make_plan(changes, devices=(1, 2), micro_batch_size=4))
    for name in ("image/pool/mlp/up/kernel", "text/layers/mlp/up/kernel", "text/head/kernel"):
        assert (gradient[name].astype(jnp.bfloat16) != gradient[name]).mean() > 0.5, name


def test_transfers_are_counted_through_nested_loops():
    mesh = Mesh(jax.devices()[:2], ("data",))

    def passed_on(_, x):
        return jnp.sin(jax.lax.ppermute(x, "data", [(0, 1), (1, 0)]))

    @jax.shard_map(mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P())
    def program(x):
        x = jax.lax.fori_loop(0, 5, lambda _, x: jax.lax.fori_loop(0, 7, passed_on, x), x)
        return jax.lax.psum(x.astype(jnp.int32).sum(0), "data")

    assert transfers(jax.jit(program).lower(np.ones((6, 4), np.float32)).compile().as_text()) == {
        ("collective-permute", "f32", (3, 4)): 35,
        ("all-reduce", "s32", (4,)): 1,
    }


def test_state_is_sharded_from_creation():
    state = create_state(make_plan(devices=(2, 4)), {})
    name = "image/layers/mlp/up/kernel"
    for array in (state.weights[name], state.optimizer["adamw"].nu[name]):
        assert array.addressable_shards[0].data.shape == (1, 16, 256 // 4)


def test_a_non_finite_step_changes_only_the_counters():
    plan = make_plan()
    step, batch = jit_step(plan), small.random_batch(plan)
    state, _ = step(create_state(plan, {}), batch)
    before = jax.device_get(state)
    poisoned = batch._replace(tokens=batch.tokens + 10**6)  # JAX reads NaN beyond a table's end
    state, metrics = step(state, poisoned)
    assert np.isnan(metrics["loss"])
    jax.tree.map(np.testing.assert_array_equal, state[1:3], before[1:3])
    assert (state.step, state.skipped_steps, state.skipped_in_a_row) == (2, 1, 1)
    state, _ = step(state, batch)
    assert (state.skipped_steps, state.skipped_in_a_row) == (1, 0)
    assert state.weights["bias"] != before.weights["bias"]


def test_fp16_lowers_its_loss_scale_until_gradients_match_fp32():
    plan = make_plan({"compute.dtype": "float16"})
    step, batch = jit_step(plan), small.random_batch(plan)
    state = create_state(plan, {})
    state = state._replace(loss_scale=state.loss_scale * 2**9)
    for _ in range(25):
        state, metrics = step(state, batch)
        if not state.skipped_in_a_row:
            break
    assert state.skipped_steps > 0
    assert state.loss_scale == 2.0 ** (24 - int(state.skipped_steps))
    expected = float(optax.tree.norm(gradient_of(make_plan())))
    assert float(metrics["gradient_norm"]) == pytest.approx(expected, rel=0.02)

    state, _ = step(
        state._replace(step=state.step * 0 + 999, loss_scale=state.loss_scale / 8), batch
    )
    assert state.loss_scale == metrics["loss_scale"] / 4


@pytest.mark.parametrize(
    ("kind", "start", "capped_at"), [("softmax", 99.0, 100), ("softmax", 117.3, 117.3)]
)
def test_softmax_caps_the_scale_but_never_below_the_loaded_one(kind, start, capped_at):
    plan = make_plan({"loss.kind": kind, "optimizer.learning_rate": 0.5})
    state = create_state(plan, {"log_scale": np.log(start)})
    assert np.exp(state.max_log_scale) == pytest.approx(capped_at)
    above = state._replace(weights=state.weights | {"log_scale": state.max_log_scale + 1})
    state, _ = jit_step(plan)(above, small.random_batch(plan))
    assert np.exp(state.weights["log_scale"]) == pytest.approx(capped_at)


WEIGHTS = {
    "log_scale": jnp.float32(2),
    "bias": jnp.float32(-10),
    "image/layers/mlp/up/kernel": jnp.ones((2, 128, 160)),
    "image/layers/mlp/up/bias": jnp.ones((2, 160)),
    "text/tokens": jnp.ones((8, 4)),
    "text/head/kernel": jnp.ones((4, 4)),
}


def random_gradients(seed):
    rng = np.random.default_rng(seed)
    return {k: rng.normal(size=w.shape).astype(np.float32) for k, w in WEIGHTS.items()}


def test_the_default_is_the_papers_adamw():
    kernels = {name: name.endswith("kernel") for name in WEIGHTS}
    adamw = optax.adamw(1e-3, b2=0.95, weight_decay=0.1, mask=kernels)
    paper, ours = (
        optax.chain(optax.clip_by_global_norm(1.0), adamw),
        make_optimizer(OptimizerConfig("adamw"), 1e-3),
    )
    paper_state, state = paper.init(WEIGHTS), ours.init(WEIGHTS)
    for seed in range(3):
        expected, paper_state = paper.update(random_gradients(seed), paper_state, WEIGHTS)
        updates, state = ours.update(random_gradients(seed), state, WEIGHTS)
    for name in WEIGHTS:
        np.testing.assert_allclose(updates[name], expected[name], atol=1e-9)


@pytest.mark.parametrize("kind", ["adamw", "adafactor", "lion", "muon"])
def test_optimisers_descend_and_decay_only_kernels(kind):
    optimizer = make_optimizer(OptimizerConfig(kind, decay_image=False, text_lr_factor=0.5), -1)
    update, state = jax.jit(optimizer.update), optimizer.init(WEIGHTS)
    decay, _ = update(optax.tree.zeros_like(WEIGHTS), state, WEIGHTS)
    assert {k: float(v.mean()) for k, v in decay.items() if v.any()} == {
        "text/head/kernel": pytest.approx(0.05)
    }
    grads = random_gradients(0)
    updates, _ = update(grads, state, optax.tree.zeros_like(WEIGHTS))
    assert all(np.vdot(updates[name], grads[name]) > 0 for name in WEIGHTS)


def test_muon_orthogonalises_each_layers_kernel_and_no_stacked_bias():
    optimizer = make_optimizer(OptimizerConfig("muon", weight_decay=0), 1)
    updates, _ = jax.jit(optimizer.update)(random_gradients(0), optimizer.init(WEIGHTS), WEIGHTS)
    singular = np.linalg.svd(updates["image/layers/mlp/up/kernel"], compute_uv=False)
    assert singular.max() < 2 * singular.min()
    assert np.median(np.abs(updates["image/layers/mlp/up/bias"])) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [(1 + math.cos(math.pi * step / 8)) / 2 for step in range(8)]),
        ({"schedule": "linear"}, [step / 8 for step in range(8, 0, -1)]),
        ({"schedule": "constant"}, [1] * 8),
        ({"schedule": "constant", "cooldown": 0.4}, [1] * 5 + [0.75, 0.5, 0.25]),
        ({"schedule": "rsqrt"}, [math.sqrt(2 / step) for step in range(3, 11)]),
    ],
)
def test_schedules(keys, expected):
    rates = learning_rate(OptimizerConfig(warmup=0.2, **keys), 10, jnp.arange(10))
    np.testing.assert_allclose(rates, 1e-3 * np.array([0.5, 1, *expected]), rtol=1e-5)


def test_an_unknown_optimiser_is_an_error():
    with pytest.raises(ValueError, match="'sgd'; choose from auto, adamw"):
        OptimizerConfig("sgd")


def test_only_a_run_from_scratch_defaults_to_muon():
    kinds = {
        name: load_config(name, {"init": "a model"} if name == "finetune" else {}).optimizer.kind
        for name in ("quickstart", "finetune", "clip", "siglip_b16")
    }
    assert list(kinds.values()) == ["muon", "adamw", "adamw", "adafactor"]


def repeating_batch(plan, distinct):
    batch = small.random_batch(plan)
    return batch._replace(tokens=batch.tokens[np.arange(len(batch.valid)) % distinct])


def test_embedding_each_caption_once_gives_the_same_gradient():
    plain = make_plan(batch_size=32, patch_drop=0.5)
    split = make_plan(devices=(2, 1), batch_size=32, patch_drop=0.5, micro_batch_size=4)
    batch = repeating_batch(plain, 5)
    shared = with_shared_captions(split, batch)
    assert len(shared.tokens) == 8
    assert step_flops(split, shared) < step_flops(split, batch)
    assert_same_gradient(gradient_of(split, shared), gradient_of(plain, batch))


@pytest.mark.parametrize(
    ("changes", "distinct", "rows"),
    [
        ({}, 1, 1),
        ({}, 8, 8),
        ({}, 9, 16),
        ({"dropout": 0.1}, 2, 16),
        ({"compute.share_captions": False}, 2, 16),
    ],
)
def test_when_captions_are_shared(changes, distinct, rows):
    plan = make_plan(changes)
    batch = repeating_batch(plan, distinct)
    shared = with_shared_captions(plan, batch)
    assert len(shared.tokens) == rows
    order = slice(None) if shared.caption_rows is None else shared.caption_rows
    np.testing.assert_array_equal(shared.tokens[order], batch.tokens)


def test_the_unmasked_finish_keeps_every_patch():
    plan = make_plan(patch_drop=0.5, unmasked_finish=0.2)
    assert [plan.at(step).compute.patch_drop for step in range(10)] == [0.5] * 8 + [0, 0]


def test_the_step_needs_nothing_but_jax_flax_optax_and_chex():
    """So that its benchmark runs on a bare accelerator machine."""
    code = (
        "import sys, siglip_jax.train.step, siglip_jax.train.sizing.throughput; print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "optax" in loaded
    assert not loaded & {"grain", "draccus", "tensorflow_datasets", "pyarrow", "tokenizers", "PIL"}
