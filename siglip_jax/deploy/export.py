"""Writing a model in another format, and checking the files against it."""

from etils import epath

from siglip_jax.checkpoints.exports import Manifest
from siglip_jax.checkpoints.files import new_folder
from siglip_jax.checkpoints.formats import read_model
from siglip_jax.checkpoints.hf import export_hf
from siglip_jax.data.records import Source
from siglip_jax.deploy.agreement import Agreement, compare, trial_samples
from siglip_jax.errors import require
from siglip_jax.inference import Model, load
from siglip_jax.inference.extras import require_extra
from siglip_jax.inference.runtime import TOWERS


def export_model(
    model_name: epath.PathLike,
    format: str,
    out: epath.PathLike,
    *,
    calibration: Source | None = None,
) -> Agreement:
    """Write `out` as "hf", "stablehlo" or "onnx"; in int8 if there is a `calibration` source."""
    require(calibration is None, "int8 is not available yet")
    with new_folder(out) as folder:
        spec, weights = read_model(model_name)
        model = Model(spec, weights)
        if format == "hf":
            export_hf(spec, weights, folder)
        else:
            if format == "onnx":
                require_extra("onnx", "onnx", "onnxruntime")
                from siglip_jax.deploy.onnx_towers import write_tower
            else:
                require_extra("stablehlo", "flatbuffers")
                from siglip_jax.deploy.stablehlo import write_tower
            for tower in TOWERS:
                write_tower(folder, spec.config, weights, tower)
            spec.save(folder)
            Manifest(format, "float32", model.scale, model.bias, model.fingerprint).save(folder)
        agreement = compare(model, load(folder), trial_samples(spec), "float32")
        agreement.require_close()
    return agreement
