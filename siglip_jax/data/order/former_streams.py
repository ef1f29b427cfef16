"""The position of a run that read one shard at a time, as runs did before format version 4."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from siglip_jax.data.order.pieces import Piece, Shares


def left_of_epoch(shares: Shares, states: Sequence[dict[str, Any]]) -> tuple[list[Piece], int]:
    """What the hosts with these `states` had not read of the earliest epoch, and that epoch."""
    sizes, hosts = shares.source.shard_sizes, len(states)
    earliest = min(state["start"][0] for state in states)
    reached: dict[int, int] = {}  # by shard
    for host, state in enumerate(states):
        epoch, turn, record = state["start"]
        shards = np.setdiff1d(shares.source.shards_of(host, hosts), state["done"]).astype(int)
        order = np.random.default_rng([*shares.key, host, epoch]).permutation(shards).tolist()
        for number, shard in enumerate(order[turn:] if epoch == earliest else ()):
            position = 0 if number else record
            reached[shard] = min(position, reached.get(shard, position))
    return [Piece(n, sizes[n], position=position) for n, position in reached.items()], earliest
