"""What an ablation's runs found, read from their folders."""

import csv
import io
import statistics
from typing import Any, NamedTuple

from siglip_jax.ablation.config import Trial
from siglip_jax.checkpoints.files import read_json
from siglip_jax.errors import UserError
from siglip_jax.evaluation.scores import caution, flattened
from siglip_jax.storage import Path
from siglip_jax.train.folder import resuming
from siglip_jax.train.folder.folder import Row, RunFolder

EARLY_STEPS = 100


class Result(NamedTuple):
    variant: str
    seed: int
    status: str  # "finished", "pending", or why it failed
    figures: dict[str, float]
    rows: list[Row]
    caution: str | None = None  # why its scores may flatter it


def failure_file(trial: Trial, workdir: Path) -> Path:
    return trial.folder(workdir).with_suffix(".failed")


def is_finished(trial: Trial, workdir: Path) -> bool:
    """By the trainer's own rule: a run with other settings or other data does not count."""
    folder = RunFolder(trial.folder(workdir))
    if not folder.report.exists():
        return False
    try:
        config = resuming.as_begun(folder, trial.config)
        found = resuming.assess(folder, config, trial.inputs(config))
        return resuming.is_finished(folder, found.config, found.step) and not found.outdated
    except (UserError, OSError):
        return False  # Launching it will say why.


def by_variant(results: list[Result]) -> dict[str, list[Result]]:
    names = dict.fromkeys(result.variant for result in results)
    return {name: [result for result in results if result.variant == name] for name in names}


def to_csv(results: list[Result]) -> str:
    """One row for each run."""

    def as_text(cell: str) -> str:  # Spreadsheets would run these as formulas.
        return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell

    figures = dict.fromkeys(name for result in results for name in result.figures)
    writer = csv.DictWriter(text := io.StringIO(), ["variant", "seed", "status", *figures])
    writer.writeheader()
    for variant, runs in by_variant(results).items():
        for run in runs:
            row = {"variant": as_text(variant), "seed": run.seed, "status": as_text(run.status)}
            writer.writerow(row | {name: f"{value:.6g}" for name, value in run.figures.items()})
    return text.getvalue()


def read_result(trial: Trial, workdir: Path) -> Result:
    if not is_finished(trial, workdir):
        failure = failure_file(trial, workdir)
        status = f"failed: {failure.read_text()}" if failure.exists() else "pending"
        return Result(trial.variant, trial.config.seed, status, {}, [])
    folder = RunFolder(trial.folder(workdir))
    rows, scores = folder.scored_rows(), read_json(folder.scores)
    rates = {name: rate for name, rate in flattened(scores).items() if isinstance(rate, float)}
    rates |= {"held_out": 0.0} if scores.get("held_out") is False else {}
    figures = {name: value for name, value in _training_figures(rows).items() if value is not None}
    return Result(
        trial.variant, trial.config.seed, "finished", rates | figures, rows, caution(scores)
    )


def _training_figures(rows: list[Row]) -> dict[str, Any]:
    early = [row["gradient_norm"] for row in rows if row["step"] <= EARLY_STEPS]
    return {
        "first_loss": rows[0]["loss"],
        "last_loss": rows[-1]["loss"],
        "early_gradient_norm": max(filter(None, early), default=None),
        "scale": rows[-1]["scale"],
        "bias": rows[-1].get("bias"),
        "skipped_steps": rows[-1]["skipped_steps"],
        "step_ms": statistics.median(1e3 * r["batch_size"] / r["pairs_per_second"] for r in rows),
        "memory_mib": max(row["memory_mib"] for row in rows),
    }
