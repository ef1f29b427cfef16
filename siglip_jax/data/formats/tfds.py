"""Prepared TensorFlow Datasets, in ArrayRecord or TFRecord files, without TensorFlow."""

import contextlib
import itertools
import os
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import tensorflow_datasets as tfds
from array_record.python.array_record_data_source import ArrayRecordDataSource
from google.protobuf.json_format import ParseError
from google.protobuf.message import DecodeError
from tensorflow_datasets.proto import tf_example_pb2

from siglip_jax.data.classes import MOST_PROBE, Labels, probe_labels
from siglip_jax.data.config import SourceOptions
from siglip_jax.data.formats import files
from siglip_jax.data.formats.columns import find_columns
from siglip_jax.data.formats.split_names import choose_split, join_splits
from siglip_jax.data.images import BadImage
from siglip_jax.data.records import (
    IndexedSource,
    Mark,
    Record,
    ShardedSource,
    Source,
    clean_captions,
)
from siglip_jax.errors import Outage, UserError
from siglip_jax.storage import Path, absolute
from siglip_jax.storage.reading import local_copy


def open_by_name(name: str, split: str | None, options: SourceOptions) -> Source:
    """Only looks in the data folder: `tfds.builder` would also ask Google's servers."""
    root = options.tfds_dir or os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")
    folder = Path(absolute(root), name)
    patterns = ["*/" * depth + "dataset_info.json" for depth in range(3)]
    found = [str(info.parent) for pattern in patterns for info in folder.glob(pattern)]
    if not found:
        raise UserError(
            f"no prepared TFDS dataset in {folder}: run `tfds build {name}`, or set tfds_dir"
        )
    return open_prepared(found, split, options)


def open_prepared(folders: Sequence[str], split: str | None, options: SourceOptions) -> Source:
    """The latest version among `folders`, which each hold a `dataset_info.json`."""
    folders = [folder for folder in folders if "incomplete" not in os.path.basename(folder)]
    datasets = sorted({os.path.dirname(folder) for folder in folders})
    if len(datasets) != 1:
        raise UserError(f"name one complete TFDS dataset; found: {', '.join(datasets) or 'none'}")
    folder = max(folders, key=lambda path: [int(number) for number in re.findall(r"\d+", path)])
    # TFDS would read its descriptions through a client of its own, which waits out no outage.
    described = local_copy(Path(folder), lambda name: name.endswith((".json", ".txt")))
    try:
        info = tfds.builder_from_directory(described).info
    except (ValueError, KeyError, FileNotFoundError, ParseError) as error:
        reason = " ".join(str(error).split())[:200]
        raise UserError(f"{folder} is no complete TFDS dataset ({reason})") from None
    base, bracket, part = (split or "").partition("[")
    base, _ = choose_split(folder, base, list(info.splits))
    source = _open_split(folder, info, base + bracket + part, options)
    source.split = base
    join_splits(folder, source, list(info.splits), lambda s: _open_split(folder, info, s, options))
    return source


def _open_split(folder: str, info: Any, split: str, options: SourceOptions) -> Source:
    try:
        parts = info.splits[split].file_instructions
    except (ValueError, AssertionError) as error:
        raise UserError(f"{folder}: cannot take {split!r}: {error}") from None
    parts = [replace(part, filename=f"{folder}/{Path(part.filename).name}") for part in parts]
    readers = {"array_record": ArrayRecords, "tfrecord": TFRecords}
    file_format = info.file_format.value if info.file_format else "tfrecord"
    if file_format not in readers:
        raise UserError(f"{folder} is in {file_format}: prepare it as array_record or tfrecord")
    if file_format == "array_record" and not Path(folder).holds_array_records():
        raise UserError(
            f"{folder} is in ArrayRecord files, which can be read only from a disk or gs://: "
            "copy it there, or prepare it with `tfds build --file_format tfrecord`"
        )
    source = readers[file_format](f"{folder}:{split}", options, parts, info.features)
    source.size, source.layout = sum(part.take for part in parts), f"TFDS, in {file_format} files"
    return source


class Examples:
    """Turns serialised examples into records, parsing only the two features that are needed."""

    def __init__(self, source: Source, features: Any, first: Iterator[bytes]):
        """The `first` examples are read only if labels are plain numbers, not a `ClassLabel`."""
        self.source = source
        leaves = dict(_leaves(features))
        # A nested feature such as `captions/text` also goes by its parent's name.
        keys = {key: key for key in leaves} | {
            key.removesuffix("/text"): key for key in leaves if key.endswith("/text")
        }
        self.columns = find_columns(list(keys), source.options, source.name)
        self.image, self.text = keys[self.columns.image], keys[self.columns.text]
        self.negative, source.column_names = keys.get(self.columns.negative or ""), list(keys)
        if self.columns.labelled:
            names = getattr(leaves[self.text], "names", None) or ()
            if names == list(map(str, range(len(names)))):  # which TFDS makes up from a count
                source.own_labels = Labels(names)
            elif names:
                source.own_labels = Labels(names=names)
            else:
                source.own_labels = probe_labels(self._labels(first), source.options.class_names)

    def _labels(self, examples: Iterator[bytes]) -> Iterator[str | None]:
        for serialised in examples:
            with contextlib.suppress(DecodeError):
                example = tf_example_pb2.Example.FromString(serialised)
                yield _label(example.features.feature[self.text])

    def record(self, name: str, index: int, serialised: bytes) -> Record:
        try:
            features = tf_example_pb2.Example.FromString(serialised).features.feature
        except DecodeError:
            return Record(name, index, BadImage("damaged record"), ())
        image, text = next(iter(features[self.image].bytes_list.value), b""), features[self.text]
        negatives = _texts(name, features[self.negative]) if self.negative else ()
        if self.columns.labelled:
            return self.source.class_record(name, index, image, _label(text), negatives)
        return Record(name, index, image, _texts(name, text), negatives=negatives)


class ArrayRecords(IndexedSource):
    def __init__(self, name: str, options: SourceOptions, parts: Sequence[Any], features: Any):
        super().__init__(name, options)
        self.reader = ArrayRecordDataSource(parts)
        first = range(min(sum(part.take for part in parts), MOST_PROBE))
        chunks = (self._read(first[start : start + 256]) for start in first[::256])
        self.examples = Examples(self, features, itertools.chain.from_iterable(chunks))

    def take(self, indices: Sequence[int]) -> list[Record]:
        examples = zip(indices, self._read(indices), strict=True)
        return [self.examples.record(f"{self.name}/{i}", i, example) for i, example in examples]

    def _read(self, indices: Sequence[int]) -> Sequence[bytes]:
        try:
            return self.reader.__getitems__(indices) if indices else ()
        except RuntimeError as error:  # Its reader raises nothing else.
            passes = re.search("Retry policy exhausted|Input/output error|Stale file", str(error))
            reason = " ".join(str(error).split())[:500]
            raise (Outage if passes else UserError)(f"cannot read {self.name}: {reason}") from None


class TFRecords(ShardedSource):
    def __init__(self, name: str, options: SourceOptions, parts: Sequence[Any], features: Any):
        super().__init__(name, options, [part.filename for part in parts])
        first = (example for shard in self.shards for example, _ in _read_tfrecord(shard))
        self.examples, self.parts = Examples(self, features, first), parts

    def read_from(self, shard: int, start: Mark) -> Iterator[tuple[Record, Mark]]:
        part, count, mark = self.parts[shard], start.position, start
        examples, skip = _read_tfrecord(part.filename, start.offset), part.skip * (not start.offset)
        for serialised, offset in itertools.islice(examples, skip, skip + part.take - count):
            name, mark = f"{part.filename}/{part.skip + count}", Mark(count, offset)
            yield self.examples.record(name, self.record_index(shard, count), serialised), mark
            count += 1
        if count < part.take:
            yield self.damage(shard, count), mark


def _texts(name: str, feature: Any) -> tuple[str, ...]:
    with files.decoding(name, "utf-8"):
        return clean_captions(map(bytes.decode, feature.bytes_list.value))


def _label(feature: Any) -> str | None:
    numbers = [*feature.int64_list.value, *feature.float_list.value]
    return str(numbers[0]) if numbers else None


def _read_tfrecord(path: str, offset: int = 0) -> Iterator[tuple[bytes, int]]:
    """Each record with its offset, up to one that is cut short. (grain's reads no bucket.)"""
    header = struct.Struct("<Q4x")  # the length and its checksum; another follows the content
    with files.open_binary(path) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(offset)
        while offset + header.size <= size:
            (length,) = header.unpack(file.read(header.size))
            start, offset = offset, offset + header.size + length + 4
            if offset <= size:
                yield file.read(length + 4)[:length], start


def _leaves(feature: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Every feature under its key in a serialised example."""
    if isinstance(feature, tfds.features.Sequence):
        yield from _leaves(feature.feature, key)
    elif isinstance(feature, tfds.features.FeaturesDict):
        for name, child in feature.items():
            yield from _leaves(child, f"{key}/{name}" if key else name)
    else:
        yield key, feature
