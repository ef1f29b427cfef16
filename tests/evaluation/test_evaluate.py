import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import portpicker
import pytest

from siglip_jax.data.config import SourceOptions
from siglip_jax.data.sources import open_source
from siglip_jax.errors import UserError
from siglip_jax.evaluation.evaluate import evaluate
from tests.evaluation import reference
from tests.evaluation.fixtures import tiny_model, write_classes, write_pairs, write_table

CLASSES = ["ant", "bee", "cat", "dog", "eel", "fox", "gnu", "hen"]


def recalls(image_ranks, text_ranks):
    both = {"image_to_text": image_ranks, "text_to_image": text_ranks}
    return {f"{way}_r{k}": np.mean(ranks < k) for way, ranks in both.items() for k in (1, 5, 10)}


@pytest.mark.parametrize("limit", [None, 17])
def test_retrieval_equals_brute_force(tmp_path, limit):
    table, rows = write_pairs(tmp_path)
    model = tiny_model()
    pairs = [
        ((tmp_path / name).read_bytes(), " ".join(text.lower().split()))
        for name, text in rows[:limit]
        if name != "missing.png"
    ]
    pictures, texts = (sorted(set(column)) for column in zip(*pairs, strict=True))
    matches = [(pictures.index(picture), texts.index(text)) for picture, text in pairs]
    ranks = reference.both_ranks(model.embed_images(pictures), model.embed_texts(texts), matches)
    scores = evaluate(model, open_source(table), limit=limit).scores
    counts = {"images": len(pictures), "captions": len(texts), "skipped": 1}
    assert scores == recalls(*ranks) | counts
    assert 0 < scores["image_to_text_r5"] < 1


def test_listed_captions_score_as_repeated_rows_do(tmp_path):
    table, rows = write_pairs(tmp_path)
    lines = [
        json.dumps({"image": name, "captions": [text for its, text in rows if its == name]})
        for name in dict(rows)
    ]
    (tmp_path / "listed.jsonl").write_text("\n".join(lines))
    repeated, listed = (open_source(str(path)) for path in (table, tmp_path / "listed.jsonl"))
    assert evaluate(tiny_model(), listed).scores == evaluate(tiny_model(), repeated).scores


@pytest.mark.parametrize("limit", [None, 10])  # with 10, half of the classes have no picture
def test_zero_shot_equals_brute_force(tmp_path, limit):
    paths, labels = zip(*write_classes(tmp_path, CLASSES, each=4)[:limit], strict=True)
    model, templates = tiny_model(), ("a photo of a {}.", "{}", "the {} again")
    ensembles = [model.embed_texts([t.format(name) for t in templates]).sum(0) for name in CLASSES]
    images, texts = model.embed_images(paths), reference.unit(np.array(ensembles))
    image_ranks, text_ranks = reference.both_ranks(images, texts, list(enumerate(labels)))
    source = open_source(str(tmp_path), SourceOptions(templates=templates))
    assert evaluate(model, source, limit=limit).scores == {
        "zero_shot_top1": np.mean((images @ texts.T).argmax(axis=1) == labels),
        "zero_shot_top5": np.mean(image_ranks < 5),
        **recalls(image_ranks, text_ranks[sorted(set(labels))]),
        "images": len(paths),
        "captions": len(CLASSES),
        "skipped": 0,
    }


def test_class_names_that_are_cut_off_miss(tmp_path):
    write_classes(tmp_path, CLASSES)
    source = open_source(str(tmp_path), SourceOptions(templates=("very " * 30 + "{}",)))
    scores = evaluate(tiny_model(), source).scores
    assert (scores["zero_shot_top5"], scores["captions"]) == (0, len(CLASSES))


@pytest.mark.parametrize("value", [0, 0.1, np.nan])
def test_a_collapsed_model_scores_zero(tmp_path, value):
    model = tiny_model(change=lambda weight: np.full_like(weight, value))
    scores = evaluate(model, open_source(write_pairs(tmp_path)[0])).scores
    assert [score for name, score in scores.items() if "_r" in name] == [0] * 6


def test_nothing_usable_says_why(tmp_path):
    source = open_source(write_table(tmp_path / "pairs.csv", [("gone.png", "a cat")]))
    with pytest.raises(UserError, match=r"missing image file.*gone\.png"):
        evaluate(tiny_model(), source)


def test_samples_hold_the_best_results_and_mark_matches(tmp_path):
    paths, labels = zip(*write_classes(tmp_path, CLASSES), strict=True)
    model = tiny_model()
    sample = evaluate(model, open_source(str(tmp_path))).samples.text_to_image[0]
    similarities = model.embed_images(paths) @ model.embed_texts(["a photo of a ant."])[0]
    best = np.argsort(-similarities)[:5]
    assert sample.query == "ant"
    assert [result.match for result in sample.results] == [labels[row] == 0 for row in best]
    found = [result.similarity for result in sample.results]
    np.testing.assert_allclose(found, similarities[best], atol=1e-5)


HOST = """
import itertools, json, sys, jax
address, host, cases = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])
jax.distributed.initialize(
    address, 2, host, cluster_detection_method="deactivate", coordinator_bind_address=address
)
from siglip_jax.data.sources import open_source
from siglip_jax.evaluation import embeddings
from siglip_jax.evaluation.evaluate import evaluate
embeddings.BATCH_SIZE = 8  # so that the hosts run out of batches at different times
from tests.evaluation.fixtures import sharded_model, tiny_model
jax.config.update("jax_enable_compilation_cache", False)  # as CPU hosts do in training
from siglip_jax.errors import Outage
def failure(model, good_passes):
    # Host 1 loses its data after so many passes over it.
    source, passes = open_source(cases[0][0]), itertools.count()
    def records(*share, read=source.records):
        if host == 1 and next(passes) == good_passes:
            raise OSError("the data has gone")
        return read(*share)
    source.records = records
    try:
        evaluate(model, source, limit=17)
    except (Outage, OSError) as error:
        return str(error)

answers = []
for model in (tiny_model(), sharded_model(fsdp=2)):
    results = [evaluate(model, open_source(spec), limit=limit) for spec, limit in cases]
    scores = [[result.scores, result.samples.image_to_text[0].query] for result in results]
    answers.append([scores, [failure(model, good_passes) for good_passes in range(3)]])
print(json.dumps(answers))
"""


def test_uneven_and_empty_hosts_give_the_figures_of_one_and_fail_together(tmp_path):
    table, _ = write_pairs(tmp_path / "pairs")
    write_classes(tmp_path / "classes", CLASSES[:7])
    cases = [(table, None), (table, 17), (table, 1), (str(tmp_path / "classes"), None)]
    address = f"127.0.0.1:{portpicker.pick_unused_port()}"
    hosts = [
        subprocess.Popen(
            [sys.executable, "-c", HOST, address, str(host), json.dumps(cases)],
            cwd=Path(__file__).parents[2],
            stdout=subprocess.PIPE,
        )
        for host in range(2)
    ]
    try:
        outputs = [host.communicate(timeout=300)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    alone = [evaluate(tiny_model(), open_source(spec), limit=limit) for spec, limit in cases]
    expected = [[result.scores, result.samples.image_to_text[0].query] for result in alone]
    for out, error in zip(outputs, ["host 1: the data has gone", "the data has gone"], strict=True):
        assert json.loads(out.splitlines()[-1]) == [[expected, [error] * 3]] * 2
