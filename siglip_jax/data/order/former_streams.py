"""The position of a run that read one shard at a time, as runs did before format version 4."""

from collections.abc import Sequence

import numpy as np

from siglip_jax.data.order.partition import Partition, Piece


def left_of_epoch(partition: Partition, states: Sequence[dict]) -> tuple[list[Piece], int]:
    """What the hosts with these `states` had not read of the earliest epoch, and that epoch."""
    sizes, hosts = partition.source.shard_sizes, len(states)
    earliest = min(state["start"][0] for state in states)
    reached: dict[int, int] = {}  # by shard
    for host, state in enumerate(states):
        epoch, finished, record = state["start"]
        shards = np.setdiff1d(partition.source.shards_of(host, hosts), state["done"]).astype(int)
        order = np.random.default_rng([*partition.key, host, epoch]).permutation(shards).tolist()
        for number, shard in enumerate(order[finished:] if epoch == earliest else ()):
            position = 0 if number else record
            reached[shard] = min(position, reached.get(shard, position))
    return [Piece(n, sizes[n], position=position) for n, position in reached.items()], earliest
