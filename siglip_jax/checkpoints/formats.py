"""Opening a MODEL, whichever format it is in."""

from typing import Any

from siglip_jax.checkpoints.big_vision import open_big_vision
from siglip_jax.checkpoints.exports import is_export
from siglip_jax.checkpoints.files import read_json
from siglip_jax.checkpoints.foreign import Checkpoint
from siglip_jax.checkpoints.hf import open_hf
from siglip_jax.checkpoints.location import locate
from siglip_jax.checkpoints.naming import import_model
from siglip_jax.checkpoints.open_clip import open_open_clip
from siglip_jax.checkpoints.other_models import find_config
from siglip_jax.checkpoints.saved import is_saved, open_saved
from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.errors import UserError
from siglip_jax.storage import Path, PathLike


def read_model(name: PathLike) -> tuple[ModelSpec, dict[str, Any]]:
    """The spec and float32 NumPy weights of a run, a Hugging Face name, a folder or an .npz."""
    refuse_export(name)
    if Path(name, "model.json").exists():
        from siglip_jax.checkpoints.runs import read_run  # Orbax is slow to import

        return read_run(Path(name))
    spec, naming, open_tensors = _open(name)
    return spec, import_model(open_tensors(), naming, spec.config, name)


def read_spec(name: PathLike) -> ModelSpec:
    """As `read_model`, without reading or downloading the weights. Exports have one too."""
    return ModelSpec.load(name) if Path(name, "model.json").exists() else _open(name).spec


def refuse_export(name: PathLike) -> None:
    if is_export(name):
        raise UserError(
            f"{name} is an export for inference, which cannot be trained or exported again; "
            "give the model that it was made from"
        )


def _open(name: PathLike) -> Checkpoint:
    path = Path(name)
    if path.suffix == ".npz":
        return open_big_vision(path)
    if path.exists() and not path.is_dir():
        raise UserError(f"{name} is a file; give the model's folder, or an .npz of big_vision's")
    if (path / "run.json").exists():
        raise UserError(
            f"{name} is a run of your own NNX module, which only your code can build: call `fit` "
            "again with the module and this folder, and it gets the trained weights back"
        )
    if is_saved(path):
        return open_saved(path)
    location = locate(name)
    config_file = find_config(location)
    if config_file.name == "model.json":
        raise UserError(f"{name} is a run or an export on Hugging Face; `hf download` it first")
    if config_file.name == "config.json" and "model_type" not in read_json(config_file):
        config_file = location.find("open_clip_config.json") or config_file  # beside timm's
    opener = open_hf if config_file.name == "config.json" else open_open_clip
    return opener(location, config_file)
