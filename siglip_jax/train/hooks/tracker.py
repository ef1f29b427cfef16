"""What experiment trackers share: one run across launches, fed by a thread of its own."""

import abc
import contextlib
import logging
import math
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, ClassVar, Literal

from siglip_jax.checkpoints.files import read_json, write_json
from siglip_jax.errors import UserError
from siglip_jax.inference.extras import require_extra
from siglip_jax.storage import Path
from siglip_jax.train.config_file import to_yaml
from siglip_jax.train.folder.folder import as_row
from siglip_jax.train.hooks.hook import Hook, Row, Run

Ending = Literal["finished", "preempted", "failed"]

SEND_SECONDS = 1.0
TIMEOUT_SECONDS = 60.0
ROWS_PER_REQUEST = 20

logger = logging.getLogger(__name__)


class Tracker(Hook, abc.ABC):
    """Rows are sent in order, and kept until they have been. So the last step that the tracker
    holds tells a later launch which rows it lacks."""

    lead_host_only = True
    library: ClassVar[str]  # also the name of its extra

    @abc.abstractmethod
    def _active_run(self) -> Any:
        """A run that the user has opened. The next four methods run on the sending thread."""

    @abc.abstractmethod
    def _open(self, active: Any, config_yaml: str) -> tuple[str, int]:
        """Records the settings, and returns the run's id and the last step that it holds."""

    @abc.abstractmethod
    def _send_rows(self, rows: list[Row]) -> None:
        """Each has a `_timestamp`, in seconds."""

    @abc.abstractmethod
    def _send_results(self, step: int, scores: dict[str, float], report: Path) -> None: ...

    @abc.abstractmethod
    def _end(self, ending: Ending) -> None:
        """Not called for the user's own run."""

    def __post_init__(self) -> None:
        require_extra(self.library, self.library)

    def start(self, run: Run) -> None:
        self._file = run.folder.path / f"{self.library}.json"
        self._stored = read_json(self._file) if self._file.exists() else {}
        self._unsent: list[Row] = []
        self._results: tuple[int, dict[str, float], Path] | None = None
        self._closing, self._failing = threading.Event(), False
        for row in run.history:
            self.on_log(run, {k: math.nan if v is None else v for k, v in row.items()})
        opened: Future[None] = Future()
        arguments = self._active_run(), to_yaml(run.plan.config), opened
        self._thread = threading.Thread(target=self._work, args=arguments, daemon=True)
        self._thread.start()
        try:
            opened.result(TIMEOUT_SECONDS if self._stored else None)
        except Exception as error:
            if not self._stored:  # Otherwise it has worked before: an outage must not stop a job.
                raise UserError(f"{self.library} cannot open a run: {_one_line(error)}") from error
            self._warn(f"cannot continue the run in {self._file}: {_one_line(error)}")

    def on_log(self, run: Run, row: Row) -> None:
        self._unsent.append(row | {"_timestamp": time.time()})

    def finish(self, run: Run, scores: dict[str, Any]) -> None:
        # A hook may have stopped the run at a step that was evaluated anyway.
        sent = next((row for row in run.history[-1:] if row["step"] == run.step), {})
        new = {name: float(score) for name, score in as_row(scores).items() if name not in sent}
        self._results = run.step, new, run.folder.report

    def close(self) -> None:
        unfinished: Ending = "failed" if sys.exception() else "preempted"
        self._ending: Ending = "finished" if self._results else unfinished
        self._closing.set()
        while True:
            waiting = len(self._unsent)
            self._thread.join(TIMEOUT_SECONDS)
            if not self._thread.is_alive():
                return
            # No launch follows a finished one, so that waits for as long as rows get through.
            if not self._results or len(self._unsent) == waiting:
                self._warn("is too slow to wait for, and its run may be incomplete")
                return

    def _work(self, active: Any, config_yaml: str, opened: Future[None]) -> None:
        try:
            run_id, last_step = self._open(active, config_yaml)
            if run_id != self._stored.get("id"):
                write_json(self._file, {"id": run_id})
                last_step = 0  # The user's run may hold steps of some other training.
        except Exception as error:
            if not active:
                with contextlib.suppress(Exception):  # It may have got half way.
                    self._end("failed")
            opened.set_exception(error)
            return
        opened.set_result(None)
        while not self._closing.wait(SEND_SECONDS):
            self._attempt(self._send_unsent, last_step)
        self._attempt(self._send_unsent, last_step)
        if self._results:
            self._attempt(self._send_results, *self._results)
        if not active:
            self._attempt(self._end, self._ending)

    def _send_unsent(self, last_step: int) -> None:
        while rows := self._unsent[:ROWS_PER_REQUEST]:
            if new := [row for row in rows if row["step"] > last_step]:
                self._send_rows(new)
            del self._unsent[: len(rows)]

    def _attempt(self, action: Callable[..., None], *arguments: Any) -> None:
        try:
            action(*arguments)
            self._failing = False
        except Exception as error:
            if self._closing.is_set():
                self._warn(f"failed, and its run is incomplete: {_one_line(error)}")
            elif not self._failing:
                self._warn(f"failed, and will be tried again: {_one_line(error)}")
            self._failing = True

    def _warn(self, message: str) -> None:
        logger.warning("%s %s", self.library, message)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:500] or type(error).__name__
