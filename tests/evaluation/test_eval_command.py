import json

import pytest
import tensorflow_datasets as tfds

from siglip_jax.data.config import SourceOptions
from siglip_jax.data.sources import open_source
from siglip_jax.data.subsets import limited
from siglip_jax.evaluation.config import read_eval_config
from siglip_jax.evaluation.evaluate import evaluate
from tests.evaluation.fixtures import (
    saved_model,
    siglip,
    tiny_model,
    write_classes,
    write_pairs,
    write_picture,
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved_model(tmp_path_factory.mktemp("saved") / "model")


def test_json_is_alone_and_the_table_agrees(model, tmp_path):
    table, _ = write_pairs(tmp_path)
    expected = evaluate(tiny_model(), open_source(table), limit=30).scores
    printed = siglip("eval", model, table, "--json", "--limit", 30)
    assert json.loads(printed.out) == expected
    assert "missing.png" in printed.err
    lines = siglip("eval", model, "--limit", 30, table).out.splitlines()
    (row,) = (line for line in lines if "Text → image R@5" in line)
    assert f"{expected['text_to_image_r5']:.2%}" in row


@pytest.mark.parametrize(("source", "split"), [("scenes", "test"), ("scenes:train", "train")])
def test_the_training_split_is_scored_only_by_name(model, source, split):
    assert siglip("eval", model, source, "--limit", 2).out.startswith(f"scenes:{split}: 2 images")
    by_name, opened = (
        evaluate(str(model), spec, limit=2).samples
        for spec in (source, open_source(f"scenes:{split}"))
    )
    assert by_name == opened


@pytest.mark.parametrize(
    ("name", "pictures", "size"),
    [("coco", "val2014", "5,000"), ("flickr30k", "flickr30k-images", "1,000")],
)
def test_karpathy_configs_take_the_test_split(model, tmp_path, monkeypatch, name, pictures, size):
    images = [
        {
            "filename": write_picture(tmp_path / pictures / f"{number}.jpg", number).name,
            "split": split,
            "sentences": [{"raw": f"{number} {caption}"} for caption in range(6)],
        }
        | ({"filepath": pictures} if name == "coco" else {})
        for number, split in enumerate(["train", "val", "val", "test", "test", "test"])
    ]
    (tmp_path / f"dataset_{name}.json").write_text(json.dumps({"images": images}))
    monkeypatch.chdir(tmp_path)
    printed = siglip("eval", model, "--config", name, "--json")
    scores = json.loads(printed.out)
    assert (scores["images"], scores["captions"]) == (3, 15)
    assert f"Scored 3 images, but {name} has {size}" in printed.err


def test_imagenet_names_follow_the_wordnet_ids():
    config = read_eval_config("imagenet")
    assert len(set(config.class_names)) == 1000  # Two classes as one would raise the score.
    ids = tfds.core.tfds_path("datasets/imagenet2012/labels.txt").read_text().split()
    names = dict(zip(ids, config.class_names, strict=True))
    assert ids == sorted(ids)  # so class folders are in the same order
    assert [names[id] for id in ("n01440764", "n02391049", "n07753592", "n15075141")] == [
        "tench",
        "zebra",
        "banana",
        "toilet paper",
    ]
    assert len(set(config.templates)) == 80


def test_options_override_a_config_whose_names_stay_as_typed(model, tmp_path):
    write_classes(tmp_path / "data", "abcd")
    config = tmp_path / "mine.yaml"
    config.write_text("source: gone\nclass_names: [no, 007, null, no]\ntemplates: ['a {}']")
    options = SourceOptions(class_names=("no", "007", "null", "no"), templates=("the {}",))
    expected = evaluate(tiny_model(), open_source(str(tmp_path / "data"), options)).scores
    arguments = (tmp_path / "data", "--config", config, "--json", "--templates", "the {}")
    assert json.loads(siglip("eval", model, *arguments).out) == expected
    assert expected["captions"] == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "one of coco, flickr30k, imagenet"),
        ("sorce: a", "sorce"),
        ("source: [", "mine.yaml"),
        ("- a", "mine.yaml"),
        ("images: many", "images"),
        ("class_names: {a: b}", "class_names"),
        ("templates: [a cat]", "needs {}"),
    ],
)
def test_a_bad_config_is_one_line(model, tmp_path, content, message):
    if content:
        (tmp_path / "mine.yaml").write_text(content)
    error = siglip("eval", model, "scenes", "--config", tmp_path / "mine.yaml", status=1).err
    assert message in error
    assert error.count("\n") == 1


def test_a_limit_takes_from_every_class(tmp_path, model):
    write_classes(tmp_path, ["ant", "bee", "cat"], each=10)
    scores = json.loads(siglip("eval", model, tmp_path, "--json", "--limit", 10).out)
    source = open_source(str(tmp_path))
    sample = limited(source, 10)
    assert {record.label for record in sample.records()} == {0, 1, 2}
    assert scores == evaluate(tiny_model(), sample).scores
    assert scores == evaluate(model, tmp_path, limit=10).scores  # by their paths
    assert scores != evaluate(tiny_model(), source, limit=10).scores
