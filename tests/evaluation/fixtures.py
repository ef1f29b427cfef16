"""A tiny untrained model, small sources for it, and a way to run commands."""

import contextlib
import csv
import functools
import io
import types
from unittest import mock

import jax
import numpy as np
from PIL import Image

from siglip_jax.checkpoints.hf import export_hf
from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.cli.main import main
from siglip_jax.data.images import ImageSpec
from siglip_jax.data.tokenizer import train_tokenizer
from siglip_jax.inference import Model
from siglip_jax.models.config import ImageTowerConfig, ModelConfig, TextTowerConfig
from siglip_jax.models.weights import weight_shapes
from siglip_jax.sharding import training_mesh
from siglip_jax.train.config.schema import TrainConfig
from siglip_jax.train.networks.mesh_model import MeshModel
from siglip_jax.train.state import place, with_shardings
from tests.train import small

CONFIG = ModelConfig(ImageTowerConfig(16, 8, 16, 1, 2, 32), TextTowerConfig(24, 300, 16, 1, 2, 32))


@functools.cache
def tiny_spec():
    tokenizer = train_tokenizer(["a photo of a caption number"] * 3, 300, CONFIG.text.length)
    return ModelSpec(CONFIG, ImageSpec(16), tokenizer)


def tiny_weights(seed=0):
    rng = np.random.default_rng(seed)
    return {
        name: np.float32(rng.normal(name.endswith("/scale"), 0.3, array.shape))
        for name, array in weight_shapes(CONFIG).items()
    }


def tiny_model(seed=0, change=lambda weight: weight):
    return Model(tiny_spec(), jax.tree.map(change, tiny_weights(seed)))


def sharded_model(fsdp):
    """`tiny_model` as a run holds it, on all devices of all hosts."""
    plan = small.plan(TrainConfig(steps=1), training_mesh(fsdp), CONFIG)
    weights = jax.tree.map(place, tiny_weights(), with_shardings(plan, weight_shapes(CONFIG)))
    return MeshModel(plan, tiny_spec(), weights)


def saved_model(folder, seed=0):
    export_hf(tiny_spec(), tiny_weights(seed), folder)
    return folder


def siglip(*arguments, status=0):
    """Run a command in this process, and return what it printed as `.out` and `.err`."""
    with (
        mock.patch("siglip_jax.inference.compilation_cache.enable_compilation_cache"),
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        assert main(list(map(str, arguments))) == status, err.getvalue()
    return types.SimpleNamespace(out=out.getvalue(), err=err.getvalue())


def write_picture(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(256, size=(2, 3, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((30, 20)).save(path)
    return path


def write_table(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("image", "caption"), *rows])
    return str(path)


def write_pairs(folder, pictures=24):
    """Two rows for each picture, then a copied picture, a repeated caption and a missing file."""
    for number in range(pictures):
        write_picture(folder / f"{number}.png", number)
    write_picture(folder / "copy.png", 0)
    rows = [(f"{n % pictures}.png", f"caption {n * 37}") for n in range(2 * pictures)]
    rows[3:3] = [("copy.png", "a copy"), ("5.png", "CAPTION  37"), ("missing.png", "lost")]
    return write_table(folder / "pairs.csv", rows), rows


def write_classes(folder, names, each=3):
    return [
        (write_picture(folder / name / f"{number}.png", 100 * label + number), label)
        for label, name in enumerate(names)
        for number in range(each)
    ]
