"""A stored reference: a sample's embeddings, and which model made them."""

import dataclasses

import numpy as np
import safetensors.numpy

from siglip_jax.checkpoints.files import parsing, read_versioned, write_json
from siglip_jax.deploy.drift.sample import MIN_PAIRS, Sample
from siglip_jax.errors import require
from siglip_jax.storage import Path, PathLike

FORMAT_VERSION = 1
HEADER, ARRAYS = "reference.json", "sample.safetensors"


@dataclasses.dataclass(frozen=True)
class Reference:
    model: str  # a name that opens it from any working directory
    fingerprint: str
    source: str
    sample: Sample


def write_reference(folder: Path, reference: Reference) -> None:
    header = vars(reference).copy()
    (folder / ARRAYS).write_bytes(safetensors.numpy.save(vars(header.pop("sample"))))
    write_json(folder / HEADER, {"format_version": FORMAT_VERSION, **header})


def read_reference(folder: PathLike) -> Reference:
    folder = Path(folder)
    require(
        (folder / HEADER).exists() and (folder / ARRAYS).exists(),
        f"{folder} holds no drift reference; make one with `siglip drift fit`",
    )
    header = read_versioned(folder / HEADER, FORMAT_VERSION)
    with parsing(folder / HEADER):
        names = {key: str(header[key]) for key in ("model", "fingerprint", "source")}
    with parsing(folder / ARRAYS):
        arrays = safetensors.numpy.load((folder / ARRAYS).read_bytes())
        sample = Sample(**arrays)
        one_length = {len(array) for array in arrays.values()} == {len(sample)}
        if not (one_length and len(sample) >= MIN_PAIRS and np.isfinite(sample.cosines()).all()):
            raise ValueError("these are not the embeddings of a sample")
    return Reference(**names, sample=sample)
