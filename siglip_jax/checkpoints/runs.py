"""The checkpoints of a run folder.

Each is `checkpoints/STEP/`, with three orbax items: `weights` and `trainer` hold plain named
arrays, and `progress` holds JSON.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from siglip_jax.checkpoints.files import is_remote, parsing
from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.errors import UserError
from siglip_jax.models.lora import merge_adapters

Arrays = dict[str, Any]

# Replicas share the writing of an array. Each piece costs a compilation, so none is smaller.
MIN_PIECE_BYTES = 2**16


def latest_step(folder: epath.PathLike) -> int | None:
    """Of the checkpoints that were written to the end."""
    directory = _directory(folder)
    if not directory.exists():
        return None
    # Orbax's own listing would take hold of the accelerators. It renames a finished checkpoint,
    # or, in a bucket, marks it.
    found = (path for path in directory.iterdir() if path.name.isdecimal())
    whole = (
        path for path in found if not is_remote(path) or (path / "commit_success.txt").exists()
    )
    return max((int(path.name) for path in whole), default=None)


def read_run(folder: epath.PathLike) -> tuple[ModelSpec, Arrays]:
    """The latest model of a run, as NumPy arrays, whichever devices saved it."""
    spec = ModelSpec.load(folder)
    if (step := latest_step(folder)) is None:
        raise UserError(f"the run in {folder} has no checkpoint yet")
    path = _directory(folder) / str(step) / "weights"
    handler = ocp.PyTreeCheckpointHandler()  # Used directly, it waits for no other host.
    with parsing(path):
        as_numpy = dict.fromkeys(handler.metadata(path).tree, ocp.RestoreArgs(np.ndarray))
        weights = handler.restore(path, args=ocp.args.PyTreeRestore(restore_args=as_numpy))
    return spec, jax.device_get(merge_adapters(weights))


class Checkpoints(contextlib.AbstractContextManager):
    """Saves in the background. Every host must make the same calls."""

    def __init__(self, folder: epath.PathLike, keep: int):
        self._directory = _directory(folder)
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        handlers = {name: _arrays_handler() for name in ("weights", "trainer")}
        self._manager = _Manager(
            self._directory,
            options=options,
            item_handlers=handlers | {"progress": ocp.JsonCheckpointHandler()},
        )

    def save(self, step: int, weights: Arrays, trainer: Arrays, progress: dict[str, Any]) -> None:
        items = ocp.args.Composite(
            weights=ocp.args.PyTreeSave(weights),
            trainer=ocp.args.PyTreeSave(trainer),
            progress=ocp.args.JsonSave(progress),
        )
        with self._writing():
            self._manager.save(step, args=items, force=True)

    def restore(
        self, step: int, weights: Arrays, trainer: Arrays
    ) -> tuple[Arrays, Arrays, dict[str, Any]]:
        """The arguments give shapes and shardings, which may differ from those that were saved."""
        items = ocp.args.Composite(
            weights=_restored_like(weights),
            trainer=_restored_like(trainer),
            progress=ocp.args.JsonRestore(),
        )
        with parsing(self._directory / str(step)):
            restored = self._manager.restore(step, args=items)
        return restored.weights, restored.trainer, restored.progress

    def __exit__(self, kind: Any, *_: Any) -> None:
        # After an error on one host, a save may be waiting for that host for ever.
        if kind is None or jax.process_count() == 1:
            with self._writing():
                self._manager.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise UserError(
                f"could not write a checkpoint in {self._directory}; the earlier ones are intact, "
                f"and the same command resumes: {str(error).split(' [')[0]}"
            ) from error


class _Manager(ocp.CheckpointManager):
    def reached_preemption(self, step: int) -> bool:
        """Orbax would ask JAX from its background thread, naming a step that is long past. JAX
        would take that for this host's progress, and the hosts would not stop at the same step."""
        return False


def _arrays_handler() -> Any:
    handlers = ocp.type_handlers
    registry = handlers.create_type_handler_registry(
        (jax.Array, handlers.ArrayHandler(min_slice_bytes_for_replica_parallel=MIN_PIECE_BYTES)),
        (np.ndarray, handlers.NumpyHandler()),
    )
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry)


def _restored_like(shapes: Arrays) -> ocp.args.PyTreeRestore:
    return ocp.args.PyTreeRestore(shapes, ocp.checkpoint_utils.construct_restore_args(shapes))


def _directory(folder: epath.PathLike) -> epath.Path:
    return epath.Path(folder).resolve() / "checkpoints"
