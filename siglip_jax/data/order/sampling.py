"""Which records make up each training batch, and the random numbers that go with them."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from siglip_jax.data.config import DataConfig
from siglip_jax.data.mixture import parts_of
from siglip_jax.data.order import former_streams
from siglip_jax.data.order.draws import Draw, Position
from siglip_jax.data.order.partition import Partition
from siglip_jax.data.order.reading import Limit, PieceReader
from siglip_jax.data.order.shuffling import Permutations, Schedule, Stratified
from siglip_jax.data.order.streaming import Stream
from siglip_jax.data.order.windows import HELD
from siglip_jax.data.records import IndexedSource, ShardedSource, Source
from siglip_jax.errors import UserError
from siglip_jax.workers.job import Job

FORMAT_VERSION = 2  # of a position


class Sampler:
    """This host's rows of each global batch, and its position after them."""

    def __init__(
        self,
        train: Source,
        config: DataConfig,
        batch_size: int,
        seed: int,
        host: int,
        hosts: int,
        start_job: Callable[[PieceReader], Job[PieceReader]],
    ):
        self.batch_size, self.seed, self.host = batch_size, seed % 2**64, host
        self.rows = batch_size // hosts
        self.examples = 0  # drawn so far, by all hosts
        self.former_pixels = False  # see `load_as_formerly`
        parts, weights = parts_of(train)
        self.schedule = Schedule(weights)
        self.orders: list[Permutations | Stratified | Stream] = []
        streamed = [w for p, w in zip(parts, weights, strict=True) if isinstance(p, ShardedSource)]
        memory = (config.shuffle_mib << 20) // (HELD * len(streamed) or 1)
        limit = Limit(max(config.shuffle_buffer, self.rows), memory)  # at least a batch
        for number, part in enumerate(parts):
            key = (self.seed, number)
            if isinstance(part, IndexedSource):
                order = Stratified(part, *key) if config.stratify else Permutations(part.size, *key)
                self.orders.append(order)
            elif isinstance(part, ShardedSource) and not config.stratify:
                most_open = math.ceil(part.most_open * weights[number] / sum(streamed))
                partition, readers = Partition(part, hosts, *key), start_job(PieceReader(part))
                self.orders.append(Stream(partition, host, limit, most_open, readers))
            else:
                raise UserError(f"data.stratify needs random access, and {part.name} is a stream")
        self.streams = [order for order in self.orders if isinstance(order, Stream)]

    def draw(self) -> tuple[Draw, Position]:
        first = self.examples + self.host * self.rows
        parts, positions = self.schedule.locate(np.arange(first, first + self.rows))
        # Philox makes four numbers for each count, and can start at any count.
        bits = np.random.Philox(key=self.seed, counter=2 * first)
        uniform = np.random.Generator(bits).random((self.rows, 8))
        draw = Draw(parts, np.zeros((self.rows, 3), np.int64), {}, uniform)
        for number, order in enumerate(self.orders):
            rows = np.flatnonzero(parts == number)
            if isinstance(order, Stream):
                draw.places[rows] = order.take(len(rows), draw.windows)
            else:
                draw.places[rows, 0] = [order[place] for place in positions[rows].tolist()]
        self.examples += self.batch_size
        return draw, {
            "format_version": FORMAT_VERSION,
            "examples": self.examples,
            "streams": [stream.state() for stream in self.streams],
            "former_pixels": self.former_pixels,
        }

    def restore(self, positions: Sequence[Position]) -> None:
        version = positions[0]["format_version"]
        if version > FORMAT_VERSION:
            raise UserError("this run's data position is from a newer siglip-jax: upgrade")
        self.examples = positions[0]["examples"]
        self.former_pixels = version == 1 or positions[0]["former_pixels"]
        # A corrected source may have become a stream, or have ceased to be one.
        states = zip(*(position["streams"] for position in positions), strict=True)
        for stream, of_each_host in zip(self.streams, states, strict=False):
            if version == 1:
                stream.inherit(*former_streams.left_of_epoch(stream.partition, of_each_host))
            else:
                stream.restore(of_each_host)
