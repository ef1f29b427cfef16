"""`siglip` as a process that meets a real fault at a chosen step.

launch.py FAULT STEP ARGUMENT...
"""

import functools
import os
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import jax
import psutil
from jaxlib import _jax

from siglip_jax.cli.main import main
from siglip_jax.train.feed.feed import Feed

fault, fault_step, *arguments = sys.argv[1:]
workdir = Path(arguments[arguments.index("--workdir") + 1])


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_during_next_save():
    def watch():
        while not list(workdir.glob("checkpoints/*tmp*/*/*")):
            time.sleep(0.001)
        kill()

    threading.Thread(target=watch, daemon=True).start()


def kill_a_worker():
    psutil.Process().children()[0].kill()


def interrupt():
    terminate(signal.SIGINT)


def terminate(number=signal.SIGTERM):
    os.kill(os.getpid(), number)
    if jax.distributed.is_initialized():
        time.sleep(3)  # JAX looks for the signal once a second, in which this run could end.


def fill_disk():
    """No file may grow beyond 20 kB, which is less than a checkpoint needs."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def lose_data():
    raise OSError("the data has gone")


def next_with_fault(self, step, next_batch=Feed.next):
    if step == int(fault_step):
        globals()[fault]()
    return next_batch(self, step)


Feed.next = next_with_fault
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would ignore it.
_jax.make_gloo_tcp_collectives = functools.partial(
    _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
)
jax.distributed.initialize = functools.partial(
    jax.distributed.initialize, heartbeat_timeout_seconds=10
)
sys.exit(main(arguments))
