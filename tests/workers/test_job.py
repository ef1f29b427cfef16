"""Real worker processes: what they answer, and what is left when they or their parent die."""

import gc
import itertools
import logging
import os
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from siglip_jax.errors import UserError, is_mistake
from siglip_jax.workers import arrays, cores, job, messages, pool
from siglip_jax.workers.exclusive import one_at_a_time
from siglip_jax.workers.job import Job
from siglip_jax.workers.pool import WorkersLost, worker_pool
from tests.processes import assert_ended, read_until, started


def workers_of(process):
    return [one for one in process.children() if "workers.worker" in " ".join(one.cmdline())]


def test_a_small_job_starts_no_process_and_a_long_one_moves_to_them(monkeypatch):
    monkeypatch.setattr(job, "START_SECONDS", 60)
    with Job("target") as calls:
        where = lambda target: (target, os.getpid())  # noqa: E731
        assert calls.submit(where).result() == ("target", os.getpid())
        assert not workers_of(psutil.Process())
        monkeypatch.setattr(job, "START_SECONDS", 0)
        while (answer := calls.submit(where).result())[1] == os.getpid():
            time.sleep(0.01)
        workers = workers_of(psutil.Process())
        assert answer in [("target", worker.pid) for worker in workers]
    assert not any(worker.is_running() for worker in workers)


class Busy:
    """Like a cache that cannot be copied while it is being filled."""

    def __init__(self):
        self.calls = []

    def __reduce__(self):
        assert not self.calls
        return list, ()


def test_a_target_is_not_copied_during_a_call(monkeypatch, caplog):
    def work(target, seconds):
        calls = getattr(target, "calls", target)
        calls.append(seconds)
        time.sleep(seconds)
        calls.remove(seconds)
        return os.getpid()

    monkeypatch.setattr(job, "START_SECONDS", 0)
    monkeypatch.setattr(pool, "core_count", lambda: 2)
    with Job(Busy()) as calls:
        slow = calls.submit(work, 0.5)
        while calls.submit(work, 0.05).result() == os.getpid():
            assert not caplog.messages
        assert slow.result() == os.getpid()


class Homebound:
    def __reduce__(self):
        return __import__, ("a_module_that_only_the_parent_has",)


@pytest.mark.parametrize(
    ("target", "cause"),
    [(threading.Lock(), "cannot pickle"), (Homebound(), "No module named")],
    ids=["here", "there"],
)
def test_threads_go_on_with_a_target_that_cannot_be_copied(target, cause, caplog):
    with Job(target, workers=1) as calls:
        results = [
            calls.submit(lambda _: os.getpid(), affinity=affinity)
            for affinity in (None, 0, 1, None)
        ]
        assert {result.result() for result in results} == {os.getpid()}
    (warning,) = caplog.messages
    assert cause in warning


def test_a_worker_that_cannot_even_report_an_error_is_replaced(tmp_path):
    def use_up_files(note):
        if not note.exists():
            note.touch()
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
        return "done"

    with Job(tmp_path / "note", workers=1) as calls:
        assert calls.submit(use_up_files, affinity=0).result(timeout=60) == "done"


@pytest.fixture(scope="class")
def two_workers():
    with worker_pool(2):
        yield


@pytest.mark.usefixtures("two_workers")
class TestOnePool:
    def test_an_error_arrives_as_itself(self):
        class Awkward(Exception):
            def __init__(self, first, second):
                super().__init__(first + second)

        def fail(_, kind, *arguments):
            raise kind(*arguments)

        with Job(0) as calls:
            with pytest.raises(UserError, match=r"^a mistake$"):
                calls.submit(fail, UserError, "a mistake").result()
            with pytest.raises(FileNotFoundError) as caught:
                calls.submit(lambda _: open("/no/such/file")).result()  # noqa: SIM115
            assert is_mistake(caught.value)
            with pytest.raises(RuntimeError, match="Awkward: ab"):
                calls.submit(fail, Awkward, "a", "b").result()

    def test_a_workers_warning_is_logged_here_once_for_its_kind(self, caplog):
        def warn(_, *arguments):
            logging.getLogger("siglip_jax.x").warning(*arguments)

        with Job(0) as calls:
            for arguments in (("%d%%", 5), ("%d%%", 6), ("another",)):
                calls.submit(warn, *arguments).result()
        assert caplog.messages == ["5%", "another"]

    def test_a_large_array_is_one_for_all(self):
        large = np.zeros(messages.LARGE_ARRAY, np.uint8)
        with Job(large) as calls:
            writer = calls.submit(lambda array: array.fill(7) or os.getpid(), affinity=0).result()
            seen, reader = calls.submit(lambda array: (array[-1], os.getpid()), affinity=1).result()
        assert (seen, large[-1]) == (7, 0)
        assert writer != reader

    def test_a_closed_job_leaves_no_file_open_here_or_in_a_worker(self):
        def open_files():
            gc.collect()
            with Job(0) as calls:
                count = lambda _: len(os.listdir("/proc/self/fd"))  # noqa: E731
                return count(0) + sum(calls.submit(count, affinity=n).result() for n in (0, 1))

        before = open_files()
        for _ in range(20):
            with Job(np.zeros(messages.LARGE_ARRAY, np.uint8)) as calls:
                calls.submit(len).result()
        assert open_files() < before + 10

    def test_workers_outlast_the_signals_that_stop_a_job(self):
        with Job(0) as calls:
            pid = calls.submit(lambda _: os.getpid(), affinity=0).result()
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                os.kill(pid, number)
            assert calls.submit(lambda _: os.getpid(), affinity=0).result() == pid

    def test_the_parent_and_its_workers_do_exclusive_work_one_at_a_time(self):
        def span():
            start = time.monotonic()
            time.sleep(0.2)
            return start, time.monotonic()

        with Job(span) as calls:
            theirs = [calls.submit(one_at_a_time, affinity=affinity) for affinity in (0, 1, 0)]
            spans = sorted([one_at_a_time(span), *(call.result() for call in theirs)])
        assert all(first[1] <= second[0] for first, second in itertools.pairwise(spans))

    def test_no_worker_of_the_loaders_imports_jax(self):
        def imports_jax(_):
            for name in ("data.loading", "data.scan", "data.formats.tfds", "deploy.looking"):
                __import__(f"siglip_jax.{name}")
            return "jax" in sys.modules

        with Job(0) as calls:
            assert not calls.submit(imports_jax).result()


def test_a_dead_workers_call_is_made_again_but_not_for_ever(tmp_path):
    def die(note, *, again):
        if again or not note.exists():
            note.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return "done"

    with Job(tmp_path / "died", workers=1) as calls:
        assert calls.submit(lambda note: die(note, again=False)).result() == "done"
        fatal, queued = (calls.submit(lambda note: die(note, again=True)) for _ in range(2))
        for result in (fatal, queued):
            with pytest.raises(WorkersLost, match=r"4 input workers have died \(the last: Killed"):
                result.result()
        with pytest.raises(WorkersLost):
            calls.submit(str).result()


SCRIPT = """
import time
from siglip_jax.workers.job import Job

def stuck(_):
    print("unseen")
    time.sleep(600)

print("top of the script", flush=True)
with Job(0, workers=2) as calls:
    for affinity in (0, 1):
        calls.submit(str, affinity=affinity).result()
    results = [calls.submit(stuck) for _ in range(2)]
    print("working", flush=True)
    results[0].result()
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_plain_script_runs_once_and_its_end_leaves_nothing(tmp_path, number):
    (tmp_path / "script.py").write_text(SCRIPT)
    with started([sys.executable, tmp_path / "script.py"]) as script:
        assert read_until(script, "working") == ["top of the script\n", "working\n"]
        workers = psutil.Process(script.pid).children()
        opened = [fd for one in workers for fd in Path(f"/proc/{one.pid}/fd").iterdir()]
        assert not [fd for fd in opened if "/dev/shm" in str(fd.resolve())]
        script.send_signal(number)
        assert len(workers) == 2
        assert_ended(workers, seconds=30)


FORKING = """
import os, resource, sys, time
from siglip_jax.workers.job import Job

resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
with Job(7, workers=1) as calls:
    calls.submit(str).result()
    if not os.fork():
        sys.exit()
    os.wait()
    results = [calls.submit(lambda n: time.sleep(0.002) or n) for _ in range(200)]
    if not (child := os.fork()):
        time.sleep(600)
    print("total", sum(result.result() for result in results), child, flush=True)
    time.sleep(600)
"""


def test_neither_a_forked_child_nor_a_low_file_limit_gets_in_the_way():
    with started([sys.executable, "-c", FORKING]) as script:
        _, total, child = read_until(script, "total")[-1].split()
        try:
            (worker,) = workers_of(psutil.Process(script.pid))
            script.kill()
            assert total == "1400"
            assert_ended([worker], seconds=30)
        finally:
            os.kill(int(child), signal.SIGKILL)


def test_an_array_is_used_again_only_when_every_view_of_it_is_gone():
    shared = arrays.SharedArrays((4, 3))

    def filled(value):
        slot = shared.reserve()
        slot.file.write(0, bytes([value]) * 12)
        return shared.hand_over(slot)

    held = [filled(value)[1:] for value in range(3 * arrays.MOST_IN_USE)]
    assert [view.max() for view in held] == [view.min() for view in held] == [*range(len(held))]
    del held
    assert len({filled(0).ctypes.data for _ in range(20)}) == 1


@pytest.mark.parametrize(
    ("files", "most"),
    [
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "max 100000"}, 10**6),
        ({"cpu/cpu.cfs_quota_us": 50000, "cpu/cpu.cfs_period_us": 100000}, 1),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 10**6),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, files, most):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cores, "CGROUP", tmp_path)
    assert cores.core_count() == min(len(os.sched_getaffinity(0)), most)
