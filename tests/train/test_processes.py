"""Real processes on loopback: topologies, kills, SIGTERM and a full disk."""

import functools
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from siglip_jax.checkpoints.runs import latest_step, read_run
from tests.data.corpus import write_scene_shards
from tests.train import small
from tests.train.hosts import run_hosts

pytestmark = pytest.mark.xdist_group("processes")


@pytest.fixture(scope="module")
def launch(table):
    settings = {
        "data.source": table,
        "data.holdout": 0.25,
        "data.crop": 0.7,
        "dropout": 0.1,
        "patch_drop": 0.25,
        "steps": 12,
        "checkpoint_every": 3,
    }

    def run(folder, changes=None, *, hosts=1, **options):
        cache = {"JAX_COMPILATION_CACHE_DIR": str(Path(folder).with_name("cache"))}
        options |= {"hosts": hosts, "environment": cache if hosts > 1 else {}}
        return run_hosts(folder, settings | (changes or {}), **options)

    return run


@pytest.fixture(scope="module")
def unbroken(launch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert launch(folder)[0] == [0]
    return folder


def assert_same_course(folder, unbroken):
    for ours, theirs in zip(small.rows(folder), small.rows(unbroken), strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-4)
        assert ours["skipped_pairs"] == theirs["skipped_pairs"]
    assert small.scores(folder) == small.scores(unbroken)


def test_no_fault_changes_the_result(launch, unbroken, tmp_path):
    launch = functools.partial(launch, changes={"data.workers": 1})
    assert launch(tmp_path, fault=("kill", 2))[0] == [-signal.SIGKILL]
    assert latest_step(tmp_path) is None

    assert launch(tmp_path, fault=("terminate", 3))[0] == [0]
    assert latest_step(tmp_path) == 4

    assert launch(tmp_path, fault=("kill_during_next_save", 5))[0] == [-signal.SIGKILL]
    assert latest_step(tmp_path) == 4
    with open(tmp_path / "metrics.jsonl", "a") as metrics:
        metrics.write('{"step": 7, "lo')

    codes, (output,) = launch(tmp_path, fault=("fill_disk", 4))
    assert codes == [1]
    assert "could not write a checkpoint" in output.splitlines()[-1]
    assert "Traceback" not in output
    assert output.count("File too large") == 1
    assert latest_step(tmp_path) == 4

    assert launch(tmp_path)[0] == [0]
    assert small.rows(tmp_path) == small.rows(unbroken)
    small.assert_same_weights(read_run(tmp_path)[1], read_run(unbroken)[1])


ABANDONED_WRITES = """
import asyncio, gc, warnings
from siglip_jax.cli.feedback import show_progress_messages

async def write(cleanup):
    try:
        await asyncio.sleep(60)
    finally:
        await cleanup()

class Unrelated:
    def __del__(self):
        raise ValueError("an unrelated error")

with show_progress_messages():
    pass
loop = asyncio.new_event_loop()
write(None)  # never started
loop.create_task(write(lambda: asyncio.sleep(0)))  # waits again while it is closed
loop.create_task(write(lambda: asyncio.sleep(1)))  # needs the loop while it is closed
loop.run_until_complete(asyncio.sleep(0))
loop.close()
gc.collect()
print("done", flush=True)
warnings.warn("an unrelated warning", RuntimeWarning)
Unrelated()
from absl import logging
logging.warning("a warning of Orbax's")
"""


def test_abandoned_writes_are_silent_and_nothing_else_is():
    """A real full disk leaves each of these behind only now and then."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    output = subprocess.run([sys.executable, "-c", ABANDONED_WRITES], check=True, **pipes).stdout
    assert output.startswith("done\n")
    assert "an unrelated warning" in output
    assert "an unrelated error" in output
    assert "a warning of Orbax's" in output


def test_fsdp_on_four_devices(launch, unbroken, tmp_path):
    assert launch(tmp_path, {"compute.fsdp": 4}, devices=4)[0] == [0]
    assert_same_course(tmp_path, unbroken)


def test_two_hosts_stop_together_and_resume_on_any_topology(launch, unbroken, tmp_path):
    two_by_two = {"changes": {"compute.fsdp": 2}, "hosts": 2, "devices": 2}
    whole, stopped, moved = (tmp_path / name for name in ("whole", "stopped", "moved"))
    assert launch(whole, **two_by_two)[0] == [0, 0]
    assert_same_course(whole, unbroken)
    assert not list(tmp_path.glob("cache/*"))  # The next launch could hang on these programs.

    assert launch(stopped, **two_by_two, fault=("terminate", 4))[0] == [0, 0]
    assert 4 < (saved := latest_step(stopped)) < 11
    subprocess.run(["cp", "-r", stopped, moved], check=True)

    # Ctrl-C reaches one host, before the first step of this process.
    assert launch(stopped, **two_by_two, fault=("interrupt", saved))[0] == [130, 130]
    assert latest_step(stopped) == saved + 1

    assert launch(stopped, **two_by_two)[0] == [0, 0]
    assert small.rows(stopped) == small.rows(whole)
    small.assert_same_weights(read_run(stopped)[1], read_run(whole)[1])

    assert launch(moved)[0] == [0]
    assert_same_course(moved, unbroken)


def test_workers_on_shards_resume_after_kills_on_both_sides_of_an_epochs_end(launch, tmp_path):
    shards = write_scene_shards(tmp_path / "shards", shards=4, samples=22)  # 5.5 steps
    changes = {"data.source": shards, "data.holdout": 0, "data.shuffle_buffer": 40}
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    assert launch(whole, changes | {"data.workers": 0})[0] == [0]
    assert launch(killed, changes | {"data.workers": 2}, fault=("kill", 5))[0] == [-signal.SIGKILL]
    assert launch(killed, changes | {"data.workers": 1}, fault=("terminate", 6))[0] == [0]
    assert latest_step(killed) == 7
    codes, (output,) = launch(killed, changes | {"data.workers": 3}, fault=("kill_a_worker", 8))
    assert codes == [0]
    assert "An input worker has died (Killed)" in output
    assert small.rows(killed) == small.rows(whole)
    small.assert_same_weights(read_run(killed)[1], read_run(whole)[1])


def test_a_host_that_fails_mid_run_does_not_leave_the_other_waiting(launch, tmp_path):
    codes, outputs = launch(tmp_path, hosts=2, devices=2, fault=("lose_data", 2))
    assert codes[0] not in (0, 1)
    assert codes[1] == 75  # It was no mistake of the user's, so a launcher tries again.
    assert "the data has gone" in outputs[1]
