"""What a hook is, and what it sees. Anything in a run but the step itself is a hook."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar

from siglip_jax.train.feed.batch import Batch
from siglip_jax.train.folder.folder import Row, RunFolder
from siglip_jax.train.objectives.term import Metrics
from siglip_jax.train.plan import Plan
from siglip_jax.train.state import TrainState


@dataclasses.dataclass
class Run:
    """Where training stands. Its arrays may still be in the making: reading one waits for it."""

    plan: Plan
    folder: RunFolder
    state: TrainState  # Each step writes over its arrays.
    step: int = 0  # steps finished, known without asking the device
    history: list[Row] = dataclasses.field(default_factory=list)  # the rows logged so far
    hooks: Sequence["Hook"] = ()
    ending: bool = False  # no further step follows in this process
    stopped_early: bool = False  # by a hook
    failure: Exception | None = None  # of a hook; it is raised once the run has been saved

    # Of the last step:
    batch_size: int | None = None
    batch: Batch | None = None
    metrics: Metrics = dataclasses.field(default_factory=dict)
    step_bytes: int = 0  # on each device, as compiled
    step_flops: float = 0.0

    def log(self, row: Row) -> None:
        """Shows a row to each hook, which may add to it, and then keeps it."""
        for hook in self.hooks:
            hook.on_log(self, row)
            row |= {name: value.item() for name, value in row.items() if hasattr(value, "item")}
        self.history.append({k: v if math.isfinite(v) else None for k, v in row.items()})


class Hook:
    """Override the methods that you need. They are called in the order in which they stand."""

    lead_host_only: ClassVar[bool] = False  # for a hook that only writes or prints

    def start(self, run: Run) -> None:
        """Before the first step of each launch. `run.step` is above 0 if the run is resuming."""

    def after_step(self, run: Run) -> bool | None:
        """Return True, on every host alike, to end training here.

        The step may still be running: reading `run.metrics` or `run.state` waits for it.
        """
        return None

    def on_log(self, run: Run, row: Row) -> None:
        """For each logged step, often while the next one runs, so that no device waits for it."""

    def flush(self, run: Run) -> None:
        """Before each checkpoint. A resumed run will not pass the steps so far again."""

    def finish(self, run: Run, scores: dict[str, Any]) -> None:
        """After the final evaluation. A run that is preempted, or fails, does not get here."""

    def close(self) -> None:
        """At the end of each launch in which `start` succeeded, however it ends."""
