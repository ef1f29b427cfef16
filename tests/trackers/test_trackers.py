"""Both trackers, through `fit` and the real libraries. They share runs, which take time."""

import contextlib
import json
import math
import os
import signal
import sqlite3
import sys
import time

import jax
import numpy as np
import optax
import pytest
import yaml
from flax import nnx

import siglip_jax
from siglip_jax.errors import UserError
from siglip_jax.train.config_file import load_config
from siglip_jax.train.hooks import Hook, MLflow, WandB, tracker
from tests.trackers.stores import mlflow_curve, mlflow_run, wandb_launches

pytestmark = [
    pytest.mark.bucket,
    pytest.mark.xdist_group("trackers"),
    pytest.mark.usefixtures("home"),
]
RANDOM = np.random.default_rng(0)
PAIRS = [{"image": RANDOM.random(4, "float32"), "text": np.array([n, 1])} for n in range(8)]
AWKWARD = ["eval/sources//data/../*.tar/r1", "eval/sources//data/../?.tar/r1", "long/" * 60 + "r1"]


class Towers(nnx.Module):
    def __init__(self):
        self.image, self.text = nnx.Param(np.eye(4, dtype="f")), nnx.Param(np.eye(8, 4, dtype="f"))

    def encode_image(self, images):
        return images @ self.image[...]

    def encode_text(self, tokens):
        return self.text[...][tokens].sum(1)


class At(Hook):
    """Calls each function after the step that is its key."""

    def __init__(self, actions):
        self.actions = actions

    def after_step(self, run):
        if action := self.actions.get(run.step):
            jax.block_until_ready(run.metrics)
            return action()
        return None


class AwkwardMetrics(Hook):
    def on_log(self, run, row):
        row |= {name: float(n) for n, name in enumerate(AWKWARD)} | {"undefined": math.nan}


def fit(folder, *hooks, steps=4, **settings):
    settings |= {"log_every": 1, "checkpoint_every": 4, "compute": {"peak_tflops": 1.0}}
    return siglip_jax.fit(
        Towers(), PAIRS, folder, steps=steps, optimizer=optax.sgd(0.1), hooks=hooks, **settings
    )


def preempt():
    """The run saves after one more step."""
    signal.raise_signal(signal.SIGTERM)


def run_id(folder, library):
    return json.loads((folder / f"{library}.json").read_text())["id"]


def losses(folder):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [(row["step"], row["loss"]) for row in rows]


def wandb_losses(launches):
    return [(row["step"], row["loss"]) for one in launches for row in one.rows if "loss" in row]


@pytest.fixture(scope="module")
def resumed(home):
    """Untracked to step 2; fails at 7, so goes back to 4; preempted at 8; and lengthened to 10.

    Gives the folder, and MLflow's status after each tracked launch.
    """
    folder, statuses = home / "resumed", []
    hooks = [
        AwkwardMetrics(),
        WandB(project="p", entity="e", name="n", tags=["t"]),
        MLflow(experiment="x", name="n", tags={"t": 1}),
    ]

    def launch(actions, steps=9):
        try:
            fit(folder, *hooks, At(actions), steps=steps)
        finally:
            statuses.append(mlflow_run(run_id(folder, "mlflow")).info.status)

    fit(folder, hooks[0], At({1: preempt}), steps=9)
    with pytest.raises(ZeroDivisionError):
        launch({7: lambda: 1 / 0})
    launch({7: preempt})
    launch({}, steps=10)
    return folder, statuses


def test_wandb_has_one_run_with_each_step_once(home, resumed):
    folder, _ = resumed
    launches = wandb_launches(home, run_id(folder, "wandb"))
    assert wandb_losses(launches) == losses(folder)
    assert [step for step, _ in losses(folder)] == list(range(1, 11))
    assert launches[0].rows[-1]["step"] > 4  # beyond the checkpoint
    assert [one.all("exit")[0].exit_code for one in launches] == [1, 1, 0]
    assert [len(one.all("preempting")) for one in launches] == [0, 1, 0]


def test_wandb_has_the_settings_scores_and_report(home, resumed):
    folder, _ = resumed
    first, _, last = wandb_launches(home, run_id(folder, "wandb"))
    run = first.run
    assert (run.project, run.entity, run.display_name, run.tags) == ("p", "e", "n", ["t"])
    assert yaml.safe_load((folder / "config.yaml").read_text()).items() <= last.config.items()
    scores = json.loads((folder / "eval.json").read_text())
    expected = {"step": 10} | {f"eval/{name}": score for name, score in scores.items()}
    assert expected.items() <= last.rows[-1].items()
    (page,) = last.files.glob("media/html/*")
    assert page.read_bytes() == (folder / "report.html").read_bytes()
    axes = {metric.name: metric.step_metric for metric in first.all("metric")}
    assert axes["loss"] == axes[AWKWARD[0].replace("*", "_")] == "step"
    assert all(math.isnan(row["undefined"]) for row in first.rows)


def test_mlflow_has_one_run_with_each_step_once(resumed):
    folder, statuses = resumed
    assert mlflow_curve(run_id(folder, "mlflow"), "loss") == losses(folder)
    assert statuses == ["FAILED", "KILLED", "FINISHED"]


def test_mlflow_has_the_settings_scores_and_report(resumed):
    import mlflow

    folder, _ = resumed
    run = mlflow_run(run_id(folder, "mlflow"))
    assert mlflow.get_experiment(run.info.experiment_id).name == "x"
    assert (run.info.run_name, run.data.tags["t"]) == ("n", "1")
    assert (run.data.params["steps"], run.data.params["compute.peak_tflops"]) == ("9", "1.0")
    for name in ("config.yaml", "report.html"):
        stored = mlflow.artifacts.load_text(f"{run.info.artifact_uri}/{name}")
        assert stored == (folder / name).read_text()
    for name, score in json.loads((folder / "eval.json").read_text()).items():
        assert mlflow_curve(run.info.run_id, f"eval/{name}") == [(10, score)]
    assert sorted(value for key, value in run.data.metrics.items() if "/r1-" in key) == [0, 1, 2]
    assert [math.isnan(v) for _, v in mlflow_curve(run.info.run_id, "undefined")] == [True] * 10


def test_the_users_own_runs_are_used_and_left_open(home, tmp_path):
    import mlflow
    import wandb

    with wandb.init() as theirs, mlflow.start_run() as active:
        theirs.log({"step": 100}, step=100)
        mlflow.log_metric("step", 100, step=100)
        fit(tmp_path, WandB(), MLflow(), At({2: lambda: True}), eval_every=2)
        assert wandb.run is theirs
        assert mlflow_run(active.info.run_id).info.status == "RUNNING"
    assert wandb_losses(wandb_launches(home, theirs.id)) == losses(tmp_path)
    assert mlflow_curve(active.info.run_id, "loss") == losses(tmp_path)
    # The last step was evaluated twice: in its turn, and for the report.
    assert [step for step, _ in mlflow_curve(active.info.run_id, "eval/image_to_text_r1")] == [2]


def test_rows_that_fail_are_sent_when_the_tracker_is_back(home, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tracker, "SEND_SECONDS", 0.01)

    def rename(old, new):
        with contextlib.closing(sqlite3.connect(home / "mlflow.db", timeout=20)) as database:
            database.execute(f"ALTER TABLE {old} RENAME TO {new}")

    def mend():
        deadline = time.monotonic() + 20
        while "mlflow failed" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)
        rename("gone", "metrics")

    fit(tmp_path, MLflow(), At({1: lambda: rename("metrics", "gone"), 4: mend}))
    assert caplog.text.count("mlflow failed, and will be tried again") == 1
    assert mlflow_curve(run_id(tmp_path, "mlflow"), "loss") == losses(tmp_path)


def test_a_tracker_that_hangs_holds_nothing_up(home, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tracker, "TIMEOUT_SECONDS", 0.1)
    hook = MLflow()
    with contextlib.closing(sqlite3.connect(home / "mlflow.db", timeout=20)) as database:

        def lock():
            database.execute("BEGIN EXCLUSIVE")

        assert fit(tmp_path, hook, At({1: lock})).scores
    hook._thread.join()
    assert "mlflow is too slow to wait for" in caplog.text
    assert "mlflow failed" not in caplog.text  # Its first request was still waiting for the lock.


def test_only_a_first_failure_to_open_is_an_error(tmp_path, caplog):
    with pytest.raises(UserError, match=r"^wandb cannot open a run: .*no/slashes.*$"):
        fit(tmp_path, WandB(project="no/slashes"))
    (tmp_path / "mlflow.json").write_text(json.dumps({"id": "0" * 32}))
    assert fit(tmp_path, MLflow()).scores
    assert f"mlflow cannot continue the run in {tmp_path}/mlflow.json" in caplog.text


@pytest.mark.parametrize("library", ["wandb", "mlflow"])
def test_a_missing_library_names_its_extra(tmp_path, monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(UserError, match=rf"pip install 'siglip-jax\[{library}\]'"):
        fit(tmp_path, library)


def test_the_config_key(home, tmp_path, monkeypatch):
    uri = os.environ["MLFLOW_TRACKING_URI"]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nowhere://")
    hooks = f"[{{hook: wandb, tags: one}}, {{hook: mlflow, tracking_uri: '{uri}'}}]"
    fit(tmp_path, *load_config("quickstart", {"hooks": hooks}).hooks)
    launches = wandb_launches(home, run_id(tmp_path, "wandb"))
    assert launches[0].run.tags == ["one"]
    assert wandb_losses(launches) == losses(tmp_path)
    assert mlflow_curve(run_id(tmp_path, "mlflow"), "loss") == losses(tmp_path)
