"""What the trackers have stored, read back."""

import json
import struct

BLOCK, HEADER = 32768, 7


def wandb_launches(home, run_id):
    """One `Launch` for each time that the run was opened."""
    files = home.glob(f"wandb/offline-run-*/run-{run_id}.wandb")
    return [Launch(file) for file in sorted(files, key=lambda file: file.stat().st_mtime_ns)]


class Launch:
    def __init__(self, file):
        self.files, self._records = file.parent / "files", list(_records(file.read_bytes()))
        self.run = self.all("run")[0]
        self.rows = [_values(history.item) for history in self.all("history")]
        self.config = {k: v for one in self.all("config") for k, v in _values(one.update).items()}

    def all(self, kind):
        return [getattr(record, kind) for record in self._records if record.HasField(kind)]


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _records(data):
    """The file is a LevelDB log, for which W&B has no reader in Python."""
    from wandb.proto.wandb_internal_pb2 import Record

    position, pieces = HEADER, b""
    while position + HEADER <= len(data):
        _, size, kind = struct.unpack_from("<IHB", data, position)
        pieces += data[position + HEADER : position + HEADER + size]
        position += HEADER + size
        if (left := -position % BLOCK) < HEADER:
            position += left
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pieces)
            pieces = b""


def mlflow_run(run_id):
    import mlflow

    return mlflow.get_run(run_id)


def mlflow_curve(run_id, name):
    import mlflow

    points = mlflow.MlflowClient().get_metric_history(run_id, name)
    return sorted((point.step, point.value) for point in points)
