"""Signals and child processes, with small programs in a command's place."""

import os
import signal
import sys
import time

import psutil
import pytest

from siglip_jax.processes.signals import ECHO_SECONDS
from tests.processes import assert_ended, read_until, started

# `compile` stands for a long call into XLA, during which no Python handler runs.
COMMAND = """
import ctypes, os, signal, sys, time
import siglip_jax.cli.data
from siglip_jax.__main__ import run
from siglip_jax.processes import children
from siglip_jax.processes.signals import *

def say(text):
    os.write(1, str(text).encode() + os.linesep.encode())  # in one piece

def compile():
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    libc.pthread_mutex_init(mutex, None)
    libc.pthread_mutex_lock(mutex)
    say("ready")
    libc.pthread_mutex_lock(mutex)

def command(*_):
{}

siglip_jax.cli.data.main, sys.argv[1:] = command, ["data"]
sys.exit(run())
"""


def program(body):
    return ["env", "GLIBC_TUNABLES=", sys.executable, "-c", COMMAND.format(body)]


def test_ctrl_c_is_acknowledged_and_a_second_obeyed_even_during_compilation():
    body = "    with postponing(STOP_SIGNALS, lambda _: say('saving')): compile()"
    with started(program(body)) as process:
        read_until(process, "ready")
        process.send_signal(signal.SIGINT)
        read_until(process, "saving")
        time.sleep(2 * ECHO_SECONDS)
        assert process.poll() is None
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == -signal.SIGINT


def test_one_ctrl_c_that_arrives_twice_is_one():
    body = """
    siglip_jax.processes.signals.ECHO_SECONDS = 30  # however busy the machine is
    with postponing(STOP_SIGNALS, lambda _: None):
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
        time.sleep(0.2)
    say("saved")"""
    with started(program(body)) as process:
        assert process.communicate()[0] == "saved\n"


def test_ctrl_c_ends_a_shell_loop_without_a_traceback():
    loop = 'for _ in 1 2; do "$@"; done; echo went on'
    with started(["bash", "-c", loop, "-", *program("    say('ready'); time.sleep(5)")]) as shell:
        read_until(shell, "ready")
        os.killpg(shell.pid, signal.SIGINT)
        assert shell.stdout.read() == ""


@pytest.mark.parametrize("under_nohup", [False, True])
def test_a_closed_terminal_asks_for_a_stop_unless_that_is_ignored(under_nohup):
    body = f"""
    signal.signal(signal.SIGHUP, signal.SIG_IGN if {under_nohup} else signal.SIG_DFL)
    reader, writer = os.pipe()
    os.dup2(writer, 2), os.close(reader)
    with postponing(STOP_SIGNALS, lambda _: None) as received:
        signal.raise_signal(signal.SIGHUP)
        print("to nobody", file=sys.stderr)
    say(bool(received))"""
    with started(program(body)) as process:
        assert process.communicate()[0] == f"{not under_nohup}\n"


@pytest.mark.parametrize(("trap", "last_words"), [("echo saved; exit", "saved\n"), ("", "")])
def test_a_child_is_asked_to_end_with_a_killed_parent_and_then_made_to(trap, last_words):
    child = f"trap '{trap}' TERM; echo ready; while :; do sleep 0.05; done"
    body = f"""
    children.GRACE_SECONDS = {30 if trap else 0.2}
    with children.child_process(["sh", "-c", {child!r}]):
        say("ready"); time.sleep(60)"""
    with started(program(body)) as parent:
        read_until(parent, "ready"), read_until(parent, "ready")
        family = psutil.Process(parent.pid).children()
        parent.kill()
        assert_ended(family, seconds=20)
        assert parent.stdout.read() == last_words


@pytest.mark.parametrize(
    "mishap",
    [
        "weakref.finalize(set(), ctrl_c); time.sleep(60)",
        "try: ctrl_c()\n        except KeyboardInterrupt: raise ImportError from None",
        "threading.Timer(60, int).start(); ctrl_c()",  # as JAX has while a backend starts
        "threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start(); compile()",
        "try: ctrl_c()\n        finally: time.sleep(0.3); say('cleaned')",
    ],
    ids=["dropped", "converted", "thread left", "stuck", "slow to clean up"],
)
def test_one_ctrl_c_ends_a_command_cleanly_whatever_becomes_of_it(mishap, tmp_path):
    body = f"""
    import threading, weakref
    from siglip_jax.deploy.output_folder import output_folder
    os.dup2(1, 2)
    ctrl_c = lambda: signal.raise_signal(signal.SIGINT)
    with output_folder({str(tmp_path / "out")!r}):
        {mishap}"""
    with started(program(body)) as process:
        assert process.wait(30) == -signal.SIGINT
        assert process.stdout.read().replace("ready", "").strip() == "cleaned" * ("say" in mishap)
    assert not os.listdir(tmp_path)
