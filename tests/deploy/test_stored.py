"""Indexes and exports of every released format still open: see stored/README.md."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import siglip_jax
from tests.evaluation.fixtures import siglip

STORED = Path(__file__).with_name("stored")
MODEL = STORED / "model"
CAPTION = "a green square left of a white triangle"


@pytest.mark.parametrize("version", [1])
def test_a_stored_index_is_searched(version, tmp_path):
    index = shutil.copytree(STORED / f"index-{version}", tmp_path / "index")
    hits = json.loads(siglip("search", index, CAPTION, "--model", MODEL, "--json").out)
    assert len(hits) == 3
    assert hits[0]["text"] == CAPTION
    assert hits[0]["similarity"] == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("version", [1])
def test_a_stored_export_matches_its_model(version):
    export, model = siglip_jax.load(STORED / f"onnx-{version}"), siglip_jax.load(MODEL)
    pixels = np.random.default_rng(0).integers(256, size=(2, 16, 16, 3), dtype=np.uint8)
    np.testing.assert_allclose(export.embed_pixels(pixels), model.embed_pixels(pixels), atol=1e-5)
    np.testing.assert_allclose(
        export.embed_texts([CAPTION]), model.embed_texts([CAPTION]), atol=1e-5
    )
    assert (export.scale, export.bias) == pytest.approx((model.scale, model.bias))


@pytest.mark.parametrize("version", [1])
def test_a_stored_saved_model_is_its_model(version):
    saved, model = siglip_jax.load(STORED / f"saved-{version}"), siglip_jax.load(MODEL)
    assert saved.fingerprint == model.fingerprint
