"""A tiny untrained model, and small sources for it."""

import csv
import functools

import jax
import numpy as np
from PIL import Image

from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.data.images import ImageSpec
from siglip_jax.data.tokenizer import train_tokenizer
from siglip_jax.inference import Model
from siglip_jax.models.config import ImageTowerConfig, ModelConfig, TextTowerConfig
from siglip_jax.models.weights import weight_shapes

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
