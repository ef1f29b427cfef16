"""Opening a MODEL for inference."""

import os

from siglip_jax.checkpoints.exports import is_export
from siglip_jax.errors import require
from siglip_jax.inference.exported import THREADS_NEED_ONNX, ExportedModel
from siglip_jax.inference.model import Model
from siglip_jax.storage import PathLike


def load(name: PathLike, *, dtype: str = "float32", threads: int | None = None) -> Model:
    """Open a Hugging Face name, a run folder, an export, or a checkpoint in a known format.

    Args:
        dtype: Of the floating-point work. An ONNX or StableHLO export has only float32.
        threads: For an ONNX export. The default is one for each core that this process may use.
    """
    if is_export(name):
        require(
            dtype == "float32",
            f"{name} is an export, whose precision is fixed; {dtype} needs the original model",
        )
        return ExportedModel(name, threads=threads)
    require(threads is None, THREADS_NEED_ONNX)
    from siglip_jax.checkpoints.formats import read_model  # which imports JAX

    model = Model(*read_model(name), dtype=dtype)
    model.origin = os.fspath(name)
    return model
