import json
import os
import subprocess
import sys

import numpy as np
import pytest

from siglip_jax import Model
from siglip_jax.checkpoints.hf import export_hf
from tests.checkpoints.small import small_model
from tests.inference.samples import write_pictures


@pytest.fixture
def classify(tmp_path):
    """Runs the command in a process of its own, as it changes JAX's cache settings."""
    export_hf(*small_model(), tmp_path / "model")
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}

    def run(*arguments, **variables):
        command = [sys.executable, "-m", "siglip_jax", "classify", tmp_path / "model", *arguments]
        env = environment | {"XDG_CACHE_HOME": str(tmp_path / "cache")} | variables
        return subprocess.run(command, env=env, capture_output=True, text=True)

    return run


def test_json_holds_both_probabilities(classify, tmp_path):
    pictures = write_pictures(tmp_path)
    done = classify(*pictures, "--labels", "cat", "cup", "cat", "--template", "a {}", "--json")
    logits = Model(*small_model()).logits(pictures, ["a cat", "a cup"])
    for result, picture, row in zip(json.loads(done.stdout), pictures, logits, strict=True):
        assert result["image"] == str(picture)
        assert result["labels"] == [
            {
                "label": ["cat", "cup"][index],
                "logit": pytest.approx(row[index], abs=1e-5),
                "sigmoid": pytest.approx(1 / (1 + np.exp(-row[index])), abs=1e-5),
                "softmax": pytest.approx(np.exp(row[index]) / np.exp(row).sum(), abs=1e-5),
            }
            for index in np.argsort(-row)
        ]
    assert any((tmp_path / "cache/siglip_jax/xla").iterdir())


def test_table_keeps_labels_as_text_and_a_users_own_cache_is_respected(classify, tmp_path):
    arguments = write_pictures(tmp_path)[0], "--labels", "[red]\x1b[2J"
    done = classify(*arguments, JAX_COMPILATION_CACHE_DIR=str(tmp_path / "own"))
    assert "100.00%  [red]" in done.stdout
    assert "\x1b" not in done.stdout
    assert not (tmp_path / "cache").exists()


def test_a_missing_image_is_one_line(classify, tmp_path):
    done = classify(tmp_path / "typo.png", "--labels", "cat")
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert "typo.png" in line
