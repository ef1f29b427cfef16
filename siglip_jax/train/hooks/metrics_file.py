"""Writing each logged row to `metrics.jsonl`, and as TensorBoard events."""

import json
import math
import struct
import time
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from siglip_jax.storage.writing import GrowingFile
from siglip_jax.train.hooks.hook import Hook, Row, Run


class MetricsFile(Hook):
    """Continues a run's log. Rows beyond its checkpoint are dropped: those steps will run again."""

    lead_host_only = True

    def start(self, run: Run) -> None:
        self._lines = GrowingFile(run.folder.metrics, b"".join(map(_line, run.history)))
        run.folder.tensorboard.mkdir(exist_ok=True)
        restart = SessionLog(status=SessionLog.START)  # TensorBoard forgets rows from here on.
        self._events = GrowingFile(
            run.folder.tensorboard / f"events.out.tfevents.{time.time():.6f}",
            _event(file_version="brain.Event:2") + _event(step=run.step + 1, session_log=restart),
        )

    def on_log(self, run: Run, row: Row) -> None:
        finite = {name: value for name, value in row.items() if math.isfinite(value)}
        self._lines.append(_line(dict.fromkeys(row) | finite))  # JSON has no NaN, but has null.
        values = [Summary.Value(tag=k, simple_value=v) for k, v in finite.items() if k != "step"]
        self._events.append(_event(step=row["step"], summary=Summary(value=values)))

    def flush(self, run: Run) -> None:
        self._lines.flush()
        self._events.flush()


def _line(row: Row) -> bytes:
    return json.dumps(row).encode() + b"\n"


def _event(**fields: Any) -> bytes:
    """A TFRecord. tensorboardX's own writer would block for ever after a full disk."""
    event = Event(wall_time=time.time(), **fields).SerializeToString()
    parts = struct.pack("<Q", len(event)), event
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
