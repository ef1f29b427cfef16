"""Whether a source has enough to train on."""

import itertools

from siglip_jax.data.batches import require_usable_pair
from siglip_jax.data.mixture import parts_of
from siglip_jax.data.records import Mark, ShardedSource, Source
from siglip_jax.errors import UserError

PROBE = 500  # records, from which a stream's length is estimated
PLENTY = 4  # batches; a stream that seems to hold fewer is counted


def require_one_batch(train: Source, batch_size: int) -> None:
    parts = parts_of(train)[0]
    for part in parts:
        require_usable_pair(part)
    if (pairs := sum(records_up_to(part, batch_size) for part in parts)) < batch_size:
        raise UserError(
            f"{train.name} has {pairs:,} pairs to train on"
            f"{' besides those kept for evaluation' if train.withheld else ''}, "
            f"fewer than one batch of {batch_size:,}: lower batch_size"
        )


def records_up_to(source: Source, limit: int) -> int:
    if source.size is not None:
        return min(source.size, limit)
    if isinstance(source, ShardedSource) and limit > PROBE:
        marks = [mark for _, mark in itertools.islice(source.read_from(0, Mark()), PROBE)]
        offset = marks[-1].offset if marks else 0
        if offset and len(marks) * sum(source.shard_sizes) / offset > PLENTY * limit:
            return limit
    return sum(1 for _ in itertools.islice(source.records(), limit))
