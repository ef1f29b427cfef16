import itertools
import threading
import time

import pytest

from siglip_jax.data.loading import Loader
from siglip_jax.train.feed import input_watch
from siglip_jax.train.trainer import train
from tests.train import small


def said(caplog, waits, step_seconds=1.0):
    watch, now = input_watch.InputWatch(), 0.0
    for wait in waits:
        watch.note(now, now + wait, 100)
        now += wait + step_seconds
    return caplog.messages


def test_steady_waiting_is_named_once_with_its_figures(caplog):
    (line,) = said(caplog, [1.0] * 50)
    assert line.startswith("Training is waiting for input: for 3.0 of the last 6.0 s, at 50 pairs")


@pytest.mark.parametrize("waits", [[60.0] + [0.0] * 50, [0.1] * 50])
def test_a_slow_start_or_a_little_waiting_is_not(caplog, waits):
    assert not said(caplog, waits)


def test_a_run_on_slow_input_says_so(tmp_path, monkeypatch, caplog):
    load, calls, disk = Loader.load, itertools.count(), threading.Lock()

    def slow_load(*arguments):
        with disk:  # Far slower than a step, even on a busy machine.
            time.sleep(0.25 * (next(calls) > 3))
        return load(*arguments)

    monkeypatch.setattr(Loader, "load", slow_load)
    monkeypatch.setattr(input_watch, "INTERVAL_SECONDS", 0.1)
    train(small.config({"data.workers": 0}, steps=12), tmp_path)
    assert sum("is waiting for input" in line for line in caplog.messages) == 1
