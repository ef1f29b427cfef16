"""A small model with a tokenizer of our own training."""

from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.data.images import ImageSpec
from siglip_jax.data.tokenizer import train_tokenizer
from tests.models.reference import ODD, random_weights

CAPTIONS = ["a red circle", "a photo of two cats", "a cup of coffee", "a photo of a red cat"]


def small_model(seed=0):
    tokenizer = train_tokenizer(CAPTIONS, ODD.text.vocab_size, ODD.text.length)
    spec = ModelSpec(ODD, ImageSpec(ODD.image.size, "bicubic"), tokenizer)
    return spec, random_weights(ODD, seed)
