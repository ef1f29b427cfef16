"""Whole runs, in this process, on eight devices."""

import dataclasses
import json
import math
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

import siglip_jax
from siglip_jax.checkpoints.runs import latest_step, read_run
from siglip_jax.cli.main import main
from siglip_jax.data import crops
from siglip_jax.errors import UserError
from siglip_jax.storage.lock import sole_writer
from siglip_jax.train.config_file import load_config
from siglip_jax.train.trainer import train
from tests.train import small

pytestmark = pytest.mark.xdist_group("runs")


@pytest.fixture(scope="module")
def settings(table):
    return {"data.source": table, "data.holdout": 0.2, "eval_every": 4, "profile_steps": 1}


@pytest.fixture(scope="module")
def finished(tmp_path_factory, settings):
    folder = tmp_path_factory.mktemp("finished")
    assert main(["train", "quickstart", "--workdir", str(folder), *small.flags(settings)]) == 0
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def test_what_a_run_folder_holds(finished):
    rows = small.rows(finished)
    assert [row["step"] for row in rows] == list(range(1, 11))
    assert [row["step"] for row in rows if "eval/image_to_text_r1" in row] == [4, 8]
    assert rows[-1]["skipped_pairs"] in (3, 4)  # the corrupt picture, once an epoch
    assert small.scores(finished)["images"] == 12
    assert "<svg" in (finished / "report.html").read_text()
    assert list(finished.glob("tensorboard/plugins/profile/*/*.xplane.pb"))

    (path,) = finished.glob("tensorboard/events.out.tfevents.*")
    content, logged = path.read_bytes(), []
    while content:
        (size,) = struct.unpack("<Q", content[:8])
        event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
        logged += [(event.step, v.simple_value) for v in event.summary.value if v.tag == "loss"]
    assert logged == [(row["step"], row["loss"]) for row in rows]


def test_the_bias_starts_calibrated(finished):
    assert small.rows(finished)[0]["gradient_balance"] == pytest.approx(1, abs=2e-3)


def test_the_same_command_again_changes_nothing(finished, settings):
    before = snapshot(finished)
    assert train(small.config(settings), finished).scores == small.scores(finished)
    assert snapshot(finished) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0, now 1"),
        ({"optimizer.learning_rate": 1.0}, "optimizer.learning_rate was"),
        ({"data.source": "scenes:test"}, "training pairs were different"),
        ({"steps": 5}, "already made 10 steps"),
        ({"batch_size": 8}, "batch_size was 16, now 8"),
        ({"eval_limit": 3}, "eval_limit was None"),
    ],
)
def test_a_different_run_is_refused(finished, settings, change, message):
    before = snapshot(finished)
    with pytest.raises(UserError, match=f"different run.*{message}"):
        train(small.config(settings | change), finished)
    assert snapshot(finished) == before


def test_a_damaged_checkpoint_is_trained_again(copy, settings):
    longer = small.config(settings, steps=12)
    train(longer, copy)
    rows, weights = small.rows(copy), read_run(copy)[1]
    shutil.rmtree(copy / "checkpoints/12/weights/ocdbt.process_0")
    with pytest.raises(UserError, match=r"12 is damaged.*resumes from the checkpoint before"):
        siglip_jax.load(copy)
    train(longer, copy)
    assert small.rows(copy) == rows
    small.assert_same_weights(read_run(copy)[1], weights)


def test_a_folder_with_the_users_own_files_is_refused(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match=r"overwrite its config\.yaml"):
        train(small.config(), tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_a_folder_in_use_is_refused(tmp_path):
    with sole_writer(tmp_path), pytest.raises(UserError, match="another trainer"):
        train(small.config(), tmp_path)


def test_resuming_at_another_batch_size_shifts_the_bias(copy, settings):
    bias = float(read_run(copy)[1]["bias"])
    with pytest.raises(UserError, match="length with --steps"):
        train(small.config(settings, steps=None, epochs=9, batch_size=8), copy)
    train(small.config(settings, steps=11, batch_size=8), copy)
    rows = small.rows(copy)
    assert [row["step"] for row in rows] == list(range(1, 12))
    assert rows[-1]["bias"] == pytest.approx(bias + math.log(15 / 7))


@pytest.mark.parametrize(
    ("match_repeats", "priors"), [(False, [-math.log(15), -math.log(31)]), (True, [0, 0])]
)
def test_a_ramp_follows_the_measured_prior(tmp_path, table, match_repeats, priors):
    """With two captions in all, half of all pairs match at any batch size."""
    lines = [f"{Path(table).parent / f'{n}.bmp'},{'ab'[n % 2]}" for n in range(8, 56)]
    (tmp_path / "two.csv").write_text("\n".join(["image,caption", *lines]))
    changes = {
        "data.source": str(tmp_path / "two.csv"),
        "loss.bias": "prior",
        "loss.match_repeats": match_repeats,
        "optimizer.learning_rate": 0.0,
    }
    outcome = train(
        small.config(changes, steps=2, batch_size=32, batch_ramp={1: 16}), tmp_path / "run"
    )
    rows = small.rows(tmp_path / "run")
    assert [row["batch_size"] for row in rows] == [16, 32]
    assert [row["bias"] for row in rows] == pytest.approx(
        priors, abs=0.3 if match_repeats else 1e-5
    )
    assert outcome.scores["held_out"] is False


def test_a_diverging_run_stops_and_saves_nothing_bad(tmp_path):
    config = small.config({"optimizer.learning_rate": 1e30}, steps=100, checkpoint_every=20)
    with pytest.raises(UserError, match="steps 1 to 30 were all non-finite"):
        train(config, tmp_path)
    assert latest_step(tmp_path) == 20
    assert all(np.abs(array).max() < 100 for array in read_run(tmp_path)[1].values())
    assert small.rows(tmp_path)[-1]["weight_norm"] is None


def test_a_softmax_run_stores_a_calibrated_bias(tmp_path, finished, settings):
    changes = {"loss.kind": "softmax", "loss.focal_gamma": 2.0, "init": str(finished), "steps": 2}
    train(small.config(settings | changes | {"loss.scale": 0.01}), tmp_path)
    assert siglip_jax.load(tmp_path).bias == pytest.approx(-math.log(15), abs=0.15)


def changed_weights(before, after):
    before, after = read_run(before)[1], read_run(after)[1]
    assert before.keys() == after.keys()
    return {name for name in before if not np.array_equal(before[name], after[name])}


def finetune(folder, model, table, *flags, config="finetune"):
    common = ["--init", str(model), "--data.source", table, "--batch_size", "16"]
    assert main(["train", config, "--workdir", str(folder), *common, *flags]) == 0
    return folder


def test_finetuning_at_rate_zero_keeps_the_model(tmp_path, finished, table, capsys):
    finetune(tmp_path, finished, table, "--optimizer.learning_rate", "0", "--epochs", "0.5")
    assert latest_step(tmp_path) == 2
    assert not changed_weights(finished, tmp_path)
    assert json.loads((tmp_path / "eval_before.json").read_text()) == small.scores(tmp_path)
    assert " -> " in capsys.readouterr().out
    longer = dataclasses.replace(load_config(tmp_path / "config.yaml"), steps=3, eval_limit=2)
    with pytest.raises(UserError, match="eval_limit was None"):  # it would spoil the comparison
        train(longer, tmp_path)


def test_lora_changes_only_layer_kernels_and_by_a_low_rank(tmp_path, finished, table):
    flags = "--steps", "3", "--lora_rank", "2", "--optimizer.learning_rate", "0.01"
    finetune(tmp_path, finished, table, *flags, config="finetune_lora")
    before, after = read_run(finished)[1], read_run(tmp_path)[1]
    kernels = {name for name in before if "/layers/" in name and name.endswith("/kernel")}
    assert changed_weights(finished, tmp_path) == kernels | {"log_scale", "bias"}
    ranks = [np.linalg.matrix_rank((after[name] - before[name])[0], tol=1e-6) for name in kernels]
    assert max(ranks) == 2


def test_cached_lit_trains_as_uncached_lit_does(tmp_path, finished, table, monkeypatch):
    monkeypatch.setattr(crops, "simd", None)  # The cache is filled with Pillow's rounding.
    lit = {"config": "finetune_lit"}
    cached = finetune(tmp_path / "cached", finished, table, "--steps=5", **lit)
    uncached = "--steps=5", "--cache_images=false", "--data.workers=0"
    plain = finetune(tmp_path / "plain", finished, table, *uncached, **lit)
    assert (cached / "image_cache.safetensors").exists()
    assert not (plain / "image_cache.safetensors").exists()
    for ours, theirs in zip(small.rows(cached), small.rows(plain), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)
    assert {name.split("/")[0] for name in changed_weights(finished, cached)} == {
        *("text", "log_scale", "bias")
    }


def test_a_new_resolution_and_a_new_text_tower(tmp_path, finished, table):
    flags = "--model.image.size=32", "--init_text=false", "--model.preset=tiny", "--steps=1"
    model = siglip_jax.load(finetune(tmp_path, finished, table, *flags))
    assert (model.spec.image.size, model.spec.config.text.width) == (32, 64)
    assert model.embed_images([Path(table).parent / "0.bmp"]).shape == (1, 16)
    assert small.rows(tmp_path)[0]["gradient_balance"] == pytest.approx(1, abs=2e-3)


def test_a_dry_run_reads_no_data(capsys):
    flags = small.flags({"data.source": "missing.csv"})
    assert main(["train", "quickstart", "--dry_run", *flags]) == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("parameters", "FLOPs", "memory per device"))
