"""Random access to the rows of a table of any size, at eight bytes of memory for each."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from siglip_jax.workers.files import SharedFile

SEPARATOR, BEFORE_NEGATIVES = b"\xff", b"\xfe"  # Neither occurs in UTF-8.
CHUNK = 65536  # rows that are copied at a time


class RowFile:
    """Keeps the rows in a nameless temporary file, which the system caches as it sees fit.

    Each batch has a column of paths, one of texts and perhaps one of hard negatives. A cell of the
    last two is a string or a list of strings.
    """

    def __init__(self, batches: Iterable[pa.RecordBatch]):
        self._write(map(_joined, filter(len, batches)))

    def keep(self, wanted: np.ndarray) -> None:
        """Leaves it as if it had been given only the rows for which `wanted` is true."""
        file, starts = self.file, self.starts

        def chunks() -> Iterator[pa.Array]:
            for first in range(0, len(wanted), CHUNK):
                bounds = starts[first : first + CHUNK + 1]
                content = file.read(bounds[0], bounds[-1] - bounds[0])
                buffers = [None, pa.py_buffer(bounds - bounds[0]), pa.py_buffer(content)]
                rows = pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)
                yield rows.filter(wanted[first : first + CHUNK])

        self._write(chunks())

    def _write(self, chunks: Iterable[pa.Array]) -> None:
        self.file, end = SharedFile.on_disk(), 0
        lengths, digest = [np.zeros(1, np.int32)], xxhash.xxh3_128()
        for rows in filter(len, chunks):
            lengths.append(pc.binary_length(rows).to_numpy())
            content = memoryview(rows.buffers()[2])[: lengths[-1].sum()]
            end = self.file.write(end, content)
            digest.update(content)
        self.starts = np.concatenate(lengths, dtype=np.int64)
        self.starts.cumsum(out=self.starts)
        self.digest = digest.digest()

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int) -> tuple[list[str], list[str]]:
        """The path followed by the texts, and the hard negatives."""
        start, end = self.starts[index : index + 2].tolist()
        row, _, negatives = self.file.read(start, end - start).partition(BEFORE_NEGATIVES)
        return _cells(row), _cells(negatives) if negatives else []


def _cells(row: bytes) -> list[str]:
    return [cell.decode(errors="replace") for cell in row.split(SEPARATOR)[:-1]]


def _joined(batch: pa.RecordBatch) -> pa.Array:
    path, texts, *negatives = map(_as_bytes, batch.columns)
    cells = [path, texts, BEFORE_NEGATIVES, *negatives] if negatives else [path, texts]
    return pc.binary_join_element_wise(*cells, b"", SEPARATOR)


def _as_bytes(column: pa.Array) -> pa.Array:
    if pa.types.is_list(column.type):
        lists = pa.ListArray.from_arrays(column.offsets, _as_bytes(column.values))
        return pc.binary_join(lists, SEPARATOR)
    return column.fill_null("").cast(pa.binary())
