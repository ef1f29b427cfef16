"""Logging to Weights & Biases."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, Literal

import yaml

from siglip_jax.checkpoints.files import write_json
from siglip_jax.storage import Path
from siglip_jax.train.config_file import as_list
from siglip_jax.train.hooks.hook import Row
from siglip_jax.train.hooks.tracker import TIMEOUT_SECONDS, Ending, Tracker


@dataclasses.dataclass
class WandB(Tracker):
    """A field that is left out follows W&B's environment variables, such as `WANDB_PROJECT`."""

    project: str | None = None
    entity: str | None = None
    name: str | None = None
    tags: Sequence[str] = ()
    mode: Literal["online", "offline", "disabled"] | None = None

    library = "wandb"

    def _active_run(self) -> Any:
        import wandb

        return wandb.run

    def _open(self, active: Any, config_yaml: str) -> tuple[str, int]:
        import wandb

        # By default W&B waits for its server for ever. It must give up before `close` does.
        timeout = float(os.environ.get("WANDB_FINISH_TIMEOUT", 0.75 * TIMEOUT_SECONDS))
        self._run = active or wandb.init(
            project=self.project,
            entity=self.entity,
            name=self.name,
            tags=list(map(str, as_list(self.tags))) or None,
            mode=self.mode,
            id=self._stored.get("id"),
            resume="allow",
            settings=wandb.Settings(finish_timeout=timeout),
        )
        self._run.config.update(yaml.safe_load(config_yaml), allow_val_change=True)
        self._plotted = {"step", "_timestamp"}
        # Offline, there is no server to say what earlier launches logged.
        logged = self._stored if self._run.offline else self._run.summary
        self._last_step = logged.get("step", 0)
        return self._run.id, self._last_step

    def _send_rows(self, rows: list[Row]) -> None:
        for row in rows:
            self._log(row)
        self._last_step = rows[-1]["step"]

    def _send_results(self, step: int, scores: dict[str, float], report: Path) -> None:
        import wandb

        page = wandb.Html(report.read_text("utf-8"), inject=False, data_is_not_path=True)
        self._log({"step": step, **scores, "report": page})

    def _end(self, ending: Ending) -> None:
        if ending == "preempted":
            self._run.mark_preempting()
        self._run.finish(exit_code=int(ending != "finished"))
        if not self._run.disabled:  # Only now: a kill loses the rows that W&B has buffered.
            write_json(self._file, {"id": self._run.id, "step": self._last_step})

    def _log(self, row: Row) -> None:
        """Against a `step` of our own: W&B's moves on whenever the user logs anything."""
        row = {name.replace("*", "_"): value for name, value in row.items()}  # * is a wildcard
        for name in row.keys() - self._plotted:
            self._run.define_metric(name, step_metric="step")
        self._plotted |= row.keys()
        self._run.log(row)
