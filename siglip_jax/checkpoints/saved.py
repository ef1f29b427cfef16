"""The folder that `Model.save` writes.

It is one safetensors file, whose metadata holds the spec and the tokenizer. So a new model
replaces an old one in a single step, on a disk and in a bucket.
"""

import json
from collections.abc import Mapping

import numpy as np
import safetensors.numpy
import tokenizers

from siglip_jax.checkpoints.files import check_version, parsing
from siglip_jax.checkpoints.foreign import Checkpoint
from siglip_jax.checkpoints.naming import Naming
from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.checkpoints.tensors import open_safetensors, read_header
from siglip_jax.documents import parse_json
from siglip_jax.errors import require
from siglip_jax.models.weights import weight_shapes
from siglip_jax.storage import Path, PathLike
from siglip_jax.storage.ownership import FileKind, check_empty
from siglip_jax.storage.writing import write_output

FILE_NAME = "siglip_jax.safetensors"
FORMAT_VERSION = 1
SECTION = "siglip_jax"  # the only key of the metadata, since several would come in any order
SAVED_MODEL = FileKind("a saved model", [f'"__metadata__":{{"{SECTION}":'])


def is_saved(folder: PathLike) -> bool:
    return Path(folder, FILE_NAME).exists()


def save_model(folder: PathLike, spec: ModelSpec, weights: Mapping[str, np.ndarray]) -> None:
    require(
        not Path(folder, "run.json").exists(),
        f"{folder} is a run folder; save the model in a new or empty one",
    )
    if not is_saved(folder):
        check_empty(folder)
    described = {
        "format_version": FORMAT_VERSION,
        "model": spec.describe(),
        "tokenizer": spec.tokenizer.backend.to_str(),
    }
    content = safetensors.numpy.save(dict(weights), {SECTION: json.dumps(described)})
    write_output(Path(folder, FILE_NAME), SAVED_MODEL, content)


def open_saved(folder: Path) -> Checkpoint:
    with parsing(path := folder / FILE_NAME):
        stored = parse_json(read_header(path)[0]["__metadata__"][SECTION], str(path))
        check_version(path, stored, FORMAT_VERSION)
        tokenizer = tokenizers.Tokenizer.from_str(stored["tokenizer"])
        spec = ModelSpec.from_description(stored["model"], tokenizer, path)
    our_own = Naming({name: name for name in weight_shapes(spec.config)}, torch=False)
    return Checkpoint(spec, our_own, lambda: open_safetensors(path))
