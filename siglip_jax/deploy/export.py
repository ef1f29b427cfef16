"""Writing a model in another format, and checking the files against it."""

import hashlib
import logging
from collections.abc import Mapping
from typing import Any

from siglip_jax.checkpoints.exports import Manifest
from siglip_jax.checkpoints.formats import read_model
from siglip_jax.checkpoints.hf import export_hf
from siglip_jax.data.records import Source
from siglip_jax.data.sources import SourceSpec, open_source
from siglip_jax.deploy import stablehlo
from siglip_jax.deploy.agreement import Agreement, Samples, compare, trial_samples
from siglip_jax.deploy.calibration import split_samples
from siglip_jax.deploy.output_folder import output_folder
from siglip_jax.errors import UserError, require
from siglip_jax.inference import Model, load
from siglip_jax.inference.extras import require_extra
from siglip_jax.inference.runtime import TOWERS
from siglip_jax.storage import Path, PathLike

log = logging.getLogger(__name__)

MODULES = {"hf": (), "stablehlo": ("flatbuffers",), "onnx": ("onnx", "onnxruntime")}  # by extra
WHY_NO_INT8 = {
    "hf": "transformers' SigLIP has no integer layers",
    "stablehlo": "XLA's integer products are not faster than float32 on every supported JAX",
}


def export_model(
    model: Model | PathLike,
    format: str,
    out: PathLike,
    *,
    calibration: SourceSpec | None = None,
) -> Agreement:
    """Write `out` as "hf", "stablehlo" or "onnx"; in int8 if there is a `calibration` source.

    `model` is a `Model`, as it is now, or a MODEL; `calibration` a `Source`, a SOURCE or a dataset.
    The folder appears only once its files have been loaded and found to agree with the model.
    """
    require(format in MODULES, f"the format is {format!r}; choose one of {', '.join(MODULES)}")
    if calibration is not None and format in WHY_NO_INT8:
        raise UserError(f"{format} has no int8 export, as {WHY_NO_INT8[format]}; use onnx")
    require_extra(format, *MODULES[format])
    if not isinstance(calibration, Source | None):
        calibration = open_source(calibration)
    with output_folder(out) as folder:
        spec, weights = (
            (model.spec, model.weights) if isinstance(model, Model) else read_model(model)
        )
        model = Model(spec, weights)  # in float32, whatever it was
        if calibration is None:
            precision, trial = "float32", trial_samples(spec)
            _write_float(folder, model, weights, format)
        else:
            precision, (samples, trial) = "int8", split_samples(calibration, spec)
            _write_int8(folder, model, weights, samples)
        log.info("Checking the export against the model")
        agreement = compare(model, load(folder), trial, precision)
        agreement.require_close()
    return agreement


def _write_float(folder: Path, model: Model, weights: Mapping[str, Any], format: str) -> None:
    if format == "hf":
        export_hf(model.spec, weights, folder)
        return
    for tower in TOWERS:
        if format == "onnx":
            from siglip_jax.deploy.onnx_towers import write_tower

            write_tower(folder, model.spec.config, weights, tower)
        else:
            stablehlo.write_tower(folder, model.spec.config, weights, tower)
    model.spec.save(folder)
    # It embeds as the model does, so each may search an index that the other made.
    Manifest(format, "float32", model.scale, model.bias, model.fingerprint).save(folder)


def _write_int8(folder: Path, model: Model, weights: Mapping[str, Any], samples: Samples) -> None:
    from siglip_jax.deploy.onnx_int8 import write_int8_tower

    inputs = {"image": samples.pixels, "text": model.spec.tokenizer(samples.texts)}
    for tower in TOWERS:
        log.info("Calibrating the %s tower on %d samples", tower, len(inputs[tower]))
        write_int8_tower(folder, model.spec.config, weights, tower, inputs[tower])
    model.spec.save(folder)
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        digest.update(path.read_bytes())
    Manifest("onnx", "int8", model.scale, model.bias, digest.hexdigest()).save(folder)
