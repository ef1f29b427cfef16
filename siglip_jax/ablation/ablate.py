"""An ablation from its config to its report."""

from siglip_jax.ablation.config import Ablation
from siglip_jax.ablation.report import check_report_paths, write_report
from siglip_jax.ablation.results import Result, read_result
from siglip_jax.ablation.runner import run_trials
from siglip_jax.checkpoints.files import read_versioned, write_json
from siglip_jax.errors import UserError
from siglip_jax.storage import Path, PathLike
from siglip_jax.storage.ownership import FileKind, check_replaceable

FORMAT_VERSION = 1
MARKER = FileKind("the mark of an ablation's folder", ['"format_version"'])


def ablate(ablation: Ablation, workdir: PathLike, job: int = 0, jobs: int = 1) -> list[Result]:
    """Runs this job's part of the trials, then reports on all that any job has finished."""
    workdir = Path(workdir)
    _claim(workdir)
    run_trials(ablation.trials[job::jobs], workdir)
    results = [read_result(trial, workdir) for trial in ablation.trials]
    write_report(ablation, results, workdir)
    return results


def _claim(workdir: Path) -> None:
    marker = workdir / "ablation.json"
    if marker.exists():
        check_replaceable(marker, MARKER)
        read_versioned(marker, FORMAT_VERSION)
        check_report_paths(workdir)
        return
    # A report.html would mark a run that is here as finished.
    for name in ("report.html", "results.csv", "plots", "run.json"):
        if (workdir / name).exists():
            raise UserError(f"{workdir} has a {name} that no ablation wrote: use another --workdir")
    workdir.mkdir(parents=True, exist_ok=True)
    write_json(marker, {"format_version": FORMAT_VERSION})
