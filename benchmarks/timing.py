"""Timing libraries side by side. It needs only the standard library, so peers can import it."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import time

PEER_PYTHON = os.environ.get("PEER_PYTHON", ".venv-peers/bin/python")
PAUSE = 0.3  # seconds, for another process's threads to stop spinning


def seconds_of(call, *arguments):
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def times_in_turn(calls, rounds, pause=0.0):
    """A list of seconds for each call. Taking turns spreads the machine's slow moments evenly."""
    times = [[] for _ in calls]
    for _ in range(rounds):
        for call, taken in zip(calls, times, strict=True):
            if pause:
                time.sleep(pause)
            taken.append(seconds_of(call))
    return times


def run_quietly(*command):
    """The standard output of a command. Its standard error is shown only if it fails."""
    result = subprocess.run(list(map(str, command)), input="", capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(result.args)} failed:\n{result.stderr}")
    return result.stdout


def speed_up(ours, theirs):
    return statistics.median(theirs) / statistics.median(ours)


@contextlib.contextmanager
def worker(*command):
    """Keeps a process that calls `serve` loaded. Yields `ask(*arguments)`, which waits for it."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(list(map(str, command)), text=True, **pipes) as process:

        def ask(*arguments):
            print(json.dumps(arguments), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline() or sys.exit(f"{command} has failed"))

        yield ask


def serve(answer):
    for line in sys.stdin:
        print(json.dumps(answer(*json.loads(line))), flush=True)


def use_huge_pages():
    """For every process started from here on, peers too: the `siglip` command gives itself this."""
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")


def siglip(*arguments, **options):
    """Runs the command, with `options` as flags."""
    flags = [f"--{key}={value}" for key, value in options.items()]
    return run_quietly(sys.executable, "-m", "siglip_jax", *arguments, *flags)
