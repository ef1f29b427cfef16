import io
import logging
import math
import random
import shutil
import tarfile

import jax
import numpy as np
import pytest
from PIL import Image, ImageOps

from siglip_jax.data.sources import open_source
from siglip_jax.sharding import training_mesh
from siglip_jax.train.config_file import load_config
from siglip_jax.train.hooks.bias_watch import alarm
from siglip_jax.train.trainer import train
from tests.deploy.test_drift import MODEL
from tests.train import small
from tests.train.test_report import Page

CHANGE = 300


def alarms(change, settings=None, *, every=10, noise=0.05, steps=600):
    """For made-up rows: `change(step)` multiplies their values."""
    plan = small.plan(small.config(settings, steps=steps), training_mesh(1))
    rng, rows = np.random.default_rng(0), []
    for step in range(every, steps + 1, every):
        level = 0.5 + math.exp(-step / 100)
        positive, negative, loss = level * np.exp(rng.normal(0, noise, 3))
        row = {"positive_gradient": -positive, "negative_gradient": negative, "loss": loss}
        row |= {"step": step, "bias": -5.0, "batch_size": 16, "learning_rate": 1 / (100 + step)}
        row |= {key: row[key] * factor for key, factor in change(step).items()}
        row["gradient_balance"] = -row["negative_gradient"] / row["positive_gradient"]
        rows.append(row | alarm(rows, row, plan))
    return [row for row in rows if "alarm/since" in row]


def lasting(**factors):
    return lambda step: factors if step > CHANGE else {}


@pytest.mark.parametrize("every", [1, 10, 20])
@pytest.mark.parametrize(
    ("factors", "moved"),
    [
        ({"negative_gradient": 1 / 5}, math.log(5)),
        ({"positive_gradient": 2, "negative_gradient": 2}, 0),
        ({"loss": 2}, 0),
    ],
)
def test_a_lasting_jump_is_flagged_once(factors, moved, every):
    (row,) = alarms(lasting(**factors), every=every)
    assert row["alarm/since"] == pytest.approx(CHANGE + every, abs=5)
    assert row["alarm/bias"] == pytest.approx(moved, abs=0.2)


@pytest.mark.parametrize(
    ("change", "settings"),
    [
        (lambda step: {"loss": 9} if CHANGE < step <= CHANGE + 30 else {}, {}),
        (lambda step: {"loss": math.exp(step / 100), "bias": 1 + step / 200}, {}),
        (lambda step: {"loss": math.nan} if step % 70 == 0 else {}, {}),
        (lasting(loss=0.3, positive_gradient=0.3, negative_gradient=0.3), {}),
        (lambda step: {"learning_rate": step**2, "loss": 3 if step > CHANGE else 1}, {}),
        (lasting(loss=3, learning_rate=10), {}),
        (lasting(loss=3, bias=1.4, batch_size=4), {}),
        (lasting(loss=3, bias=0.5), {"loss.bias_policy": "reset", "loss.policy_every": CHANGE}),
        (lasting(loss=3), {"loss.scale_policy": "dynamic", "loss.policy_every": CHANGE}),
        (lasting(loss=3), {"patch_drop": 0.5, "unmasked_finish": 0.5}),
    ],
    ids=[
        "spike",
        "slow",
        "skipped",
        "learning",
        "warm-up",
        "stretched",
        "ramp",
        "reset",
        "dynamic",
        "unmasked",
    ],
)
def test_other_moves_are_not(change, settings):
    assert not alarms(change, settings)


def test_a_long_noisy_run_is_quiet():
    assert not alarms(lambda step: {}, noise=0.6, steps=6000)


def write_stream(path, first, then):
    """Scenes, and `then` more in inverted colours."""
    records = open_source("scenes").take(random.Random(0).sample(range(30_000), first + then))
    with tarfile.open(path, "w") as tar:
        for number, record in enumerate(records):
            picture, encoded = Image.open(io.BytesIO(record.read())).resize((16, 16)), io.BytesIO()
            (picture if number < first else ImageOps.invert(picture)).save(encoded, "BMP")
            for suffix, content in (("bmp", encoded.getvalue()), ("txt", record.texts[0].encode())):
                member = tarfile.TarInfo(f"{number}.{suffix}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return str(path)


def test_a_real_run_flags_its_change_of_data_and_again_when_resumed(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("siglip_jax"), "propagate", True)
    one_device = jax.sharding.Mesh([jax.devices()[:1]], ("data", "fsdp"))  # eight cost far more
    monkeypatch.setattr("siglip_jax.train.launch.training_mesh", lambda fsdp: one_device)
    settings = {
        "init": str(MODEL),
        "data.source": write_stream(tmp_path / "pairs.tar", 200 * 8, 60 * 8),
        "data.eval_source": "scenes:test",
        "data.holdout": 0.0,
        "data.shuffle_buffer": 8,
        "compute.peak_tflops": 1.0,
    }
    config = load_config(
        "finetune",
        settings | {"steps": 260, "batch_size": 8, "checkpoint_every": 220, "eval_limit": 8},
    )
    train(config, run := tmp_path / "run")
    rows = small.rows(run)
    (flagged,) = [row for row in rows if "alarm/since" in row]
    assert 195 <= flagged["alarm/since"] <= 210
    warning = f"may have changed near step {flagged['alarm/since']}"
    assert warning in caplog.text
    page = Page(run / "report.html")
    assert warning in page.text
    assert any(line.get("class") == "mark" for line in page.all("line"))

    shutil.rmtree(run / "checkpoints/260")  # Step 220 lies between the change and its alarm.
    (run / "report.html").unlink()
    train(config, run)
    assert small.rows(run) == rows
