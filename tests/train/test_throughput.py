"""The three parts of `mfu`: the FLOPs, the seconds and the peak."""

import functools
import math
import time
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
from jax.extend import core
from jax.interpreters import partial_eval

from siglip_jax.models.config import (
    BertConfig,
    ImageTowerConfig,
    ModelConfig,
    ResNetConfig,
    TextTowerConfig,
    VitConfig,
)
from siglip_jax.sharding import training_mesh
from siglip_jax.train.feed.batch import abstract_batch
from siglip_jax.train.hooks import Hook
from siglip_jax.train.hooks.hook import Run
from siglip_jax.train.hooks.recorder import Recorder
from siglip_jax.train.sizing import throughput
from siglip_jax.train.state import abstract_state
from siglip_jax.train.step import gradients
from tests.train import small

TEXT = TextTowerConfig(8, 100, 32, 1, 2, 64)
MODELS = {
    "siglip": ModelConfig(ImageTowerConfig(64, 32, 32, 1, 2, 64), TEXT),
    "vit": ModelConfig(VitConfig(32, 8, 32, 2, 2, 64, 32), BertConfig(8, 100, 32, 1, 2, 64)),
    "resnet": ModelConfig(ResNetConfig(32, 32, 16, (32,), (1,)), TEXT),
}


def make_plan(changes, model="siglip"):
    return small.plan(small.config(changes), training_mesh(), MODELS[model])


def products(jaxpr):
    """The FLOPs of a traced program's matrix products and convolutions."""
    total = 0
    for step in jaxpr.eqns:
        inner = sum(map(products, core.jaxprs_in_params(step.params)))
        if step.primitive.name == "shard_map":
            inner *= step.params["mesh"].size
        total += inner * step.params.get("length", 1)
        if step.primitive.name == "dot_general":
            (summed, _), _ = step.params["dimension_numbers"]
            terms = math.prod(step.invars[0].aval.shape[axis] for axis in summed)
        elif step.primitive.name == "conv_general_dilated":
            kernel = step.invars[1].aval
            terms = kernel.size / kernel.shape[step.params["dimension_numbers"].rhs_spec[0]]
        else:
            continue
        total += 2 * step.outvars[0].aval.size * terms
    return total


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("method", [{}, {"init": "a", "lora_rank": 1}])
def test_no_flops_are_counted_that_the_step_does_not_compute(model, method):
    plan = make_plan(method, model)
    batch = abstract_batch(plan, MODELS[model])
    jaxpr = jax.make_jaxpr(functools.partial(gradients, plan))(abstract_state(plan), batch).jaxpr
    needed, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    assert 0.8 < throughput.step_flops(plan, batch) / products(needed) <= 1.001


class Loss:
    """The result of a step that the devices finish at a given time."""

    def __init__(self, due):
        self.due = due

    def is_ready(self):
        return time.perf_counter() >= self.due

    def block_until_ready(self):
        time.sleep(max(0, self.due - time.perf_counter()))

    def __array__(self, *_, **__):
        self.block_until_ready()
        return np.ones(())


@pytest.mark.parametrize("slow", ["launch", "log"])
def test_a_step_that_runs_while_the_host_is_busy_is_timed_in_full(slow):
    plan, seconds, rows = make_plan({"steps": 4}), 0.1, []
    log = Hook()
    log.on_log = lambda _, row: (rows.append(row), time.sleep(0.9 * seconds * (slow == "log")))
    flops, due = 0.5 * throughput.peak_flops(plan) * seconds, 0
    run = Run(plan, None, None, hooks=[log], step_flops=flops)
    recorder = Recorder(SimpleNamespace(seconds_waited=0))
    recorder.start(run)
    for step in range(1, 5):
        due = max(due, time.perf_counter()) + seconds
        if slow == "launch" and step == 3:
            Loss(due - 0.1 * seconds).block_until_ready()
        run.step, run.metrics = step, {"loss": Loss(due), "skipped_in_a_row": 0}
        recorder.after_step(run)
    recorder.flush(run)
    assert len(rows) == 4
    assert max(row["mfu"] for row in rows) < 1  # It is 0.5, or 5 if nine tenths go untimed.


def measuring(monkeypatch, *peaks):
    monkeypatch.setattr(throughput, "peak_flops", measure := mock.Mock(side_effect=peaks))
    return throughput.Peak(make_plan({"compute.peak_tflops": None})), measure


def test_a_peak_from_a_busy_machine_is_measured_again(monkeypatch):
    peak, measure = measuring(monkeypatch, 100, 400)
    assert [peak.utilisation(rate, None) for rate in (200, 100, 300)] == [0.5, 0.25, 0.75]
    assert measure.call_count == 2


def test_the_peak_is_the_best_seen_and_is_rechecked_ever_more_rarely(monkeypatch):
    monkeypatch.setattr(throughput, "time", clock := mock.Mock(**{"monotonic.return_value": 0}))
    peak, _ = measuring(monkeypatch, 100, 200, 50)
    shares = []
    for clock.monotonic.return_value in (10, 70, 130, 150):
        shares.append(peak.utilisation(50, None))
    assert shares == [0.5, 0.25, 0.25, 0.25]


def test_the_peak_is_of_the_best_size(monkeypatch):
    now = [0.0]

    def product(matrix):  # Only the smallest escapes the other programs on the machine.
        now[0] += 2 * len(matrix) ** 3 / (4e11 if len(matrix) == 512 else 1e11)
        return matrix

    monkeypatch.setattr(throughput, "_product", product)
    monkeypatch.setattr(throughput, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    assert throughput.peak_flops(make_plan({"compute.peak_tflops": None})) == pytest.approx(4e11)
