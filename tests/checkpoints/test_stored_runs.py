"""A run folder of each released format version still loads, and still resumes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import siglip_jax
from siglip_jax.data.sources import open_source
from siglip_jax.evaluation.evaluate import evaluate
from siglip_jax.train.config_file import load_config
from siglip_jax.train.metrics import read_rows
from siglip_jax.train.trainer import train

RUNS = sorted(Path(__file__).with_name("stored_runs").iterdir())


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)
def test_it_scores_as_it_did(run):
    scores = evaluate(siglip_jax.load(run), open_source("scenes:test"), samples=False).scores
    assert scores == pytest.approx(json.loads((run / "eval.json").read_text()), abs=1 / 200)


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)
def test_it_resumes(run, tmp_path):
    copy, rows = shutil.copytree(run, tmp_path / "run"), read_rows(run / "metrics.jsonl")
    train(load_config(copy / "config.yaml", {"steps": rows[-1]["step"] + 1}), copy)
    *kept, new = read_rows(copy / "metrics.jsonl")
    assert kept == rows
    np.testing.assert_allclose(new["weight_norm"], rows[-1]["weight_norm"], rtol=1e-3)
