"""Drift, with a small model that was trained on `scenes`: see stored/README.md."""

import dataclasses
import errno
import functools
import io
import json
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from scipy import optimize, special, stats

import siglip_jax
from siglip_jax.data.config import SourceOptions
from siglip_jax.data.sources import open_source
from siglip_jax.data.subsets import only
from siglip_jax.deploy.drift import balance
from siglip_jax.deploy.drift.pool import Pool
from siglip_jax.deploy.drift.reference import read_reference
from siglip_jax.deploy.drift.sample import Sample, sample_source
from siglip_jax.deploy.drift.signals import compare
from siglip_jax.errors import UserError
from siglip_jax.pages.templates import write_page
from siglip_jax.train.folder.own_data import division_of
from tests.evaluation.fixtures import saved_model, siglip, write_classes, write_picture, write_table
from tests.train.test_report import HOSTILE, Page

FIXTURES = Path(__file__).with_name("stored")
MODEL = FIXTURES / "model"
DRIFT = 3

pytestmark = pytest.mark.xdist_group("drift")  # so that only one worker embeds the scenes


@functools.cache
def model():
    return siglip_jax.load(MODEL)


@functools.cache
def scenes():
    return sample_source(model(), open_source("scenes"), 1280).sample


def split(seed, reference, new):
    rows = np.random.default_rng(seed).permutation(len(scenes()))
    return scenes()[rows[:reference]], scenes()[rows[reference : reference + new]]


def fired(reference, new):
    return compare(reference, new, model().scale, model().bias).fired


def shuffled(sample, share):
    order, count = np.arange(len(sample)), round(share * len(sample))
    order[:count] = np.roll(order[:count], 1)
    return dataclasses.replace(sample[order], images=sample.images)


def raised(sample, by):  # A further dimension adds `by` to every cosine.
    def extend(vectors, value):
        return np.pad(vectors, [(0, 0), (0, 1)], constant_values=value)

    return Sample(extend(sample.images, by), extend(sample.texts, 1), sample.caption_ids)


def write_scenes(folder, count=100, change=lambda picture: picture, caption=lambda texts: texts):
    folder.mkdir()
    records = open_source("scenes").take(range(5000, 5000 + count))
    for record in records:
        change(Image.open(io.BytesIO(record.read()))).save(folder / f"{record.index}.bmp")
    texts = caption([record.texts[0] for record in records])
    rows = [(f"{record.index}.bmp", text) for record, text in zip(records, texts, strict=True)]
    return write_table(folder / "pairs.csv", rows)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drift") / "reference"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(FIXTURES)  # The checks run elsewhere.
        siglip("drift", "fit", "model", "scenes", "--limit", 256, "--out", folder)
    return folder


def check(folder, source, *options, status=0):
    return json.loads(
        siglip("drift", "check", folder, source, "--json", *options, status=status).out
    )


@pytest.mark.parametrize(("reference", "new"), [(100, 100), (300, 70)])
def test_fresh_samples_of_the_same_data_are_quiet(reference, new):
    assert sum(bool(fired(*split(seed, reference, new))) for seed in range(20)) <= 1


def test_a_fifth_of_the_captions_shuffled_fire_the_rank_and_not_the_towers():
    for seed in range(5):
        reference, new = split(seed, 300, 120)
        names = fired(reference, shuffled(new, 0.2))
        assert "match_rank" in names
        assert not {"image_shift", "text_shift"} & set(names)


def test_p_values_are_those_of_an_independent_permutation_test():
    reference, new = split(1, 100, 100)
    reference, new = (  # no caption twice
        dataclasses.replace(side, caption_ids=np.arange(100, dtype=np.uint64) + first)
        for side, first in ((reference, 0), (new, 100))
    )
    signals = compare(reference, new, 1.0, 0.0).signals

    def p_value(values):
        def gap(first, second):
            return np.linalg.norm(values[first].mean(axis=0) - values[second].mean(axis=0))

        sides = np.arange(100), np.arange(100, 200)
        return stats.permutation_test(sides, gap, n_resamples=2000, alternative="greater").pvalue

    np.random.seed(0)
    pool = reference + new
    assert signals["image_shift"].p_value == pytest.approx(p_value(pool.images), abs=0.05)
    assert signals["match_score"].p_value == pytest.approx(p_value(pool.cosines()), abs=0.05)


def test_a_certain_but_tiny_change_raises_no_alarm():
    sample = scenes()[:1024]
    signals = compare(raised(sample, 0), raised(sample, 0.2 * sample.cosines().std()), 1, 0).signals
    assert signals["match_score"].p_value < 0.01 / 5
    assert not any(signal.fired for signal in signals.values())


def test_several_views_of_each_subject_are_not_taken_for_independent_evidence():
    alarms = {"known": 0, "hidden": 0}
    for seed in range(5):
        sides = [side[np.arange(len(side)).repeat(5)] for side in split(seed, 60, 14)]
        alarms["known"] += bool(fired(*sides))
        unrelated = [np.arange(300, dtype=np.uint64), np.arange(300, 370, dtype=np.uint64)]
        alarms["hidden"] += bool(
            fired(
                *(Sample(s.images, s.texts, ids) for s, ids in zip(sides, unrelated, strict=True))
            )
        )
    assert alarms["known"] == 0
    assert alarms["hidden"] >= 3


def test_a_handful_of_subjects_is_too_few():
    sides = [side[np.arange(5).repeat(10)] for side in split(0, 5, 5)]
    with pytest.raises(UserError, match=r"too few pairs.*10 subjects"):
        fired(*sides)


def test_a_flood_of_one_caption_is_drift():
    reference, new = split(0, 300, 100)
    for count in (30, 100):
        rows = np.where(np.arange(100) < count, 0, np.arange(100))
        flooded = dataclasses.replace(new[rows], images=new.images)
        comparison = compare(reference, flooded, model().scale, model().bias)
        assert "text_shift" in comparison.fired
        assert ("bias" in comparison.signals) == (count < 100)


@pytest.mark.parametrize("classes", [None, 4])
def test_the_bias_balances_a_batch_whose_repeated_captions_match(classes, monkeypatch):
    sample = scenes()[np.unique(scenes().caption_ids, return_index=True)[1][:64]]
    if classes:
        sample = dataclasses.replace(sample[np.arange(64) % classes], images=sample.images)
    pool = Pool(sample, sample)
    monkeypatch.setattr(balance, "common_batch_size", lambda pool: 64)
    found = balance.balancing_biases(pool, pool.observed, 7.0, np.random.default_rng(0))
    logits = 7 * np.float64(sample.images) @ sample.texts.T
    matches = 64 * 64 / classes if classes else 64
    root = optimize.brentq(lambda b: special.expit(logits + b).sum() - matches, -50, 50)
    np.testing.assert_allclose(found, [root] * balance.BATCHES, atol=1e-4)


def test_the_bias_moves_with_the_similarities_and_not_with_the_sample_size():
    reference, new = split(0, 1100, 100)
    assert abs(compare(reference, new, 10.0, 0.0).signals["bias"].change) < 0.25

    bias = compare(raised(reference[:100], 0), raised(new, 0.2), 10.0, 0.0).signals["bias"]
    assert bias.change == pytest.approx(-2, abs=0.25)
    assert bias.fired


def test_the_command_is_quiet_on_new_scenes_and_repeats_itself(fitted, tmp_path):
    source = write_scenes(tmp_path / "new")
    found = check(fitted, source)
    assert (found["drift"], found["pairs"], found["reference_pairs"]) == (False, 100, 256)
    assert check(fitted, source) == found
    assert "No drift" in Page(fitted / "report.html").text


def test_the_command_names_mispaired_captions(fitted, tmp_path):
    source = write_scenes(tmp_path / "new", caption=lambda texts: texts[19::-1] + texts[20:])
    found = check(fitted, source, status=DRIFT)
    assert "match_rank" in found["fired"]
    assert "mispaired" in found["verdict"]
    assert all(int(Path(pair["name"]).stem) < 5020 for pair in found["worst_pairs"][:5])


def test_the_command_names_the_tower_whose_domain_changed(fitted, tmp_path):
    source = write_scenes(tmp_path / "new", change=ImageOps.invert)
    printed = siglip("drift", "check", fitted, source, status=DRIFT).out
    assert re.search(r"Image shift .* another kind", printed)
    assert re.search(r"Text shift[ –.\d]+\n", printed)
    assert "Drift: the pictures have changed" in printed


def test_the_drawing_is_self_contained_and_keeps_text_as_text(fitted, tmp_path):
    source = write_scenes(
        tmp_path / "new", caption=lambda texts: [t + HOSTILE for t in texts[::-1]]
    )
    check(fitted, source, "--report", tmp_path / "drawn.html", status=DRIFT)
    page = Page(tmp_path / "drawn.html")
    assert len(page.all("svg")) == 5
    assert HOSTILE in page.text
    assert not page.all("script")
    assert not re.search(r"href|url\(|https?:|\b(nan|None)\b", page.source)


def test_a_sorted_stream_is_sampled_throughout(tmp_path):
    with tarfile.open(tmp_path / "sorted.tar", "w") as tar:
        for record in open_source("scenes").take(range(400)):
            for suffix, content in (("bmp", record.read()), ("txt", b"%d" % (record.index // 100))):
                member = tarfile.TarInfo(f"{record.index}.{suffix}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    drawn = sample_source(model(), open_source(str(tmp_path / "sorted.tar")), 100)
    assert len(drawn.sample) == 100
    assert np.bincount([int(text) for _, text in drawn.pairs], minlength=4).min() >= 15


def test_a_picture_counts_once_with_any_of_its_captions(tmp_path):
    pictures = [write_picture(tmp_path / f"{n}.png", n % 64) for n in range(70)]
    rows = [(path, text) for path in pictures for text in ("a ring", "a cross")]
    source = open_source(write_table(tmp_path / "pairs.csv", [*rows, ("lost.png", "a ring")]))
    drawn = sample_source(model(), source, 200)
    assert (len(drawn.sample), drawn.repeats, drawn.skipped.count) == (64, 76, 1)
    names, texts = zip(*drawn.pairs, strict=True)
    assert 20 < texts.count("a ring") < 44
    np.testing.assert_allclose(drawn.sample.images, model().embed_images(names), atol=1e-5)
    np.testing.assert_allclose(drawn.sample.texts, model().embed_texts(texts), atol=1e-5)


def test_the_templates_of_a_class_match_each_other(tmp_path):
    write_classes(tmp_path, ["ring", "cross"], each=32)
    source = open_source(str(tmp_path), SourceOptions(templates=("a {}", "a red {}")))
    drawn = sample_source(model(), source, 100)
    assert len({text for _, text in drawn.pairs}) == 4
    assert len(set(drawn.sample.caption_ids)) == 2


def test_a_moved_model_is_accepted_and_another_refused(tmp_path):
    first, folder = shutil.copytree(MODEL, tmp_path / "first"), tmp_path / "reference"
    siglip("drift", "fit", first, "scenes", "--limit", 100, "--out", folder)
    moved = first.rename(tmp_path / "moved")
    assert "give --model" in siglip("drift", "check", folder, "scenes", status=1).err
    assert not check(folder, "scenes", "--limit", 100, "--model", moved)["drift"]
    saved_model(first)
    assert "another model" in siglip("drift", "check", folder, "scenes", status=1).err


@pytest.mark.parametrize("stored", sorted(FIXTURES.glob("drift-*")), ids=lambda path: path.name)
def test_a_reference_of_each_released_format_still_works(stored, tmp_path):
    options = "--model", MODEL, "--report", tmp_path / "report.html"
    assert not check(stored, write_scenes(tmp_path / "new"), *options)["drift"]
    np.testing.assert_allclose(
        np.linalg.norm(read_reference(stored).sample.images, axis=1), 1, 1e-5
    )


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("reference.json", '{"format_version": 2}', "format version 2"),
        ("reference.json", '{"format_version": 1}', "damaged"),
        ("sample.safetensors", "cut short", "damaged"),
    ],
)
def test_a_newer_or_damaged_reference_is_refused(fitted, tmp_path, file, content, message):
    folder = shutil.copytree(fitted, tmp_path / "copy")
    (folder / file).write_text(content)
    assert message in siglip("drift", "check", folder, "scenes", status=1).err


def test_mistakes_get_one_line_and_leave_nothing_behind(fitted, tmp_path):
    few, out = write_scenes(tmp_path / "few", count=49), tmp_path / "out"
    for arguments, message in [
        (("fit", MODEL, few, "--out", out), "too few pairs"),
        (("fit", MODEL, "scenes", "--out", fitted), "already exists"),
        (("fit", MODEL, "scenes", "--out", out, "--limit", 10**6), "--limit"),
        (("check", fitted, few), "too few pairs"),
        (("check", out, "scenes"), "holds no drift reference"),
        (("check", fitted, "scenes", "--level", "nan"), "--level"),
        (("check", fitted, "scenes", "--report", fitted / "reference.json"), ".html"),
        (("check", fitted, "scenes", "--report", out / "report.html"), "no folder"),
    ]:
        *before, line = siglip("drift", *arguments, status=1).err.splitlines()
        assert all(earlier.startswith("Reading ") for earlier in before)
        assert message in line
    assert [path.name for path in tmp_path.iterdir()] == ["few"]


def test_a_drawing_that_cannot_be_written_leaves_the_verdict(fitted, tmp_path, monkeypatch):
    def read_only(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr("siglip_jax.storage.writing.replace_file", read_only)
    source = write_scenes(tmp_path / "new", change=ImageOps.invert)
    assert "Could not draw" in siglip("drift", "check", fitted, source, status=DRIFT).err


def test_only_a_drift_report_is_replaced(fitted, tmp_path):
    report = tmp_path / "report.html"
    write_page(report, "pages/page.html.jinja", title="A training run")
    before = report.read_bytes()
    refused = siglip("drift", "check", fitted, "scenes", "--report", report, status=1)
    (line,) = refused.err.splitlines()
    assert "is not a drift report" in line  # and no source has been read
    assert report.read_bytes() == before

    # The start of a report from before there was a mark.
    report.write_text(
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        "<title>Drift</title>\n<style>\n  :root { color-scheme: light dark; --page: #f6f7f9;"
    )
    check(fitted, "scenes", "--limit", 100, "--report", report)
    assert "No drift" in Page(report).text


def test_a_reference_has_no_pair_that_the_run_trained_on(tmp_path):
    runs = Path(__file__).parents[1] / "checkpoints/stored_runs"
    run, out = runs / "version-3", tmp_path / "reference"
    source, division = open_source("scenes:test"), division_of(str(run))
    siglip("drift", "fit", run, "scenes:test", "--limit", 64, "--out", out)
    held_out = sample_source(siglip_jax.load(run), only(source, division.removed[0]), 64)
    np.testing.assert_allclose(read_reference(out).sample.images, held_out.sample.images, atol=1e-5)

    copies = [(tmp_path / f"{n}.png", record) for n, record in enumerate(source.sample(64))]
    for path, record in copies:
        path.write_bytes(record.read())
    table = write_table(tmp_path / "t.csv", [(path, record.texts[0]) for path, record in copies])
    for trained in [(run, table), (runs / "version-1", "scenes")]:
        refused = siglip("drift", "fit", *trained, "--out", tmp_path / "other", status=1)
        assert "has trained on" in refused.err.splitlines()[-1]
