"""Starting and stopping together with the other hosts."""

import contextlib
import itertools
import logging
import signal
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.experimental import multihost_utils

from siglip_jax.errors import UserError
from siglip_jax.hardware import local_chip
from siglip_jax.processes.signals import STOP_SIGNALS, postponing
from siglip_jax.sharding import failing_together, gather_json
from siglip_jax.train.config.schema import ClusterConfig

logger = logging.getLogger(__name__)

# JAX stops the hosts at the count after the highest that it has seen, or at 1 if it has seen none.
# So this counts the process's own steps: a resumed run's would start beyond that.
_steps_made = itertools.count(1)


def join_cluster(config: ClusterConfig) -> None:
    """Must come before anything else uses a device."""
    if not jax.distributed.is_initialized():
        _connect(config)
    if jax.process_count() > 1 and local_chip().is_cpu:
        # Loaded from the cache, a CPU program starts its collectives in any order, and can hang.
        jax.config.update("jax_enable_compilation_cache", False)
    # The first exchange opens the connections, and on CPUs gives up on a host that is 30 s late.
    gather_json(None)


def _connect(config: ClusterConfig) -> None:
    if config.auto:
        try:
            jax.distributed.initialize()
        except ValueError as error:
            raise UserError(
                f"cluster.auto found no cluster ({error}): set cluster.coordinator instead"
            ) from None
    elif config.coordinator:
        jax.distributed.initialize(
            config.coordinator,
            config.hosts,
            config.host,
            cluster_detection_method="deactivate",
            coordinator_bind_address=config.coordinator,  # rather than on every interface
        )


def is_lead_host() -> bool:
    return jax.process_index() == 0


def on_lead_host(function: Callable[..., object], *arguments: Any) -> None:
    """Every host waits for the lead to make the call, and fails if that does."""
    with failing_together():
        if is_lead_host():
            function(*arguments)


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Gives a check for each step's end. After a signal it is true at one step on all hosts.

    The block is then to save. If the signal was Ctrl-C, `KeyboardInterrupt` follows on all hosts.
    """
    # In a cluster JAX catches SIGTERM, and agrees on a step.
    in_cluster = jax.distributed.is_initialized()

    def acknowledge(number: int) -> None:
        if in_cluster:
            signal.raise_signal(signal.SIGTERM)
        hint = " Press Ctrl-C again to leave at once, without saving."
        logger.warning("Saving after this step.%s", hint if number == signal.SIGINT else "")

    def hosts_agree() -> bool:
        return multihost_utils.reached_preemption_sync_point(next(_steps_made))

    caught = STOP_SIGNALS - {signal.SIGTERM} if in_cluster else STOP_SIGNALS
    with postponing(caught, acknowledge) as received:
        yield hosts_agree if in_cluster else lambda: bool(received)
        elsewhere = in_cluster and any(gather_json(signal.SIGINT in received))
    if elsewhere or signal.SIGINT in received:
        logger.info("Interrupted. The same command resumes.")
        raise KeyboardInterrupt
