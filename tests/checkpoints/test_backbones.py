"""Real weights, against features that `tests.parity.record` took from transformers."""

import json

import numpy as np
import pytest

from siglip_jax.checkpoints.backbones import open_image_backbone, open_text_backbone
from siglip_jax.errors import UserError
from tests.checkpoints.backbones import BERT, IMAGE_MODELS, RECORDED, RECORDED_EVERY, our_features


@pytest.mark.parametrize("name", [*IMAGE_MODELS, BERT])
def test_features_match_transformers(name):
    expected = json.loads(RECORDED.read_text())[name]
    np.testing.assert_allclose(our_features(name)[:, ::RECORDED_EVERY], expected, rtol=0, atol=1e-4)


def test_the_wrong_kind_of_model_is_named():
    with pytest.raises(UserError, match="is a 'bert' model, but this tower takes resnet"):
        open_image_backbone(BERT, 224, 256)
    with pytest.raises(UserError, match="at most 512 tokens"):
        open_text_backbone(BERT, 513)
