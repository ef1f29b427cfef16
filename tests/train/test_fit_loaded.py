"""`fit` with a loaded model, and hard negatives."""

import numpy as np
import pytest

import siglip_jax
from siglip_jax import fit
from siglip_jax.cli.main import main
from siglip_jax.data.sources import open_source
from siglip_jax.errors import UserError
from siglip_jax.evaluation.evaluate import evaluate
from siglip_jax.models.config import IMAGE_KINDS
from siglip_jax.train.objectives import Distillation
from tests.train import small

pytestmark = [pytest.mark.xdist_group("fit_loaded"), pytest.mark.usefixtures("two_devices")]
STORED = "tests/checkpoints/stored_runs/version-4"
RECORDS = open_source("scenes").take(range(24))
PAIRS = [{"image": record.read(), "text": record.texts[0]} for record in RECORDS]
QUICK = {"compute": {"peak_tflops": 1.0}, "log_every": 1}


def test_it_is_trained_in_place_at_a_fine_tunes_rate_and_can_be_saved(tmp_path):
    model, run = siglip_jax.load(STORED), tmp_path / "run"
    module, before = model.module, model.weights
    result = fit(model, PAIRS, run, steps=2, lora_rank=2, **QUICK)
    first = small.rows(run)[0]
    assert (first["learning_rate"], first["batch_size"]) == (pytest.approx(1e-5), 24)
    assert first["bias"] == before["bias"] != model.bias
    assert result.scores_before["images"] == 24
    assert model.module is module
    model.save(tmp_path / "saved")
    assert siglip_jax.load(tmp_path / "saved").fingerprint == model.fingerprint
    assert siglip_jax.load(run).fingerprint == model.fingerprint

    with pytest.raises(UserError, match="not a run folder"):
        fit(model, PAIRS, tmp_path / "saved", steps=2)
    assert evaluate(tmp_path / "saved", PAIRS).scores | {"held_out": False} == result.scores

    changed = siglip_jax.load(STORED)
    changed.module.bias[...] += 1
    with pytest.raises(UserError, match="its model has been replaced"):
        fit(changed, PAIRS, run, steps=2, lora_rank=2, **QUICK)
    assert fit(model, PAIRS, run, steps=2, lora_rank=2, **QUICK) == result


@pytest.mark.parametrize("match_repeats", [True, False])
def test_hard_negatives_are_further_columns_of_the_logits(tmp_path, match_repeats):
    """Some pictures have none, and one's negative is another's caption."""
    model, captions = siglip_jax.load(STORED), [pair["text"] for pair in PAIRS[:8]]
    negatives = [[captions[1]], [], *([f"two {n}", f"three {n}"] for n in range(6))]
    data = [pair | {"wrong": own} for pair, own in zip(PAIRS, negatives, strict=False)]
    texts = captions + [text for own in negatives for text in own]
    cosines = model.embed_images([pair["image"] for pair in data]) @ model.embed_texts(texts).T
    match = np.equal.outer(captions, texts) if match_repeats else np.eye(8, len(texts), dtype=bool)
    bias = np.log(match.sum() / (~match).sum())
    expected = np.logaddexp(0, np.where(match, -1, 1) * (model.scale * cosines + bias)).sum() / 8

    section = {"source": data, "negative_column": "wrong", "negatives_per_picture": 2}
    loss = {"match_repeats": match_repeats, "bias": "prior"}
    objective = ["sigmoid", Distillation(STORED)] if match_repeats else None
    fit(
        model,
        section,
        tmp_path,
        steps=1,
        loss=loss,
        objective=objective,
        micro_batch_size=4,
        **QUICK,
    )
    (row,) = small.rows(tmp_path)
    assert row["bias"] == pytest.approx(bias, abs=1e-5)
    assert row.get("sigmoid_loss", row["loss"]) == pytest.approx(expected, rel=5e-3)


def test_the_command_picks_a_run_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in 0, 1, 0:
        assert (
            main(["train", "quickstart", *small.flags({"steps": 1, "seed": seed, "eval_limit": 8})])
            == 0
        )
    assert sorted(path.name for path in tmp_path.glob("runs/*")) == ["quickstart", "quickstart-2"]


def test_a_config_trains_and_resumes_a_new_kind_of_tower(tmp_path):
    model = {"preset": "tests/train/rows_tower.py:MODEL", "tokenizer": STORED}
    try:
        for steps in 1, 2:
            fit(model, PAIRS, tmp_path, steps=steps, optimizer="adamw", **QUICK)
        assert siglip_jax.load(tmp_path).patch_features([PAIRS[0]["image"]]).shape == (1, 8, 5)
    finally:
        IMAGE_KINDS.pop("lines", None)
    assert small.rows(tmp_path)[1]["loss"] < small.rows(tmp_path)[0]["loss"]
