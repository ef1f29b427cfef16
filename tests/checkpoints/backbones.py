"""The pretrained single towers, and the inputs on which they are compared with transformers."""

import tempfile
from pathlib import Path

import jax
import numpy as np

from siglip_jax.checkpoints.backbones import open_image_backbone, open_text_backbone
from siglip_jax.data.images import ImageSpec, load_pixels
from siglip_jax.models.config import Compute
from siglip_jax.models.parameters import Scope, under
from siglip_jax.models.towers.base import build_tower
from tests.inference.samples import TEXTS, write_pictures

IMAGE_MODELS = ["microsoft/resnet-50", "google/vit-base-patch16-224", "facebook/dinov2-small"]
BERT = "google-bert/bert-base-uncased"
RECORDED = Path(__file__).with_name("backbone_features.json")
RECORDED_EVERY = 32  # of the features


def pixels():
    with tempfile.TemporaryDirectory() as folder:
        return np.stack([load_pixels(path, ImageSpec(224)) for path in write_pictures(folder)])


def our_features(name):
    """What the head reads, through a head that is the identity."""
    if name == BERT:
        backbone = open_text_backbone(name, 64)
        inputs = backbone.tokenizer(TEXTS)
    else:
        backbone, inputs = open_image_backbone(name, 224, 256), pixels()
    config, width = backbone.config, backbone.config.width
    head = {"head/kernel": np.eye(width, dtype="f4"), "head/bias": np.zeros(width, "f4")}
    weights = Scope(under(config.side, backbone.read_weights()) | head)
    tower = build_tower(weights, config, Compute(), width)
    return np.asarray(jax.jit(type(tower).__call__)(tower, inputs))
