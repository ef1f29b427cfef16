"""Runs whose data or starting model changes, and what their scores own up to."""

import json
import shutil

import pytest
import safetensors.numpy

from siglip_jax.checkpoints.runs import latest_step
from siglip_jax.cli.main import main
from siglip_jax.data import pipeline
from siglip_jax.data.sources import fingerprint, open_splits
from siglip_jax.errors import UserError
from siglip_jax.train.config_file import load_config
from siglip_jax.train.feed.feed import Feed
from siglip_jax.train.folder.inputs import Inputs
from siglip_jax.train.trainer import train
from tests.data.corpus import write_csv
from tests.data.lookalikes import blobs, copied
from tests.train import small

pytestmark = pytest.mark.xdist_group("inputs")

STORED = "tests/checkpoints/stored_runs"
QUICK = {"steps": 2, "model.tokenizer": f"{STORED}/version-1"}  # The same sizes compile once.


def table(folder, numbers, copies=False, caption="picture {}"):
    folder.mkdir(exist_ok=True)
    pairs = [(copied(blobs(n), n) if copies else blobs(n), caption.format(n)) for n in numbers]
    return str(write_csv(folder, pairs))


def config(source, changes=None, **top_level):
    return small.config(QUICK | {"data.source": source} | (changes or {}), **top_level)


def command(workdir, source, changes):
    flags = small.flags(QUICK | {"data.source": source} | changes)
    return ["train", "quickstart", "--workdir", str(workdir), *flags]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A run on 40 pictures, of which it holds out 8."""
    folder = tmp_path_factory.mktemp("base")
    train(config(table(folder, range(40)), {"data.holdout": 0.2}), folder / "run")
    return folder / "run"


@pytest.fixture
def short_window(monkeypatch):
    monkeypatch.setattr(pipeline, "SKIP_WINDOW", range(16, 20_000))


def before_step(monkeypatch, number, action):
    def next_batch(feed, step, original=Feed.next):
        if step == number:
            action()
        return original(feed, step)

    monkeypatch.setattr(Feed, "next", next_batch)


def evaluated(capsys, *arguments):
    assert main(["eval", *map(str, arguments), "--json"]) == 0
    printed = capsys.readouterr()
    return json.loads(printed.out), printed.err


def test_eval_says_when_a_run_has_trained_on_the_pictures(base, tmp_path, capsys):
    scores, said = evaluated(capsys, base, base.parent / "pairs.csv")
    assert (scores["held_out"], scores["trained_on"]) == (False, 32)
    assert "training scores: the model has trained on 32 of the 40 pictures" in said
    mixed = table(tmp_path / "mixed", range(60), caption="another name {}")
    assert evaluated(capsys, base, mixed)[0]["trained_on"] == 32
    scores, said = evaluated(capsys, base, table(tmp_path / "new", range(40, 60)))
    assert "held_out" not in scores
    assert "training scores" not in said
    for split, expected in ("train", False), ("test", None):  # a run that kept no record
        scores, _ = evaluated(capsys, f"{STORED}/version-1", f"scenes:{split}", "--limit", 8)
        assert scores.get("held_out") is expected


def test_scores_on_the_training_pictures_are_called_so(tmp_path, capsys):
    same = {"data.eval_source": table(tmp_path / "test", range(40), copies=True)}
    assert main(command(tmp_path / "run", table(tmp_path, range(40)), same)) == 0
    assert "Training-set scores" in capsys.readouterr().out
    assert small.scores(tmp_path / "run")["trained_on"] == 40
    assert small.rows(tmp_path / "run")[-1]["skipped_pairs"] == 0
    assert "These are training scores" in (tmp_path / "run/report.html").read_text()

    table(tmp_path / "test", range(40))  # re-saved once more
    longer = config(str(tmp_path / "pairs.csv"), same, steps=3)
    assert train(longer, tmp_path / "run").scores["trained_on"] == 40


def test_splits_whose_files_are_named_alike_are_told_apart(tmp_path, capsys):
    for number in range(40):
        path = tmp_path / ("Train", "Test")[number // 20] / "ab"[number % 2] / f"{number % 20}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(blobs(number))
    run = tmp_path.with_name("alike")
    assert "held_out" not in train(config(str(tmp_path), {"data.holdout": "auto"}), run).scores
    assert "held_out" not in evaluated(capsys, run, tmp_path)[0]
    assert evaluated(capsys, run, f"{tmp_path}:Train")[0]["trained_on"] == 20


def as_of_version_2(run, folder):
    """Without a record of its division, and with the fingerprint of its training pairs."""
    old = shutil.copytree(run, folder)
    (old / "split.json").unlink()
    data = fingerprint(open_splits(load_config(old / "config.yaml").data)[0])
    (old / "run.json").write_text(json.dumps({"format_version": 2, "data": data}))
    return old


def test_what_an_older_run_trained_on_is_worked_out(base, tmp_path):
    old, source = as_of_version_2(base, tmp_path / "old"), str(base.parent / "pairs.csv")
    for share in 0.2, 0.5:  # Nothing but its own holdout is fit for another.
        inputs = Inputs(config(source, {"data.holdout": share, "init": str(old)}))
        assert inputs.first_splits().scored[source].source.size == 8

    resaved = config(table(tmp_path, range(40), copies=True), {"data.holdout": 0.2}, steps=3)
    assert train(resaved, old, accept_changes=True).scores["trained_on"] == 8


def test_a_mixture_is_scored_by_source_and_says_how_far_it_was_checked(tmp_path, capsys):
    mine, web = table(tmp_path / "mine", range(20)), table(tmp_path / "web", range(100, 200))
    changes = {"data.mixture": json.dumps({web: 3}), "data.holdout": 0.2, "eval_every": 1}
    assert main(command(tmp_path / "run", mine, changes | {"data.checked_records": 50})) == 0
    scores = small.scores(tmp_path / "run")
    assert {name: own["images"] for name, own in scores["sources"].items()} == {mine: 4, web: 10}
    assert scores == scores["sources"][mine] | {"sources": scores["sources"]}
    assert small.rows(tmp_path / "run")[0][f"eval/sources/{web}/images"] == 10
    for text in capsys.readouterr().out, (tmp_path / "run/report.html").read_text():
        assert web in text
        assert "Only 70 training records were checked" in text


def test_a_mended_source_goes_on_from_where_the_run_stopped(
    base, tmp_path, monkeypatch, short_window
):
    source, run = table(tmp_path, range(100, 160)), tmp_path / "run"
    changes = {"data.holdout": 0.2, "data.crop": 0.9, "steps": 30, "init": str(base)}
    wanted = config(source, changes)

    def lose_pictures():
        for number in range(40, 60):
            next(tmp_path.glob(f"images/*{number}*")).unlink()

    with monkeypatch.context() as patch:
        before_step(patch, 2, lose_pictures)
        with pytest.raises(UserError, match="mend the source"):
            train(wanted, run)
    stopped, held = latest_step(run), json.loads((run / "split.json").read_text())["division"]
    assert stopped == small.rows(run)[-1]["step"] > 2

    with pytest.raises(UserError, match="training pairs were different"):
        train(config(table(tmp_path / "other", range(30)), changes), run)
    table(tmp_path, range(100, 140))
    outcome = train(wanted, run)
    assert [row["step"] for row in small.rows(run)] == list(range(1, 31))
    still_held = sum(index < 40 for index in held["removed"][0])
    assert outcome.scores["images"] == outcome.scores_before["images"] == still_held < 12
    assert "held_out" not in outcome.scores

    table(tmp_path, range(100, 141))
    with pytest.raises(UserError, match=r"training pairs were different.*--accept_changes"):
        train(wanted, run)


def test_replaced_inputs_are_noticed(base, tmp_path, capsys):
    init = shutil.copytree(base, tmp_path / "init")
    changes = {"init": str(init), "data.eval_source": table(tmp_path / "test", range(70, 75))}
    source = table(tmp_path, range(40, 60))
    launch = command(tmp_path / "run", source, changes)
    assert main(launch) == 0

    table(tmp_path / "test", range(70, 78))
    outcome = train(config(source, changes), tmp_path / "run")
    assert outcome.scores["images"] == outcome.scores_before["images"] == 8

    shutil.rmtree(init)
    assert main(launch) == 0  # It has no need of a model that has gone.
    shutil.copytree(tmp_path / "run", init)
    assert main(launch) == 1
    assert "its init has been replaced" in capsys.readouterr().err
    assert main([*launch, "--steps=3", "--accept_changes"]) == 0
    assert latest_step(tmp_path / "run") == 3
    table(tmp_path / "test", range(70, 79))  # The replacement must not pass for the starting model.
    assert train(config(source, changes, steps=3), tmp_path / "run").scores_before is None


def test_a_run_in_epochs_takes_a_source_that_has_shrunk(tmp_path):
    wanted = config(table(tmp_path, range(64)), steps=None, epochs=1)
    train(wanted, tmp_path / "run")
    table(tmp_path, range(20))
    assert train(wanted, tmp_path / "run", accept_changes=True).step == 4
    assert train(wanted, tmp_path / "run").step == 4


def test_the_image_cache_follows_the_pictures(base, tmp_path, monkeypatch, short_window):
    source, run = table(tmp_path, range(40, 80)), tmp_path / "run"
    changes = {"data.holdout": 0.2, "init": str(base), "lock_image": True}
    train(config(source, changes), run)
    table(tmp_path, range(40, 80), copies=True)
    outcome = train(config(source, changes, steps=4), run)
    assert [row["skipped_pairs"] for row in small.rows(run)] == [0] * 4
    assert (outcome.scores["images"], outcome.scores.get("held_out")) == (8, None)
    assert len(safetensors.numpy.load_file(run / "image_cache.safetensors")["ids"]) == 32

    monkeypatch.setattr("siglip_jax.data.picture_cache.MAX_BYTES", 0)
    before_step(monkeypatch, 4, lambda: table(tmp_path, range(40, 80)))
    with pytest.raises(UserError, match="changed since the launch"):
        train(config(source, changes, steps=30), run)
