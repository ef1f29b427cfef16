"""The record of a run: `metrics.jsonl`, and the same rows as TensorBoard events."""

import json
import math
import struct
import time
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from siglip_jax.checkpoints.files import parsing, read_json
from siglip_jax.evaluation.scores import flattened
from siglip_jax.storage import Path
from siglip_jax.storage.writing import GrowingFile
from siglip_jax.train.folder.folder import RunFolder

Row = dict[str, Any]


class MetricsLog:
    """Continues a run's log from `step`. Later rows are dropped: those steps will run again."""

    def __init__(self, folder: RunFolder, step: int):
        self.rows = [row for row in read_rows(folder.metrics) if row["step"] <= step]
        self._lines = GrowingFile(folder.metrics, b"".join(map(_line, self.rows)))
        folder.tensorboard.mkdir(exist_ok=True)
        restart = SessionLog(status=SessionLog.START)  # TensorBoard forgets rows from here on.
        self._events = GrowingFile(
            folder.tensorboard / f"events.out.tfevents.{time.time():.6f}",
            _event(file_version="brain.Event:2") + _event(step=step + 1, session_log=restart),
        )

    def add(self, row: Row) -> None:
        finite = {name: value for name, value in row.items() if math.isfinite(value)}
        self.rows.append(dict.fromkeys(row) | finite)  # JSON has no NaN, so null stands for it.
        self._lines.append(_line(self.rows[-1]))
        values = [Summary.Value(tag=k, simple_value=v) for k, v in finite.items() if k != "step"]
        self._events.append(_event(step=row["step"], summary=Summary(value=values)))

    def flush(self) -> None:
        self._lines.flush()
        self._events.flush()


def read_rows(path: Path) -> list[Row]:
    if not path.exists():
        return []
    *whole, _torn = path.read_bytes().split(b"\n")  # A kill can cut the last line short.
    with parsing(path):
        return [json.loads(line) for line in whole]


def scored_rows(folder: RunFolder) -> list[Row]:
    """A finished run's rows, with the final scores added to the last."""
    *earlier, last = read_rows(folder.metrics) or [{}]
    scores = flattened(read_json(folder.scores))
    return [*earlier, last | {f"eval/{name}": score for name, score in scores.items()}]


def _line(row: Row) -> bytes:
    return json.dumps(row).encode() + b"\n"


def _event(**fields: Any) -> bytes:
    """A TFRecord. tensorboardX's own writer would block for ever after a full disk."""
    event = Event(wall_time=time.time(), **fields).SerializeToString()
    parts = struct.pack("<Q", len(event)), event
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
