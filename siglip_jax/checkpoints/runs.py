"""The checkpoints of a run folder: which there are, and the model in the latest.

Each is `checkpoints/STEP/`, with three orbax items: `weights` and `trainer` hold plain named
arrays, and `progress` holds JSON.
"""

import logging
import re
from typing import Any

import jax

from siglip_jax.checkpoints.integrity import DamagedCheckpoint, read_arrays, read_back
from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.errors import UserError
from siglip_jax.models.lora import merge_adapters
from siglip_jax.storage import Path, PathLike, is_remote
from siglip_jax.storage.writing import replace_file

Arrays = dict[str, Any]

# Orbax renames a finished checkpoint or, in a bucket, marks it.
UNFINISHED, COMMITTED = ".orbax-checkpoint-tmp", "commit_success.txt"
DAMAGED = "damaged.txt"

logger = logging.getLogger(__name__)


def checkpoint_path(folder: PathLike, step: int) -> Path:
    return Path(folder).resolve() / "checkpoints" / str(step)


def all_checkpoints(folder: PathLike) -> list[tuple[int, Path]]:
    """With their steps, in order, whatever state they are in."""
    # Orbax's own listing would take hold of the accelerators.
    paths = Path(folder).resolve().glob("checkpoints/*")
    named = ((re.fullmatch(rf"([0-9]+)({UNFINISHED}.*)?", path.name), path) for path in paths)
    return sorted((int(name[1]), path) for name, path in named if name)


def counts(checkpoint: Path) -> bool:
    """Whether it was written to the end, and has not been found damaged since."""
    if is_remote(checkpoint) and not (checkpoint / COMMITTED).exists():
        return False
    return checkpoint.name.isdecimal() and not (checkpoint / DAMAGED).exists()


def latest_step(folder: PathLike) -> int | None:
    return next((step for step, path in reversed(all_checkpoints(folder)) if counts(path)), None)


def set_aside_damaged(folder: PathLike) -> None:
    """Makes sure that the latest checkpoint that counts is one that opens. Deletes nothing."""
    faults: dict[Path, str] = {}
    for step, path in reversed(all_checkpoints(folder)):
        try:
            if counts(path) and read_back(path):
                for damaged, fault in faults.items():
                    logger.warning("%s; going back to the checkpoint of step %d", fault, step)
                    replace_file(damaged / DAMAGED, fault.encode())
                return
        except DamagedCheckpoint as error:
            faults[path] = str(error)
    if faults:
        raise UserError(
            f"{next(iter(faults.values()))}, and no earlier checkpoint opens: "
            "restore it from a copy, or use another --workdir"
        )


def model_weights(trained: Arrays) -> Arrays:
    """Without the objective's own arrays, and with any adapters merged."""
    return merge_adapters({k: v for k, v in trained.items() if not k.startswith("objective/")})


def read_run(folder: PathLike) -> tuple[ModelSpec, Arrays]:
    """The latest model of a run, as NumPy arrays."""
    spec = ModelSpec.load(folder)
    if (step := latest_step(folder)) is None:
        raise UserError(f"the run in {folder} has no checkpoint yet")
    try:
        arrays = read_arrays(checkpoint_path(folder, step), "weights")
        weights: Arrays = {name: array for name, array, _ in arrays}
    except DamagedCheckpoint as error:
        raise UserError(
            f"{error}: copy it again, or repeat the run's `siglip train` command, "
            "which resumes from the checkpoint before"
        ) from error
    return spec, jax.device_get(model_weights(weights))
