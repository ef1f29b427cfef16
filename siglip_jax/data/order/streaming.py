"""The order of training examples in shards: many read side by side, shuffled, and resumable."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from siglip_jax.data.order.partition import Partition, Piece
from siglip_jax.data.order.reading import Limit, PieceReader
from siglip_jax.data.order.windows import Window, WindowFiles
from siglip_jax.data.records import Mark
from siglip_jax.errors import UserError
from siglip_jax.workers.files import SharedFile
from siglip_jax.workers.job import Job

# Windows begin small, so that the first batch comes soon, and grow, a little at a time.
FIRST_LIMIT, GROWTH = Limit(5000, 128 << 20), 1.25
PACE = 1.5  # of reading the next window, against using this one: no bursts, but done in good time


class Place(NamedTuple):
    """The start of a window, and all that it takes to read it."""

    limit: Limit
    window: int = 0  # its number
    epoch: int = 0
    opened: int = 0  # how many of the epoch's pieces
    pieces: Sequence[Piece] = ()  # what is left of those
    inherited: Sequence[Piece] | None = None  # from other hosts, in place of the epoch's own

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Place":
        place = cls(**fields)
        return place._replace(
            limit=Limit(*place.limit),
            pieces=[Piece(*piece) for piece in place.pieces],
            inherited=place.inherited and [Piece(*piece) for piece in place.inherited],
        )


class Stream:
    """One host's endless part of a sharded source.

    It reads a group of shards side by side, a window at a time, and shuffles each window. The next
    is read while one is used. The state is where the window began and how much of it has been used,
    so resuming reads one window again. Nothing here depends on who does the reading.
    """

    _place: Place
    _window: Window
    _spans: np.ndarray  # of the current window's records, shuffled
    _used: int
    _skip: int  # records of the next window that were used before a resume

    def __init__(
        self,
        partition: Partition,
        host: int,
        limit: Limit,
        most_open: int,
        readers: Job[PieceReader],
    ):
        self.partition, self.host, self.limit = partition, host, limit
        self._most_open, self._readers = most_open, readers
        self._files, self._first_limit = WindowFiles(), Limit(*map(min, FIRST_LIMIT, limit))
        self._of_epoch = functools.lru_cache(1)(functools.partial(partition.of_epoch, host=host))
        self._start_at(Place(self._first_limit))

    def take(self, count: int, windows: dict[int, SharedFile]) -> np.ndarray:
        """The `places` of the next records. Their windows are added to `windows`."""
        places = np.empty((count, 3), np.int64)
        filled = 0
        while filled < count:
            if self._used >= len(self._spans):
                self._advance()
            spans = self._spans[self._used : self._used + count - filled]
            places[filled : filled + len(spans), 0] = self._window.number
            places[filled : filled + len(spans), 1:] = spans
            windows[self._window.number] = self._window.file
            filled, self._used = filled + len(spans), self._used + len(spans)
        if count:
            self._next.read_ahead(PACE * self._used / len(self._spans))
        return places

    def state(self) -> dict[str, Any]:
        if self._used >= len(self._spans):
            return {"place": self._next_place._asdict(), "used": self._skip}
        return {"place": self._place._asdict(), "used": self._used}

    def restore(self, states: Sequence[dict[str, Any]]) -> None:
        """Exact on the same hosts. Others partition what was left when each one's window began."""
        if len(states) != self.partition.hosts:
            self.inherit(*self._left_by([Place.from_json(state["place"]) for state in states]))
            return
        place = Place.from_json(states[self.host]["place"])
        inherited = place.inherited and self._still_there(place.inherited)
        place = place._replace(pieces=self._still_there(place.pieces), inherited=inherited)
        self._start_at(place, skip=states[self.host]["used"] if place.pieces else 0)

    def inherit(self, pieces: Sequence[Piece], epoch: int) -> None:
        """Finishes `epoch` with this host's part of `pieces`."""
        mine = self.partition.part_of(self._still_there(pieces), self.host)
        # The hosts are even only after a whole round of epochs, so the next is to begin one.
        last_of_round = epoch + (-epoch - 1) % self.partition.hosts
        self._start_at(Place(self._first_limit, epoch=last_of_round, inherited=mine))

    def _start_at(self, place: Place, skip: int = 0) -> None:
        self._plan_next(place)
        self._spans, self._used, self._skip = np.empty((0, 2), np.int64), 0, skip

    def _advance(self) -> None:
        give_up = self._next_place.epoch + 2 * self.partition.hosts  # past a whole round
        while self._used >= len(self._spans):
            place = self._place = self._next_place
            self._window = self._next
            if place.epoch > give_up:
                raise UserError(f"{self.partition.source.name} has no records left")
            spans, rests = self._window.finish()
            seed = [*self.partition.key, self.host, place.epoch, place.window]
            self._spans = spans[np.random.default_rng(seed).permutation(len(spans))]
            self._used, self._skip = self._skip, 0
            limit = Limit(*map(min, (math.ceil(GROWTH * old) for old in place.limit), self.limit))
            self._plan_next(place._replace(limit=limit, window=place.window + 1, pieces=rests))

    def _plan_next(self, place: Place) -> None:
        place = self._next_place = self._with_pieces(place)
        self._next = Window(place.pieces, place.limit, self._readers, self._files)

    def _with_pieces(self, place: Place) -> Place:
        """Once a group has ended, opens the next. An epoch's groups are of about equal size."""
        while not place.pieces:
            pieces = self._of_epoch(place.epoch) if place.inherited is None else place.inherited
            if (waiting := len(pieces) - place.opened) <= 0:
                place = place._replace(epoch=place.epoch + 1, opened=0, inherited=None)
                continue
            groups = math.ceil(waiting / self._most_open)
            opened = place.opened + math.ceil(waiting / groups)
            place = place._replace(opened=opened, pieces=pieces[place.opened : opened])
        return place

    def _left_by(self, places: Sequence[Place]) -> tuple[list[Piece], int]:
        """What other hosts had yet to read, up to the end of the epoch that the foremost was in."""
        theirs = Partition(self.partition.source, len(places), *self.partition.key)
        last = max(place.epoch for place in places)
        left: list[Piece] = []
        for host, (_, _, epoch, opened, pieces, inherited) in enumerate(places):
            left += pieces
            left += (theirs.of_epoch(epoch, host) if inherited is None else inherited)[opened:]
            for later in range(epoch + 1, last + 1):
                left += theirs.of_epoch(later, host)
        return left, last

    def _still_there(self, pieces: Sequence[Piece]) -> list[Piece]:
        """A corrected source may have fewer shards, or shards in which a mark means nothing."""
        sizes = self.partition.source.shard_sizes
        return [
            piece
            if piece.size == sizes[piece.shard]
            else piece._replace(size=sizes[piece.shard]).from_record(piece.position, Mark())
            for piece in pieces
            if piece.shard < len(sizes)
        ]
