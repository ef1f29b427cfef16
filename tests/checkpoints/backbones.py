"""The pretrained single towers, and the inputs on which they are compared with transformers."""

import tempfile
from pathlib import Path

import jax
import numpy as np

from siglip_jax.checkpoints.backbones import open_image_backbone, open_text_backbone
from siglip_jax.data.images import ImageSpec, load_pixels
from siglip_jax.models.config import Compute
from siglip_jax.models.layers import under
from siglip_jax.models.siglip import IMAGE_TOWERS, TEXT_TOWERS
from tests.inference.samples import TEXTS, write_pictures

IMAGE_MODELS = ["microsoft/resnet-50", "google/vit-base-patch16-224", "facebook/dinov2-small"]
BERT = "google-bert/bert-base-uncased"
RECORDED = Path(__file__).with_name("backbone_features.json")
RECORDED_EVERY = 32  # of the features


def pixels():
    with tempfile.TemporaryDirectory() as folder:
        return np.stack([load_pixels(path, ImageSpec(224)) for path in write_pictures(folder)])


def our_features(name):
    if name == BERT:
        backbone = open_text_backbone(name, 64)
        side, towers, inputs = "text", TEXT_TOWERS, backbone.tokenizer(TEXTS)
    else:
        backbone = open_image_backbone(name, 224, 256)
        side, towers, inputs = "image", IMAGE_TOWERS, pixels()
    weights = under(side, backbone.read_weights()) | {"head/kernel": 0.0, "head/bias": 0.0}
    tower = towers[backbone.config.kind](weights, backbone.config, Compute())
    features = jax.jit(type(tower).features)(tower, inputs)
    return np.asarray(features[0] if backbone.config.kind == "resnet" else features)
