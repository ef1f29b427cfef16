import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from siglip_jax.checkpoints.formats import read_model, read_spec
from siglip_jax.checkpoints.hf import export_hf
from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.cli.main import main
from siglip_jax.errors import UserError
from tests.checkpoints.small import small_model
from tests.inference.samples import SIGLIP, TEXTS

SPEC, WEIGHTS = small_model()


@pytest.fixture
def folder(tmp_path):
    export_hf(SPEC, WEIGHTS, tmp_path / "export")
    return tmp_path / "export"


def edit_json(path, change):
    path.write_text(json.dumps(json.loads(path.read_text()) | change))


def assert_same_spec(spec, expected):
    assert spec.describe() == expected.describe()
    assert len({each.tokenizer.backend.to_str() for each in (spec, expected)}) == 1
    np.testing.assert_array_equal(spec.tokenizer(TEXTS), expected.tokenizer(TEXTS))


def assert_same_model(model, expected):
    assert_same_spec(model[0], expected[0])
    assert model[1].keys() == expected[1].keys()
    for name, weight in model[1].items():
        assert weight.dtype == np.float32
        assert np.array_equal(weight, expected[1][name]), name


def test_round_trip_of_our_own_model(folder):
    assert_same_model(read_model(folder), (SPEC, WEIGHTS))


def test_round_trip_of_a_released_model_is_bit_exact(tmp_path):
    assert main(["export", SIGLIP, "--format", "hf", "--out", str(tmp_path)]) == 0
    assert_same_model(read_model(tmp_path), read_model(SIGLIP))
    (tmp_path / "model.safetensors").unlink()  # pytest keeps old temporary folders


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_half_precision_shards(folder, dtype):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    shard_of = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        names = [name for name in tensors if shard_of[name] == shard]
        save_file({name: tensors[name].astype(dtype) for name in names}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    rounded = jax.tree.map(lambda weight: weight.astype(dtype).astype(np.float32), WEIGHTS)
    assert_same_model(read_model(folder), (SPEC, rounded))

    (folder / "part-1.safetensors").unlink()
    with pytest.raises(UserError, match="lacks part-1"):
        read_model(folder)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("logit_bias", None, "lacks logit_bias"),
        ("classifier.weight", np.zeros(3, "f4"), "no place for: classifier.weight"),
        ("text_model.head.weight", np.zeros((20, 24), "f4"), r"head.weight has shape \[20, 24\]"),
        ("text_model.head.weight", np.zeros((24, 20), "i1"), "unquantised"),
    ],
)
def test_every_tensor_is_accounted_for(folder, name, value, message):
    tensors = load_file(folder / "model.safetensors") | {name: value}
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")
    with pytest.raises(UserError, match=message):
        read_model(folder)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", {"model_type": "siglip2"}, "NaFlex"),
        ("config.json", {"model_type": "clip"}, "'clip' model"),
        ("config.json", {"text_config": {"hidden_act": "relu"}}, "hidden_act"),
        ("config.json", {"siglip_jax": {"format_version": 2}}, "upgrade"),
        ("preprocessor_config.json", {"image_mean": [0.48, 0.46, 0.41]}, "image_mean"),
        ("preprocessor_config.json", {"resample": 1}, "resample"),
    ],
)
def test_other_models_are_refused_by_name(folder, file, change, message):
    edit_json(folder / file, change)
    with pytest.raises(UserError, match=message):
        read_spec(folder)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_cut_off_file_is_named(folder, file):
    (folder / file).write_bytes((folder / file).read_bytes()[:-100])
    with pytest.raises(UserError, match=f"{file} is damaged"):
        read_model(folder)


def test_pickles_are_never_opened(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="pickled"):
        read_model(folder)


def test_processor_as_transformers_5_saves_it(folder):
    stored = json.loads((folder / "preprocessor_config.json").read_text()) | {"resample": 2}
    (folder / "preprocessor_config.json").unlink()
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": stored}))
    assert read_spec(folder).image.resample == "bilinear"


def test_a_model_saved_without_its_processor_gets_the_released_one(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "siglip"}')
    assert_same_spec(read_spec(tmp_path), read_spec(SIGLIP))


def test_export_overwrites_nothing_and_leaves_nothing_on_failure(folder):
    with pytest.raises(UserError, match="already exists"):
        export_hf(*small_model(seed=1), folder)
    with pytest.raises(KeyError):
        export_hf(SPEC, {}, folder.parent / "other")
    assert list(folder.parent.iterdir()) == [folder]
    assert_same_model(read_model(folder), (SPEC, WEIGHTS))


def test_spec_round_trip_and_newer_version(tmp_path):
    SPEC.save(tmp_path)
    assert_same_spec(read_spec(tmp_path), SPEC)
    edit_json(tmp_path / "model.json", {"format_version": 2})
    with pytest.raises(UserError, match="upgrade"):
        ModelSpec.load(tmp_path)
