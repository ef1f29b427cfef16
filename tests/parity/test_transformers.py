"""Live comparisons with transformers."""

import importlib.resources
import shutil
import subprocess
import sys

import numpy as np
import pytest

from siglip_jax import Model, load
from siglip_jax.checkpoints.formats import read_model
from siglip_jax.checkpoints.hf import export_hf
from siglip_jax.cli.main import main
from tests.checkpoints.small import small_model
from tests.inference.samples import SIGLIP, SIGLIP2, TEXTS, assert_same_patch_features
from tests.parity.peer import PEER_PYTHON, ask_about_released, ask_transformers

pytestmark = [
    pytest.mark.parity,
    pytest.mark.skipif(not PEER_PYTHON.exists(), reason="there is no .venv-peers"),
]


@pytest.fixture
def photos():
    folder = importlib.resources.files("skimage") / "data"
    return [folder / name for name in ("chelsea.png", "rocket.jpg")]


def assert_agree(model, photos, texts, theirs):
    assert model.spec.tokenizer(texts).tolist() == theirs["tokens"]
    error = np.abs(model.logits(photos, texts) - theirs["logits"]).max()
    print(f"largest logit difference: {error:.1e}")
    assert error < 2e-3


@pytest.mark.parametrize("name", [SIGLIP, SIGLIP2])
def test_released_logits_and_patch_features_on_photos(name, photos):
    model, theirs = load(name), ask_about_released(name, photos, TEXTS)
    assert_agree(model, photos, TEXTS, theirs)
    assert_same_patch_features(model.patch_features(photos), theirs["patch_features"])


def changed(name):
    spec, weights = read_model(name)
    rng = np.random.default_rng(0)
    for weight in weights.values():
        weight *= rng.normal(1, 0.02, weight.shape[-1:])
    return spec, weights


@pytest.mark.parametrize("name", [SIGLIP, SIGLIP2, "small"])
def test_transformers_opens_our_export(name, photos, tmp_path):
    spec, weights = small_model() if name == "small" else changed(name)
    export_hf(spec, weights, tmp_path / "export")
    # Raw text and no options: the exported processor has to do everything itself.
    texts = [*TEXTS[:-1], "text, not tokens: </s> <eos> <pad>"]
    theirs = ask_transformers(tmp_path / "export", photos[:1], texts)
    (tmp_path / "export/model.safetensors").unlink()  # pytest keeps old temporary folders
    assert_agree(Model(spec, weights), photos[:1], texts, theirs)


@pytest.mark.parametrize("rate", [0, 1e-4])
def test_a_real_step_on_the_released_model(rate, photos, tmp_path):
    """At rate 0 nothing changes. Otherwise the logits do, and transformers gives the new ones."""
    table, run, export = tmp_path / "pairs.csv", tmp_path / "run", tmp_path / "export"
    table.write_text(f"image,caption\n{photos[0]},a cat\n{photos[1]},a rocket\n")
    flags = f"--steps 1 --batch_size 2 --data.holdout 0 --optimizer.learning_rate {rate}".split()
    paths = f"--data.source={table}", f"--workdir={run}"
    # In a process of its own, since each of this one's eight devices would hold the model.
    train = sys.executable, "-m", "siglip_jax", "train", "finetune", "--init", SIGLIP
    subprocess.run([*train, *paths, *flags], check=True)
    model = load(run)
    change = np.abs(model.logits(photos, TEXTS) - load(SIGLIP).logits(photos, TEXTS)).max()
    if rate:
        assert change > 0.1
        assert main(["export", str(run), "--format", "hf", "--out", str(export)]) == 0
        assert_agree(model, photos, TEXTS, ask_transformers(export, photos, TEXTS))
    else:
        assert change == 0
        assert model.scale == pytest.approx(117.33, abs=0.005)
    shutil.rmtree(tmp_path)  # several GB
