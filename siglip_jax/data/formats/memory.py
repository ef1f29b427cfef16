"""A dataset in memory: a list, a Hugging Face dataset, a grain source, or anything like them."""

import dataclasses
import functools
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np
from PIL import Image

from siglip_jax.data.classes import MOST_PROBE, Labels, probe_labels
from siglip_jax.data.config import SourceOptions
from siglip_jax.data.formats import items
from siglip_jax.data.formats.columns import Columns, find_columns
from siglip_jax.data.images import BadImage
from siglip_jax.data.records import IN_MEMORY, IndexedSource, Record, content_id
from siglip_jax.errors import Outage, UserError
from siglip_jax.workers.messages import is_cheap_to_send

PROBE = 8  # items that are read to learn their fields, and whether they vary
SIGNED = 256  # items whose pictures count in the signature
WANTED = "items that each have an image and a text, such as [{'image': 'a.jpg', 'text': 'a cat'}]"

# Datasets are written for loaders that read one item at a time in each process.
_indexing = threading.RLock()


class Dataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


class InMemory(IndexedSource):
    """Reads an item only when its record is asked for. Each index must always give the same one."""

    text_sample = 5000  # Indexing may decode a picture.
    chunk = 16

    def __init__(self, dataset: Dataset, options: SourceOptions):
        self.size = _length(dataset)
        super().__init__(f"{IN_MEMORY}{type(dataset).__name__} of {self.size:,} items>", options)
        self.dataset, features = dataset, _arrow_features(dataset)
        self.columns = self._find_columns(list(features) or self._field_names())
        self.column_names = self.columns.names
        self.layout = f"a dataset in memory with {self.columns.describe()}"
        if features:
            self.dataset = _undecoded(dataset, self.columns)
        if features or isinstance(dataset, list | tuple):
            self.text_sample = IndexedSource.text_sample
        self._require_a_pair()
        if self.columns.labelled:
            names = getattr(features.get(self.columns.text), "names", None)
            self.own_labels = self._labels(names or getattr(dataset, "classes", None))
        self.name_classes()

    def signature(self) -> Iterator[bytes]:
        """The pictures of a sample, and its texts; of a list, all the texts."""
        yield repr(self.size).encode()
        probed = list(zip(self.sample(PROBE), self.sample(PROBE), strict=True))
        # What a dataset augments at random says nothing of whether it has changed.
        parts = [
            f for f in (_signed_picture, _signed_texts) if all(f(a) == f(b) for a, b in probed)
        ]
        yield from (part(record) for record in self.sample(SIGNED) for part in parts)
        if isinstance(self.dataset, list | tuple):
            yield from map(_signed_texts, self.records())

    def has_negatives(self) -> bool:
        if isinstance(self.dataset, list | tuple):
            return any(record.negatives for record in self.records())
        return super().has_negatives()

    @functools.cached_property
    def suits_workers(self) -> bool:  # type: ignore[override]
        return is_cheap_to_send(self.dataset, refused=Image.Image)

    def _item(self, index: int) -> Any:
        """The item, or the error that reading it raised."""
        try:
            with _indexing:
                return self.dataset[int(index)]
        except (Outage, MemoryError):
            raise
        except Exception as error:  # The dataset's own code may raise anything.
            return error

    def record(self, index: int) -> Record:
        item, name = self._item(index), f"{self.name}[{index}]"
        if isinstance(item, Exception):
            return Record(name, index, BadImage(f"unreadable item ({type(item).__name__})"), ())
        image = items.as_picture(items.field(item, self.columns.image), self.options.image_root)
        name, text = image if isinstance(image, str) else name, items.field(item, self.columns.text)
        negatives = items.as_captions(items.field(item, self.columns.negative))
        captions = () if self.columns.labelled else items.as_captions(text)
        if captions is None or negatives is None:
            return Record(name, index, image, (), why_no_text="a caption that is no string")
        if self.columns.labelled:
            return self.class_record(name, index, image, items.as_label(text), negatives)
        return Record(name, index, image, captions, negatives=negatives)

    def _probe(self) -> Iterator[Any]:
        return map(self._item, self.sample_rows(PROBE).tolist())

    def _field_names(self) -> list[str]:
        probed = list(self._probe())
        read = [item for item in probed if not isinstance(item, Exception)]
        if not read:
            raise UserError(f"{self.name}: cannot read an item ({probed[0]!r:.200})") from probed[0]
        names = list({name: 0 for item in read for name in items.field_names(item)})
        if len(names) < 2:
            raise UserError(f"{self.name} holds {read[0]!r:.60}: a dataset needs {WANTED}")
        return names

    def _find_columns(self, names: list[str]) -> Columns:
        """`image` and `text` win over other usual names, such as an item's `path` or `title`."""
        options = self.options
        if "image" in names and not options.image_column:
            options = dataclasses.replace(options, image_column="image")
        if "text" in names and not (options.text_column or options.label_column):
            options = dataclasses.replace(options, text_column="text")
        columns = find_columns(names, options, self.name)
        if _arrow_features(self.dataset):
            return columns
        # The items that were read may all lack a hard negative.
        return columns._replace(negative=columns.negative or options.negative_column)

    def _require_a_pair(self) -> None:
        """One error for fields of the wrong type, where each item would be skipped for it."""
        as_text = items.as_label if self.columns.labelled else items.as_captions
        read = (item for item in self._probe() if not isinstance(item, Exception))
        pairs = [[items.field(item, name) for name in self.columns[:2]] for item in read]
        pairs = [pair for pair in pairs if pair[0] is not None and pair[1] is not None]
        if pairs and all(
            isinstance(items.as_picture(image, None), BadImage) or as_text(text) is None
            for image, text in pairs
        ):
            image, text = (type(value).__name__ for value in pairs[0])
            raise UserError(
                f"{self.name} has {image} in {self.columns.image!r} and {text} in "
                f"{self.columns.text!r}: a picture is a path, bytes, a PIL image or an array, "
                "a caption is a string or a list of strings, and a label is a name or a number"
            )

    def _labels(self, names: Any) -> Labels:
        """Only labels that are words make it read every item, since those are the class names."""

        def labels(rows: np.ndarray) -> Iterator[str | None]:
            values = (items.field(self._item(row), self.columns.text) for row in rows.tolist())
            return map(items.as_label, values)

        first = Labels(set(filter(None, labels(self.sample_rows(PROBE)))))
        if isinstance(names, list | tuple) and first.numeric:
            return Labels(names=list(map(str, names)))
        if _arrow_features(self.dataset):
            column = self.dataset.with_format("arrow")[self.columns.text]  # type: ignore[attr-defined]
            return Labels(set(filter(None, map(items.as_label, column.unique().to_pylist()))))
        rows = np.random.default_rng(0).permutation(self.sample_rows(MOST_PROBE))
        probed = probe_labels(labels(rows), self.options.class_names)
        if probed.numeric and not isinstance(self.dataset, list | tuple):
            return probed
        return Labels(set(filter(None, labels(np.arange(self.size)))))


def _signed_picture(record: Record) -> bytes:
    try:
        return repr(content_id(record.read())).encode()
    except BadImage:
        return b"no picture"


def _signed_texts(record: Record) -> bytes:
    return repr((record.texts, *record.negatives)).encode()


def _length(dataset: Any) -> int:
    kind = type(dataset).__name__
    if isinstance(dataset, Mapping) and 0 not in dataset:
        if dataset and all(map(_arrow_features, dataset.values())):
            raise UserError(
                f"a {kind} has the splits {', '.join(map(str, dataset))}: "
                f"give one of them, as in dataset[{str(next(iter(dataset)))!r}]"
            )
        raise UserError(f"a {kind} is no source: give a list of {WANTED}")
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise UserError(
            f"a {kind} is no source: give a path, or a dataset with len() and indexing, of {WANTED}"
        )
    if not len(dataset):
        raise UserError(f"the {kind} is empty: a dataset needs {WANTED}")
    if len(dataset) == sys.maxsize:
        raise UserError(f"the {kind} is endless: leave out repeat(), since training repeats it")
    return len(dataset)


def _arrow_features(dataset: Any) -> Mapping[str, Any]:
    """The columns of a Hugging Face dataset, unless a transform makes its items something else."""
    if hasattr(dataset, "cast_column") and getattr(dataset, "format", {}).get("type") != "custom":
        return dataset.features
    return {}


def _undecoded(dataset: Any, columns: Columns) -> Any:
    """A view of a Hugging Face dataset that gives only these columns, and pictures as stored."""
    dataset = dataset.with_format(None).select_columns(columns.used)
    if getattr(feature := dataset.features[columns.image], "decode", False):
        dataset = dataset.cast_column(columns.image, dataclasses.replace(feature, decode=False))
    return dataset
