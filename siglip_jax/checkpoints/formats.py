"""Opening a MODEL, whichever format it is in."""

from etils import epath

from siglip_jax.checkpoints.spec import ModelSpec


def read_spec(name: epath.PathLike) -> ModelSpec:
    return ModelSpec.load(name)


def read_model(name: epath.PathLike) -> tuple[ModelSpec, dict]:
    from siglip_jax.checkpoints.runs import read_run

    return read_run(name)
