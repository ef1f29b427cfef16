"""A run folder of each released format version still loads, and still resumes."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import siglip_jax
from siglip_jax.checkpoints.runs import read_run
from siglip_jax.data.sources import open_splits
from siglip_jax.errors import UserError
from siglip_jax.evaluation.evaluate import evaluate
from siglip_jax.train.config_file import load_config, to_yaml
from siglip_jax.train.folder.folder import RunFolder
from siglip_jax.train.folder.resuming import as_begun
from siglip_jax.train.trainer import train
from tests.train import small

RUNS = sorted(Path(__file__).with_name("stored_runs").iterdir())


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)
def test_it_scores_as_it_did(run):
    _, held_out = open_splits(load_config(run / "config.yaml").data)
    scores = evaluate(siglip_jax.load(run), held_out, samples=False).scores
    assert scores == pytest.approx(json.loads((run / "eval.json").read_text()), abs=1 / 200)


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)
def test_it_resumes(run, tmp_path):
    copy, rows = shutil.copytree(run, tmp_path / "run"), RunFolder(run).rows()
    train(load_config(copy / "config.yaml", {"steps": rows[-1]["step"] + 1}), copy)
    *kept, new = RunFolder(copy).rows()
    assert kept == rows
    np.testing.assert_allclose(new["weight_norm"], rows[-1]["weight_norm"], rtol=1e-3)
    assert small.scores(copy)["images"] == small.scores(run)["images"]
    assert "held_out" not in small.scores(copy)


def test_a_version_1_run_keeps_what_the_papers_configs_gave_it(tmp_path):
    paper = load_config("siglip_b16")
    changed = {
        "model.tokenizer": paper.model.tokenizer,
        "data.holdout": paper.data.holdout,
        "data.shuffle_buffer": paper.data.shuffle_buffer,
        "steps": 61,
    }
    old, new = (shutil.copytree(run, tmp_path / run.name) for run in RUNS[:2])
    begun = load_config(old / "config.yaml", {"steps": 61})
    train(load_config(old / "config.yaml", changed), old)
    assert load_config(old / "config.yaml") == begun
    with pytest.raises(UserError, match=r"model\.tokenizer was None"):
        train(load_config(new / "config.yaml", changed), new)


def test_a_version_2_run_keeps_the_holdout_that_finetune_gave_it(tmp_path):
    copy = shutil.copytree(RUNS[1], tmp_path / "run")
    (copy / "config.yaml").write_text(
        to_yaml(load_config(copy / "config.yaml", {"data.holdout": 0.1}))
    )
    wanted = dataclasses.replace(load_config("finetune", {"init": "any"}).data, source="scenes")
    config = dataclasses.replace(load_config(copy / "config.yaml"), data=wanted)
    assert as_begun(RunFolder(copy), config) == load_config(copy / "config.yaml") != config


def test_version_1_checkpoints_from_a_folder_with_brackets_open(tmp_path):
    """They lack the files that join the hosts' parts."""
    copy = shutil.copytree(RUNS[0], tmp_path / "Thesis [2026]")
    for item in copy.glob("checkpoints/60/[wt]*"):
        shutil.rmtree(item / "d")
        (item / "manifest.ocdbt").unlink()
    small.assert_same_weights(read_run(copy)[1], read_run(RUNS[0])[1])
    assert train(load_config(copy / "config.yaml", {"steps": 61}), copy).step == 61
