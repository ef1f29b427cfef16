"""What a hook is: anything that happens during a run, other than the step itself."""

from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from siglip_jax.train.loop import Run

Row = dict[str, Any]  # one line of metrics.jsonl


class Hook:
    """Override the methods that you need. They are called in the order in which they stand."""

    lead_host_only: ClassVar[bool] = False  # for a hook that only writes or prints

    def start(self, run: "Run") -> None:
        """Before the first step of each launch. `run.step` is above 0 if the run is resuming."""

    def after_step(self, run: "Run") -> bool | None:
        """Return True, on every host alike, to end training here.

        The step may still be running: reading `run.metrics` or `run.state` waits for it.
        """
        return None

    def on_log(self, run: "Run", row: Row) -> None:
        """For each logged step, often while the next one runs, so that no device waits for it."""

    def flush(self, run: "Run") -> None:
        """Before each checkpoint. A resumed run will not pass the steps so far again."""

    def finish(self, run: "Run", scores: dict[str, Any]) -> None:
        """After the final evaluation. A run that is preempted, or fails, does not get here."""

    def close(self) -> None:
        """At the end of each launch in which `start` succeeded, however it ends."""
