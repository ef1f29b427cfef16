"""Ctrl-C while `train` runs in a Python program."""

import signal
import threading
import time

import pytest

from siglip_jax.checkpoints.runs import latest_step
from siglip_jax.checkpoints.saving import Checkpoints
from siglip_jax.processes.signals import ECHO_SECONDS, STOP_SIGNALS
from siglip_jax.train.feed.feed import Feed
from siglip_jax.train.trainer import train
from tests.processes import interruptible
from tests.train import small


def test_one_saves_and_a_second_does_not_wait_for_the_save(tmp_path, monkeypatch, caplog):
    def next_with_ctrl_c(feed, step, next_batch=Feed.next):
        if step in (2, 4):
            signal.raise_signal(signal.SIGINT)
        return next_batch(feed, step)

    has_left, is_saving = threading.Event(), threading.Event()

    def slow_save(checkpoints):
        is_saving.set()
        time.sleep(2 * ECHO_SECONDS)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        has_left.wait(60)
        is_saving.clear()
        raise OSError("cut short")

    monkeypatch.setattr(Feed, "next", next_with_ctrl_c)
    with interruptible():
        handlers = list(map(signal.getsignal, STOP_SIGNALS))
        with pytest.raises(KeyboardInterrupt):
            train(small.config(), tmp_path)
        assert latest_step(tmp_path) == len(small.rows(tmp_path)) == 3
        assert "Press Ctrl-C again" in caplog.text

        monkeypatch.setattr(Checkpoints, "_read_back", slow_save)
        with pytest.raises(KeyboardInterrupt):
            train(small.config(), tmp_path)
        assert is_saving.is_set()
        has_left.set()
        assert latest_step(tmp_path) == 3
        assert list(map(signal.getsignal, STOP_SIGNALS)) == handlers
