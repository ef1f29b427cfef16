"""What every format is read into: records, in a source with random access or in shards."""

import abc
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
import xxhash

from siglip_jax.data.classes import Labels, find_classes
from siglip_jax.data.config import SourceOptions
from siglip_jax.data.images import BadImage, read_image_file
from siglip_jax.errors import UserError
from siglip_jax.storage import Path
from siglip_jax.storage.background import in_background

OPENED_AHEAD = 2  # shards
SAMPLE = 1000  # records that stand for a source whose columns cannot be read whole
SHOWN = 4  # classes, and things ignored, in a description
IN_MEMORY = "<"  # begins the name of a dataset in memory, and of its items, which have no path

# Encoded, at a path, drawn on demand, or the reason that there is none.
Picture = bytes | str | Callable[[], bytes] | BadImage


@dataclasses.dataclass(slots=True)
class Record:
    """A picture and its captions. Only rows of a table that list the same file share a name."""

    name: str  # a path, or a shard and a key
    index: int  # sorts the records of a source into source order
    image: Picture
    texts: tuple[str, ...]  # with a label: the class name in each template
    label: int | None = None
    why_no_text: str = "empty caption"
    negatives: tuple[str, ...] = ()  # captions that look right for the picture and are wrong

    def read(self) -> bytes:
        """The encoded picture. Raises BadImage if there is none."""
        if isinstance(self.image, bytes):
            return self.image
        if isinstance(self.image, BadImage):
            raise self.image
        return read_image_file(self.image) if isinstance(self.image, str) else self.image()


class Unreadable(UserError):
    """All that a source may hold lies in a folder that cannot be listed, or behind a dead link."""

    def __init__(self, path: str):
        super().__init__(f"cannot look into {path}, which may hold pictures: mount or permit it")


def content_id(content: bytes) -> int:
    return xxhash.xxh3_64_intdigest(content)


def clean_captions(value: str | Iterable[str | None] | None) -> tuple[str, ...]:
    """The captions in a cell, without empty ones, outer spaces or Windows line ends."""
    texts = [value] if value is None or isinstance(value, str) else value
    return tuple(text.strip().replace("\r\n", "\n") for text in texts if text and text.strip())


class Source(abc.ABC):
    layout = "pairs"  # what it was taken for, in words: "a folder for each class"
    split: str | None = None  # which of its splits this is
    splits: tuple[str, ...] = ()  # all of them
    ignored: tuple[str, ...] = ()  # what was found and not taken as data, in words
    # Folders that could not be listed, and links that lead nowhere: what they hold is unknown.
    unreadable: tuple[str, ...] = ()
    size: int | None = None  # records, if known without reading them
    own_labels: Labels | None = None  # set by a reader that finds labels; see `name_classes`
    class_names: tuple[str, ...] | None = None
    test_split: str | None = None  # the SOURCE of its own evaluation split, if that can be scored
    # The most records worth reading for their captions alone: most bring their picture along.
    text_sample = 20_000
    withheld: frozenset[int] = frozenset()  # ids of pictures that training must not see
    column_names: Sequence[str] = ()  # if they are known
    suits_workers = True  # False if it is too large to copy into worker processes

    def __init__(self, name: str, options: SourceOptions):
        self.name = name
        self.options = options
        self.templates = options.templates

    @abc.abstractmethod
    def records(self, host: int = 0, hosts: int = 1) -> Iterator[Record]:
        """This host's part, once through in source order."""

    def sample(self, limit: int) -> Iterator[Record]:
        """At most `limit` records, always the same ones, in source order."""
        return itertools.islice(self.records(), limit)

    def describe(self) -> str:
        """How it was read, on one line, so that a misreading shows."""
        parts = [f"{self.name}: {self.layout}"]
        if self.split:
            others = [split for split in self.splits if split != self.split]
            parts += [f"split {self.split}" + (f" (also {some_of(others)})" if others else "")]
        if self.class_names:
            names = [f"{name!r:.40}" for name in self.class_names]
            parts += [f"{len(names):,} {'classes' if names[1:] else 'class'}: {some_of(names)}"]
        if self.ignored:
            parts += [f"ignored {some_of(self.ignored)}"]
        return "".join(c if c.isprintable() else repr(c)[1:-1] for c in "; ".join(parts))

    def signature(self) -> Iterator[bytes]:
        """Bytes that change when the pairs do, but not when the source is moved."""
        yield repr(self.size).encode()
        for record in self.sample(SAMPLE):
            yield repr((os.path.basename(record.name), record.texts, *record.negatives)).encode()

    def has_negatives(self) -> bool:
        """Whether it has the `negative_column`."""
        is_listed = self.options.negative_column in self.column_names
        return is_listed or any(record.negatives for record in self.sample(SAMPLE))

    def name_classes(self, splits: Sequence[Labels] = ()) -> None:
        """The last step of opening a source, since its classes are those of all its `splits`."""
        if self.own_labels:
            given = self.options.class_names
            self.classes = find_classes(self.name, self.own_labels, splits, given)
            self.class_names = names = self.classes.names
            self._prompts = [tuple(t.replace("{}", name) for t in self.templates) for name in names]

    def class_record(
        self,
        name: str,
        index: int,
        image: Picture,
        value: str | int | None,
        negatives: tuple[str, ...] = (),
    ) -> Record:
        """`value` is the label as the source stores it."""
        label = self.classes.label(value)
        if label is None:
            return Record(name, index, image, (), why_no_text="no label, or an unknown one")
        return Record(name, index, image, self._prompts[label], label, negatives=negatives)


def some_of(items: Sequence[str], shown: int = SHOWN) -> str:
    more = f" and {len(items) - shown:,} more" if len(items) > shown else ""
    return ", ".join(items[:shown]) + more


class IndexedSource(Source):
    """A source with random access."""

    size: int
    chunk = 128  # records that a pass takes at a time

    def take(self, indices: Sequence[int]) -> list[Record]:
        return list(map(self.record, indices))

    def record(self, index: int) -> Record:
        """A subclass defines this or, if it reads faster in bulk, `take`."""
        raise NotImplementedError

    def records(self, host: int = 0, hosts: int = 1) -> Iterator[Record]:
        return self._take_lazily(range(host, self.size, hosts))

    def sample(self, limit: int) -> Iterator[Record]:
        return self._take_lazily(self.sample_rows(limit).tolist())

    def sample_rows(self, limit: int) -> np.ndarray:
        chosen = np.random.default_rng(0).choice(self.size, min(limit, self.size), replace=False)
        return np.sort(chosen)

    @functools.cached_property
    def labels(self) -> np.ndarray:
        """Every record's label, or -1."""
        return np.array([-1 if r.label is None else r.label for r in self.records()], np.int32)

    def _take_lazily(self, indices: Sequence[int]) -> Iterator[Record]:
        for start in range(0, len(indices), self.chunk):
            yield from self.take(indices[start : start + self.chunk])


class Mark(NamedTuple):
    """A place in a shard at which reading can begin."""

    position: int = 0  # of the first record from there
    offset: int = 0  # in bytes


class ShardedSource(Source):
    """A source whose files are read from front to back."""

    most_open = 64  # shards that training reads side by side

    def __init__(self, name: str, options: SourceOptions, shards: Sequence[str]):
        super().__init__(name, options)
        self.shards = shards

    @abc.abstractmethod
    def read_from(self, shard: int, start: Mark) -> Iterator[tuple[Record, Mark]]:
        """Each record, with the last mark that is not beyond it."""

    def read_shard(self, shard: int) -> Iterator[Record]:
        return (record for record, _ in self.read_from(shard, Mark()))

    @functools.cached_property
    def shard_sizes(self) -> list[int]:
        """In bytes."""
        sizes: list[int] = []
        for folder, paths in itertools.groupby(self.shards, os.path.dirname):
            sizes += Path(folder).sizes(list(map(os.path.basename, paths)))
        return sizes

    def shards_of(self, host: int, hosts: int) -> range:
        count = len(self.shards)
        return range(host, count, hosts) if count >= hosts else range(count)

    def records(self, host: int = 0, hosts: int = 1) -> Iterator[Record]:
        """With fewer shards than hosts, each shard's records alternate among them.

        The next shards are opened meanwhile, since a bucket is slow to begin.
        """

        def opened(shard: int) -> Iterator[Record]:
            first, step = (0, 1) if len(self.shards) >= hosts else ((host + shard) % hosts, hosts)
            records = itertools.islice(self.read_shard(shard), first, None, step)
            return itertools.chain(list(itertools.islice(records, 1)), records)

        shards = self.shards_of(host, hosts)
        pending: list[Future[Iterator[Record]]] = []
        for n in range(len(shards)):
            wanted = shards[n + len(pending) : n + 1 + min(n + 1, OPENED_AHEAD)]
            pending += [in_background(opened, shard) for shard in wanted]
            yield from pending.pop(0).result()

    def signature(self) -> Iterator[bytes]:
        yield from super().signature()
        yield repr([os.path.basename(shard) for shard in self.shards]).encode()

    def damage(self, shard: int, position: int) -> Record:
        """Stands for the unreadable rest of a shard."""
        fault = BadImage("damaged shard, read up to the damage")
        return Record(self.shards[shard], self.record_index(shard, position), fault, ())

    @staticmethod
    def record_index(shard: int, position: int) -> int:
        return shard << 32 | position

    @staticmethod
    def shard_of(index: int) -> int:
        return index >> 32

    @staticmethod
    def position_of(index: int) -> int:
        return index & 0xFFFF_FFFF
