"""The paper's configs, with small towers: their tokenizer, and what they are scored on."""

import pytest

import siglip_jax
from siglip_jax.checkpoints.formats import read_spec
from siglip_jax.data.sources import open_source, open_splits
from siglip_jax.errors import UserError
from siglip_jax.evaluation.config import read_eval_config
from siglip_jax.evaluation.evaluate import evaluate
from siglip_jax.train.config_file import load_config
from siglip_jax.train.folder.inputs import Inputs
from siglip_jax.train.networks.choice import model_config, starting_model
from siglip_jax.train.trainer import train
from tests.data.corpus import picture
from tests.train import small

RELEASED = "google/siglip-base-patch16-224"
SMALL = {key: value for key, value in small.SETTINGS.items() if key != "model.text.length"}


def paper(table, changes=None):
    settings = SMALL | {"steps": 1, "data.source": table, "compute.remat": "none"}
    return load_config("siglip_b16", settings | (changes or {}))


def test_it_reads_the_released_tokens_and_scores_a_benchmark(tmp_path, table):
    for number, name in enumerate(["n01", "n02", "n02"]):
        (tmp_path / "val" / name).mkdir(parents=True, exist_ok=True)
        (tmp_path / "val" / name / f"{number}.png").write_bytes(picture(90 * number))
    benchmark = tmp_path / "birds.yaml"
    benchmark.write_text("source: elsewhere\nclass_names: [hen, jay]\ntemplates: ['a {}', '{}!']")
    config = paper(table, {"eval_config": str(benchmark), "data.eval_source": f"{tmp_path}/val"})
    scores = train(config, tmp_path / "run").scores

    model = siglip_jax.load(tmp_path / "run")
    assert model.spec.config == model_config(config)  # as a dry run has it
    texts = ["A photo of 2 cats!", "word " * 40]
    ours, released = model.spec.tokenizer(texts), read_spec(RELEASED).tokenizer(texts)
    assert ours.tolist() == [[*row[:15], 1] for row in released.tolist()]

    source = open_source(f"{tmp_path}/val", read_eval_config(str(benchmark)))
    assert scores == evaluate(model, source, samples=False).scores
    assert (scores["images"], scores["captions"]) == (3, 2)
    assert Inputs(config).whole.class_names is None


@pytest.mark.parametrize("name", ["siglip_b16", "siglip_l16", "siglip_so400m", "siglit"])
def test_none_is_scored_on_what_it_trains_on(table, name):
    source, held_out = open_splits(load_config(name, {"data.source": table}).data)
    scored = {record.name for record in held_out.records()}
    assert len(scored) == 6
    assert not scored & {record.name for record in source.records()}


def test_a_trained_model_keeps_its_own_tokenizer(table):
    stored = "tests/checkpoints/stored_runs/version-1"
    changes = {"init": stored, "init_text": False, "model.text.length": 7}
    config = load_config("siglip_b16", changes)
    with pytest.raises(UserError, match="set it to null"):
        starting_model(config, open_source(table))
    config = load_config("siglip_b16", changes | {"model.tokenizer": stored})
    spec, _ = starting_model(config, open_source(table))
    assert (
        spec.tokenizer(["red"])[0, :2].tolist()
        == read_spec(stored).tokenizer(["red"])[0, :2].tolist()
    )
    assert spec.tokenizer.length == spec.config.text.length == 7
