"""Logging to MLflow."""

import dataclasses
import re
import time
import zlib
from typing import Any

import yaml

from siglip_jax.errors import require
from siglip_jax.storage import Path
from siglip_jax.train.config_file import flatten
from siglip_jax.train.hooks.hook import Row
from siglip_jax.train.hooks.tracker import Ending, Tracker

STATUS = {"finished": "FINISHED", "preempted": "KILLED", "failed": "FAILED"}


@dataclasses.dataclass
class MLflow(Tracker):
    """A field that is left out follows MLflow's variables, such as `MLFLOW_TRACKING_URI`."""

    experiment: str | None = None
    tracking_uri: str | None = None
    name: str | None = None
    tags: dict[str, str] = dataclasses.field(default_factory=dict)

    library = "mlflow"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(isinstance(self.tags, dict), "MLflow's tags must be `name: value` pairs")

    def _active_run(self) -> Any:
        import mlflow

        return mlflow.active_run()

    def _open(self, active: Any, config_yaml: str) -> tuple[str, int]:
        import mlflow

        if not active:
            if self.tracking_uri:
                mlflow.set_tracking_uri(self.tracking_uri)
            experiment = self.experiment and _experiment_id(self.experiment)
            tags = {str(key): str(value) for key, value in self.tags.items()}
            active = mlflow.start_run(self._stored.get("id"), experiment, self.name, tags=tags)
        self._client, self._id = mlflow.MlflowClient(), active.info.run_id
        logged = self._client.get_run(self._id).data
        settings = {_key(k): str(v) for k, v in flatten(yaml.safe_load(config_yaml)).items()}
        # A parameter can never change, so only the artifact has the latest launch's values.
        new = [mlflow.entities.Param(k, v) for k, v in settings.items() if k not in logged.params]
        self._client.log_batch(self._id, params=new, synchronous=True)
        self._client.log_text(self._id, config_yaml, "config.yaml")
        return self._id, int(logged.metrics.get("step", 0))

    def _send_rows(self, rows: list[Row]) -> None:
        self._log([(row["step"], row["_timestamp"], row) for row in rows])

    def _send_results(self, step: int, scores: dict[str, float], report: Path) -> None:
        self._log([(step, time.time(), scores)])
        self._client.log_text(self._id, report.read_text("utf-8"), report.name)

    def _end(self, ending: Ending) -> None:
        import mlflow

        mlflow.end_run(STATUS[ending])

    def _log(self, entries: list[tuple[int, float, Row]]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(_key(name), float(value), int(1000 * seconds), step)
            for step, seconds, values in entries
            for name, value in values.items()
            if name != "_timestamp"
        ]
        self._client.log_batch(self._id, metrics, synchronous=True)


def _experiment_id(name: str) -> str:
    """`mlflow.set_experiment` would apply to the user's later runs too."""
    import mlflow

    try:
        return mlflow.create_experiment(name)
    except mlflow.MlflowException:
        if existing := mlflow.get_experiment_by_name(name):
            return existing.experiment_id
        raise


def _key(name: str) -> str:
    """MLflow takes only a plain relative path of up to 250 characters."""
    parts = re.sub(r"[^\w.\- /]", "_", name if len(name) <= 240 else name[:120] + name[-120:])
    key = "/".join(part for part in parts.split("/") if part.strip("."))
    return key if key == name else f"{key}-{zlib.crc32(ascii(name).encode()):08x}"  # still distinct
