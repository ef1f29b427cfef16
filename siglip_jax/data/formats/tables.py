"""Tables of image paths with captions or labels, held in Arrow's compact columns."""

import os
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from siglip_jax.data.config import SourceOptions
from siglip_jax.data.formats.files import absolute
from siglip_jax.data.images import BadImage
from siglip_jax.data.records import IndexedSource, Record, clean_captions
from siglip_jax.errors import UserError


class Table(IndexedSource):
    """`table` has two columns: paths, relative to `root`, and captions (or lists of them)."""

    def __init__(self, name: str, options: SourceOptions, table: pa.Table, root: str):
        super().__init__(name, options)
        self.root = absolute(options.image_root) if options.image_root else root
        batches = [_without_blank_rows(batch) for batch in table.to_batches()]
        self.paths, self.texts = pa.Table.from_batches(batches, table.schema).columns
        self.size = len(self.paths)

    def take(self, indices: Sequence[int]) -> list[Record]:
        return [
            Record(name, index, image, clean_captions(self.texts[index].as_py()))
            for index in indices
            for name, image in [self.picture(index)]
        ]

    def picture(self, index: int) -> tuple[str, str | BadImage]:
        """The name of a row's picture, and where it is."""
        path = (self.paths[index].as_py() or "").strip().replace("\\", "/")
        if not path:
            return f"{self.name}, pair {index + 1}", BadImage("no image path")
        path = path if "://" in path else os.path.join(self.root, path.removeprefix("./"))
        return path, path

    def signature(self) -> Iterator[bytes]:
        for column in (self.paths, self.texts):
            for chunk in column.chunks:
                if pa.types.is_list(chunk.type):
                    chunk = pc.binary_join(chunk, "\n")
                lines = pc.binary_join_element_wise(chunk.fill_null(""), "", "\0")
                if len(lines):
                    yield lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()].to_pybytes()


class LabelledTable(Table):
    """The second column holds class names, or numbers that index `names`."""

    def __init__(
        self,
        name: str,
        options: SourceOptions,
        table: pa.Table,
        root: str,
        names: Sequence[str] | None = None,
    ):
        super().__init__(name, options, table, root)
        if pa.types.is_list(self.texts.type):
            raise UserError(
                f"{name} has lists of labels: set label_column to one with single labels"
            )
        cells = pc.utf8_trim_whitespace(self.texts)
        found = sorted(filter(None, pc.unique(cells).to_pylist()))
        if all(value.removeprefix("-").isdecimal() for value in found):
            self.name_classes(names)
            found = list(map(str, range(len(self.class_names or ()))))
        else:
            self.name_classes(found)
        self.labels = pc.index_in(cells, pa.array(found)).fill_null(-1).to_numpy()

    def take(self, indices: Sequence[int]) -> list[Record]:
        return [
            self.class_record(name, index, image, int(self.labels[index]))
            for index in indices
            for name, image in [self.picture(index)]
        ]

    def signature(self) -> Iterator[bytes]:
        yield from super().signature()
        yield repr((self.class_names, self.templates)).encode()


def as_text(table: pa.Table, source: str) -> pa.Table:
    """Typed columns (from Parquet or JSON) as the strings that `Table` takes."""
    paths = _cast(table[0], pa.string(), source, "image_column")
    return pa.table([paths, as_captions(table[1], source)], ["image", "text"])


def as_captions(column: pa.Array | pa.ChunkedArray, source: str) -> pa.Array | pa.ChunkedArray:
    several = isinstance(column.type, pa.ListType | pa.LargeListType)
    return _cast(column, pa.list_(pa.string()) if several else pa.string(), source, "text_column")


def _cast(column: pa.Array, wanted: pa.DataType, source: str, option: str) -> pa.Array:
    try:
        return column.cast(wanted)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise UserError(f"{source}: found {column.type} instead of text: set {option}") from None


def _without_blank_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Also drops the `._x.jpg` files that a listing made on a Mac includes."""
    paths, texts = batch.columns
    paths = pc.utf8_trim_whitespace(paths.fill_null(""))
    drop = pc.equal(paths, "")
    if drop.true_count and pa.types.is_string(texts.type):
        drop = pc.and_(drop, pc.equal(pc.utf8_trim_whitespace(texts.fill_null("")), ""))
    drop = pc.or_(drop, pc.match_substring_regex(paths, r"(^|[/\\])(\._[^/\\]*|\.DS_Store)$"))
    return batch.filter(pc.invert(drop)) if drop.true_count else batch
