"""Real weights: against what tests/parity/record.py took from transformers, and exported."""

import functools
import json
import shutil

import numpy as np
import pytest

import siglip_jax
from siglip_jax.deploy.export import export_model
from tests.inference.samples import (
    RECORDED,
    RECORDED_PART,
    SIGLIP,
    SIGLIP2,
    TEXTS,
    assert_same_patch_features,
    write_pictures,
)
from tests.inference.without import run_without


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


@pytest.mark.parametrize("format", ["onnx", "stablehlo"])
def test_an_export_matches_without_this_package(format, tmp_path):
    pictures, texts = write_pictures(tmp_path), [TEXTS[1], TEXTS[3], TEXTS[5] + " </s>"]
    pictures.append(pictures[0])  # three of each, for which the export's check has compiled
    export_model(SIGLIP, format, tmp_path / "export")
    arguments = tmp_path / "export", "--images", *pictures, "--texts", *texts
    found = run_without("siglip_jax", "examples/use_export.py", *arguments)
    shutil.rmtree(tmp_path / "export")  # pytest keeps old temporary folders
    encoded = tuple(picture.read_bytes() for picture in pictures)
    for name, expected in released_results(encoded, tuple(texts)).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-4, rtol=0)


@functools.cache
def released_results(pictures, texts):
    model = siglip_jax.load(SIGLIP)
    images, texts = model.embed_images(pictures), model.embed_texts(texts)
    logits = model.scale * (images @ texts.T) + model.bias
    return {"images": images, "texts": texts, "logits": logits}
