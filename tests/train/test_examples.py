"""The examples of `fit`, as they are, on two devices."""

import ast
import csv
import re
import runpy
import sys
from pathlib import Path

import pytest

import siglip_jax
from siglip_jax.cli.main import main
from siglip_jax.data.sources import open_source
from tests.train import small

pytestmark = [pytest.mark.xdist_group("fit_loaded"), pytest.mark.usefixtures("two_devices")]
STORED = "tests/checkpoints/stored_runs/version-4"


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *arguments):
        """The numbers that it prints."""
        path = Path("examples", f"{name}.py")
        assert len(path.read_text().splitlines()) < 40
        imports = [
            n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)
        ]
        assert {node.module for node in imports} <= {"flax", "siglip_jax.losses"}
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(path), run_name="__main__")
        return list(map(float, re.findall(r" ([\d.]+)\b", capsys.readouterr().out)))

    return run


def test_own_module(example, tmp_path):
    assert example("own_module", tmp_path)[0] > 0.9


def test_early_stopping(example, tmp_path):
    step, recall = example("early_stopping", tmp_path)
    *earlier, last = (row.get("eval/image_to_text_r5", 0) for row in small.rows(tmp_path))
    assert max(earlier) < 0.5 <= last == pytest.approx(recall, abs=0.01)
    assert step == small.rows(tmp_path)[-1]["step"] < 1000


def test_hugging_face_dataset(example, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    records = open_source("scenes").take(range(40))
    columns = {"image": [r.read() for r in records], "text": [r.texts[0] for r in records]}
    dataset = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    dataset.to_parquet(tmp_path / "dataset/train.parquet")
    assert len(example("hugging_face_dataset", STORED, tmp_path / "dataset", tmp_path)) == 2
    assert (small.scores(tmp_path / "run")["images"], small.rows(tmp_path / "run")[-1]["step"]) == (
        8,
        4,
    )
    saved, run, start = (siglip_jax.load(m) for m in (tmp_path / "model", tmp_path / "run", STORED))
    assert saved.fingerprint == run.fingerprint != start.fingerprint


def test_a_new_pair_loss_trains(example, tmp_path):
    assert example("pair_loss", tmp_path)[0] > 0.3  # By chance it would be 0.02.


def test_a_new_pair_loss_is_ablated(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    flags = small.flags({"steps": 2, "loss.bias": -1, "loss.scale": 1e-6, "eval_limit": 8})
    assert main(["ablate", "examples/pair_loss.yaml", f"--workdir={tmp_path}", *flags]) == 0
    with open(tmp_path / "results.csv") as file:
        first = {row["variant"]: float(row["first_loss"]) for row in csv.DictReader(file)}
    # Every logit is −1: the hinge is 4 for the match, and 0 for the 15 others.
    assert first == pytest.approx({"sigmoid": 1.3133 + 15 * 0.3133, "squared hinge": 4}, abs=1e-2)
