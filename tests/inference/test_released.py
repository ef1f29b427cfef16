"""Real weights against what transformers gave, as recorded by tests/parity/record.py."""

import json

import numpy as np
import pytest

import siglip_jax
from tests.inference.samples import (
    RECORDED,
    RECORDED_PART,
    SIGLIP,
    SIGLIP2,
    TEXTS,
    assert_same_patch_features,
    write_pictures,
)


@pytest.mark.parametrize(("name", "scale"), [(SIGLIP, 117.33), (SIGLIP2, 112.67)])
def test_tokens_logits_and_patch_features_match_transformers(name, scale, tmp_path):
    recorded = json.loads(RECORDED.read_text())[name]
    model = siglip_jax.load(name)
    assert model.scale == pytest.approx(scale, abs=0.01)
    assert model.spec.tokenizer(TEXTS).tolist() == recorded["tokens"]
    logits = model.logits(pictures := write_pictures(tmp_path), TEXTS)
    np.testing.assert_allclose(logits, recorded["logits"], atol=2e-3, rtol=0)
    features = model.patch_features(pictures)[RECORDED_PART]
    assert_same_patch_features(features, recorded["patch_features"])
