"""`fit` with a user's own module, arrays, optimiser, terms and hooks."""

import functools
import itertools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import siglip_jax
from siglip_jax import fit
from siglip_jax.errors import UserError
from siglip_jax.losses import pair_loss
from siglip_jax.train.config.loss import LossConfig
from siglip_jax.train.config.plugins import described_term
from siglip_jax.train.config.user_optimizer import adapted
from siglip_jax.train.config_file import load_config
from siglip_jax.train.hooks import Hook
from siglip_jax.train.objectives import Sigmoid, Softmax, Term, TermOutput
from siglip_jax.train.trainer import train
from tests.train import own, small

pytestmark = [pytest.mark.xdist_group("fit"), pytest.mark.usefixtures("two_devices")]
BATCHES = [own.columns(16, seed) for seed in range(3)]
QUICK = {"steps": 3, "batch_size": 16, "log_every": 1}


def plain_loop(batches, optimizer):
    """The paper's algorithm on a whole logit matrix."""
    graph, params = nnx.split(own.Plain())
    params = params, jnp.log(10.0), jnp.float32(-3)

    def loss(params, batch):
        model = nnx.merge(graph, params[0])
        x, y = model.encode_image(batch["image"]), model.encode_text(batch["text"])
        x, y = (v / jnp.linalg.norm(v, axis=1, keepdims=True) for v in (x, y))
        signs = 2 * jnp.eye(len(x)) - 1
        return jax.nn.softplus(-signs * (jnp.exp(params[1]) * x @ y.T + params[2])).sum() / len(x)

    state, gradient = optimizer.init(params), jax.jit(jax.grad(loss))
    for batch in batches:
        updates, state = optimizer.update(gradient(params, batch), state)
        params = optax.apply_updates(params, updates)
    return own.arrays(nnx.merge(graph, params[0])) | {"log_scale": params[1], "bias": params[2]}


@pytest.mark.parametrize("settings", [{}, {"micro_batch_size": 4, "compute": {"fsdp": 2}}])
def test_it_trains_in_place_as_a_plain_loop_would(tmp_path, settings):
    batches = [*BATCHES[:2], own.columns(9, 5)]  # The last is short, as a loader's often is.
    model, sgd = own.Plain(), optax.sgd(0.1, momentum=0.9)
    fit(
        model,
        iter(batches),
        tmp_path,
        steps=3,
        optimizer=sgd,
        objective=Sigmoid(bias=-3),
        **settings,
    )
    trained, expected = own.arrays(model), plain_loop(batches, sgd)
    assert trained.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(trained[name], expected[name], atol=2e-5, err_msg=name)
    assert "Training scores" in (tmp_path / "report.html").read_text()


@pytest.fixture(scope="module")
def finished(tmp_path_factory, two_devices):
    folder, model, calls = tmp_path_factory.mktemp("own"), own.Noisy(), []
    objective = ["sigmoid", own.Anchor(weight=0.1)]
    data = {"source": own.columns(), "eval_source": own.items(10, 1) + own.items()[:2]}

    def call(model, **changes):
        arguments = {"data": data, "optimizer": optax.adam(1e-2), "objective": objective}
        return fit(model, workdir=folder, eval_every=2, **arguments | QUICK | changes)

    result = call(model, hooks=lambda step, metrics: calls.append((step, metrics)) or 7)
    return folder, model, calls, result, call


def test_a_term_has_its_own_weights_state_and_metrics(finished):
    rows, mean = small.rows(finished[0]), 0
    for row in rows:
        mean = (mean + row["anchor_loss"]) / 2
        assert row["anchor_mean"] == pytest.approx(mean)
        assert row["loss"] == pytest.approx(row["sigmoid_loss"] + 0.1 * row["anchor_loss"])
    assert len({row["anchor_sum"] for row in rows}) == 3


def test_a_function_sees_every_step_and_only_true_stops_it(finished):
    folder, _, calls, *_ = finished
    assert [(step, m["loss"]) for step, m in calls] == [
        (r["step"], r["loss"]) for r in small.rows(folder)
    ]
    assert ["eval/image_to_text_r1" in metrics for _, metrics in calls] == [False, True, False]


def test_scores_are_those_of_the_model_in_inference_and_own_up_to_overlap(finished):
    _, model, _, result, _ = finished
    assert own.arrays(model)["norm/mean"].any()
    assert not model.dropout.deterministic
    model = nnx.clone(model)
    model.eval()
    items = own.items(10, 1) + own.items()[:2]
    x = model.encode_image(np.stack([item["image"] for item in items]))
    y = model.encode_text(np.stack([item["text"] for item in items]))
    cosines = x @ (y / jnp.linalg.norm(y, axis=1, keepdims=True)).T
    ranks = (cosines > jnp.diag(cosines)[:, None]).sum(1)
    for k in 1, 5, 10:
        assert result.scores[f"image_to_text_r{k}"] == pytest.approx(float((ranks < k).mean()))
    assert result.scores["trained_on"] == 2


def test_the_same_call_again_gives_the_trained_weights(finished):
    _, trained, _, result, call = finished
    for model in own.Noisy(), nnx.clone(trained):
        assert call(model) == result
        small.assert_same_weights(own.arrays(model), own.arrays(trained))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"optimizer": optax.adam(2e-2)},
            r"its optimizer .* has been replaced.*accept_changes=True",
        ),
        ({"optimizer": optax.sgd(1e-2), "steps": 4}, "another kind of optimiser"),
        ({"objective": ["sigmoid", own.Anchor(weight=0.2)]}, "objective was"),
        (
            {"data": {"source": own.columns(seed=3), "eval_source": own.items(9)}},
            "pairs were different",
        ),
        ({}, "its model has been replaced"),
    ],
)
def test_another_run_is_refused_and_leaves_the_model_alone(finished, changes, message):
    model = own.Noisy()
    model.project.bias[...] += not changes
    before = own.arrays(model)
    with pytest.raises(UserError, match=message):
        finished[-1](model, **changes)
    small.assert_same_weights(own.arrays(model), before)
    assert (finished[0] / "report.html").exists()


def test_such_a_run_is_no_model_and_no_config(finished):
    with pytest.raises(UserError, match="fit"):
        siglip_jax.load(finished[0])
    with pytest.raises(UserError, match="records a call of `fit`"):
        train(load_config(finished[0] / "config.yaml"), finished[0])


class Diary(Hook):
    def __init__(self):
        self.entries = []
        for name in "start", "flush", "finish":
            setattr(self, name, lambda run, *_, name=name: self.entries.append((name, run.step)))

    def after_step(self, run):
        return run.step == 2

    def on_log(self, run, row):
        row["half"] = np.float32(0.5)

    def close(self):
        self.entries.append("close")


def test_a_hook_stops_early_and_only_a_call_without_it_goes_on(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("siglip_jax"), "propagate", True)
    diary = Diary()
    for model in own.Plain(), own.Plain():
        result = fit(model, itertools.cycle(BATCHES), tmp_path, steps=5, hooks=[diary])
        assert (result.step, result.scores) == (2, small.scores(tmp_path))
    assert [(row["step"], row["half"]) for row in small.rows(tmp_path)] == [(1, 0.5), (2, 0.5)]
    assert diary.entries == [("start", 0), ("flush", 2), ("finish", 2), "close"]

    with pytest.raises(UserError, match="iterator has ended"):
        fit(model, iter(BATCHES[:2]), tmp_path, steps=5)
    assert "cannot be rewound" in caplog.text
    assert (tmp_path / "checkpoints/4").exists()


class Counter(Term):
    """Counts beyond what an int32 can square, and makes a further pass with dropout."""

    def init_state(self, plan, weights):
        return {"count": 0}

    def loss(self, x):
        metrics = {"count": x.state["count"], "kept": x.model.dropout(jnp.arange(99.0)).sum()}
        return TermOutput(0.0, metrics, {"count": x.state["count"] + 50_000})


class Augmented:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return {"image": np.random.default_rng().normal(size=512), "text": [index]}


def test_a_failing_hook_costs_no_step_even_on_data_that_is_augmented_at_random(tmp_path):
    objective = [Sigmoid(scale_policy="dynamic"), Counter()]
    run = functools.partial(fit, own.Noisy(), Augmented(), tmp_path, objective=objective, **QUICK)
    with pytest.raises(ZeroDivisionError):
        run(hooks=lambda step, _: 1 / (2 - step))
    assert (tmp_path / "checkpoints/2").exists()
    run()
    rows = small.rows(tmp_path)
    assert [row["count"] for row in rows] == [0, 50_000, 100_000]
    assert len({row["kept"] for row in rows}) == 3
    # b was calibrated for the dynamic t, which is not the usual 10.
    assert 1 / 0.14 < rows[0]["scale"] < 9.5
    assert rows[0]["gradient_balance"] == pytest.approx(1, abs=2e-3)


def test_losses_that_close_over_different_values_are_different():
    def hinge(margin):
        return pair_loss(lambda logits, match: jnp.maximum(margin, logits))

    assert described_term(hinge(1)) == described_term(hinge(1)) != described_term(hinge(5))


def test_the_loss_sections_weights_go_by_the_kind_of_term():
    loss = LossConfig(teacher="a", teacher_weight=0.3, label_weight=0.0)
    terms = loss.terms(["distillation", "sigmoid", own.Anchor])
    assert [term.weight for term in terms] == [0.3, 0, 1]

    class Undeclared(Term):
        weight = 0.1

    with pytest.raises(UserError, match="make Undeclared a frozen dataclass"):
        Undeclared()


def test_a_config_names_a_term_and_a_hook_by_import_path(tmp_path):
    changes = {
        "objective": '[softmax, {term: "tests/train/own.py:Anchor", momentum: 1e-1}]',
        "hooks": "tests.train.own:stop_at_two",
        "loss.scale": 5,
        "eval_limit": 8,
    }
    config = small.config(changes)
    for _ in range(2):  # Its own hook has ended it, so the second call has nothing to do.
        assert train(config, tmp_path).step == 2
    first, _ = small.rows(tmp_path)
    assert first["scale"] == pytest.approx(5)
    assert first["anchor_mean"] == pytest.approx(0.9 * first["anchor_loss"])
    assert load_config(tmp_path / "config.yaml") == config
    assert not [name for name in siglip_jax.load(tmp_path).weights if "anchor" in name]


class Tokens(nnx.Module):
    """Takes pixels, and a pytree for its texts if they come as arrays."""

    def __init__(self, dtype=jnp.float32):
        self.project = nnx.Linear(48, 8, param_dtype=dtype, rngs=nnx.Rngs(0))
        self.words = nnx.Embed(256, 8, param_dtype=dtype, rngs=nnx.Rngs(1))
        self.log_scale, self.bias = nnx.Param(jnp.log(4.0)), nnx.Param(-2.0)

    def encode_image(self, pixels):
        return self.project(pixels.reshape(len(pixels), -1) / 255)

    def encode_text(self, text):
        return self.words(text["ids"] if isinstance(text, dict) else text).mean(1)


def test_a_module_reads_files_and_keeps_its_own_scale_bias_and_types(tmp_path, table):
    def tokenizer(texts):
        return [list(text.encode().ljust(40)[:40]) for text in texts]

    model = Tokens(jnp.bfloat16)
    with pytest.raises(UserError, match="needs image_size= and tokenizer="):
        fit(model, table, tmp_path, **QUICK)
    data = {"source": table, "holdout": 0.2}
    result = fit(model, data, tmp_path, image_size=4, tokenizer=tokenizer, **QUICK)
    assert (small.rows(tmp_path)[0]["scale"], small.rows(tmp_path)[0]["bias"]) == pytest.approx(
        (4, -2)
    )
    assert (result.scores["images"], model.words.embedding.dtype) == (12, jnp.bfloat16)
    assert model.bias[...] != -2
    assert "Sample retrievals" in (tmp_path / "report.html").read_text()


def test_items_may_be_pytrees_and_a_small_dataset_is_one_batch(tmp_path):
    rng = np.random.default_rng(0)
    data = [{"image": rng.random((4, 4, 3)), "text": {"ids": [n, n + 1]}} for n in range(13)]
    fit(Tokens(), data, tmp_path, steps=1, objective=Softmax(), micro_batch_size=6)
    assert small.rows(tmp_path)[0]["batch_size"] == 12


class PerRow(Term):
    def loss(self, x):
        return x.images.sum(1)


class Narrow(own.Plain):
    def encode_text(self, tokens):
        return super().encode_text(tokens)[:, :4]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": nnx.Linear(2, 2, rngs=nnx.Rngs(0))}, "no method encode_image"),
        ({"model": 3}, "cannot be trained"),
        ({"model": Narrow()}, "differ in width"),
        ({"data": []}, "empty"),
        ({"data": [{"image": np.ones(512), "text": "a"}] * 16}, "tokenizer="),
        ({"data": [{"picture": np.ones(512)}] * 16}, "has no 'image'"),
        ({"data": [{"image": np.ones(n + 1), "text": [1]} for n in range(16)]}, "differ in shape"),
        ({"data": iter(own.items())}, "rows at once"),
        ({"data": iter([own.columns(8)])}, "only batches of 8"),
        ({"data": {"source": own.items(), "holdout": 0.1}}, "holdout does not apply to arrays"),
        ({"optimizer": "sgd"}, "optimizer.kind must be"),
        ({"optimizer": optax.adam}, "no optax optimiser"),
        ({"objective": "hinge"}, "no term 'hinge'"),
        ({"objective": "no_such.module:loss"}, "cannot import"),
        ({"objective": {"term": "softmax", "keep": 3}}, "unexpected keyword argument 'keep'"),
        ({"objective": Sigmoid(), "loss": {"focal_gamma": 2}}, "focal_gamma does not apply"),
        ({"objective": PerRow()}, "one number"),
        ({"objective": lambda logits, match: logits}, "in losses.pair_loss"),
        ({"objective": Sigmoid(), "loss": {"label_weight": 0}}, "label_weight does not apply"),
        ({"optimizer": optax.lbfgs()}, "cannot update a flat dict of .*log_scale"),
        ({"data": BATCHES * 6}, r"pass iter\(data\)"),
        ({"hooks": [3]}, "neither a Hook nor a function"),
        ({"lora_rank": 4}, "library's own towers"),
        ({"micro_batch": 4}, "did you mean 'micro_batch_size'"),
    ],
)
def test_mistakes_are_named(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        fit(workdir=tmp_path, **{"model": own.Plain(), "data": own.items()} | QUICK | changes)


WEIGHTS = {"log_scale": jnp.float32(2), "bias": jnp.float32(-10), "kernel": jnp.ones((2, 3))}


def test_a_stock_optimiser_decays_neither_scale_nor_bias():
    optimizer = adapted(optax.adamw(1.0, weight_decay=0.5))
    updates, _ = optimizer.update(optax.tree.zeros_like(WEIGHTS), optimizer.init(WEIGHTS), WEIGHTS)
    assert {k: float(v.mean()) for k, v in updates.items()} == {
        "log_scale": 0,
        "bias": 0,
        "kernel": -0.5,
    }


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.contrib.schedule_free_adamw(0.1),
        optax.noisy_sgd(0.1, key=0),
        POLYAK := optax.polyak_sgd(),
        optax.adafactor(0.1, momentum=0.9),
        optax.MultiSteps(optax.adam(0.1), 2),
        optax.inject_hyperparams(optax.sgd)(0.1),
    ],
)
def test_unusual_optimisers_update_as_they_would_alone(optimizer):
    def run(optimizer, **extra):
        weights, state = WEIGHTS, optimizer.init(WEIGHTS)
        for _ in range(2):
            updates, state = jax.jit(optimizer.update)(WEIGHTS, state, weights, **extra)
            weights = optax.apply_updates(weights, updates)
        return weights

    extra = {"value": 1.0} if optimizer is POLYAK else {}
    actual = run(adapted(optimizer), value=1.0)
    jax.tree.map(np.testing.assert_array_equal, actual, run(optimizer, **extra))
