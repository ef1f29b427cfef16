import functools
import shutil
import sys

import jax
import numpy as np
import onnx
import pytest

import siglip_jax
from siglip_jax.checkpoints import hf
from siglip_jax.checkpoints.saving import Checkpoints
from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.data.images import ImageSpec
from siglip_jax.data.sources import open_source
from siglip_jax.deploy.export import export_model
from siglip_jax.errors import UserError
from siglip_jax.models.config import BertConfig, ModelConfig, ResNetConfig, VitConfig
from tests.checkpoints.small import CAPTIONS, small_model
from tests.evaluation.fixtures import siglip
from tests.inference.samples import write_pictures
from tests.inference.without import run_without
from tests.models import reference

SPEC, WEIGHTS = small_model()
PIXELS, _ = reference.random_inputs(SPEC.config, 4)
FORMATS = ["onnx", "stablehlo"]
VIT = VitConfig(14, 4, 24, 2, 3, 40, projection=10, layer_scale=True, pixel_std=(0.2, 0.3, 0.4))
BERT = BertConfig(7, 300, 20, 2, 2, 28)
OTHER_TOWERS = {
    "vit": ModelConfig(VIT, BERT),
    "resnet": ModelConfig(ResNetConfig(14, 10, 4, (8, 16), (2, 1)), BERT),
}


def write_run(folder, spec, weights):
    spec.save(folder)
    with Checkpoints(folder, keep=1) as checkpoints:
        checkpoints.save(1, weights, {"step": np.ones(1)}, {})
    return folder


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    hf.export_hf(SPEC, WEIGHTS, folder)
    return folder


@pytest.fixture(scope="module")
def exported(original, tmp_path_factory):
    @functools.cache
    def export(format):
        folder = tmp_path_factory.mktemp(format)
        flags = ["onnx", "--int8", "--calibration", "scenes"] if format == "int8" else [format]
        siglip("export", original, "--out", folder, "--format", *flags)
        return folder

    return export


@pytest.mark.parametrize("format", FORMATS)
def test_any_batch_matches_the_reference(exported, format):
    model = siglip_jax.load(exported(format))
    images, texts = map(
        unit, reference.encode(SPEC.config, WEIGHTS, PIXELS, SPEC.tokenizer(CAPTIONS))
    )
    for count in (0, 1, 3):
        np.testing.assert_allclose(model.embed_pixels(PIXELS[:count]), images[:count], atol=1e-5)
    np.testing.assert_allclose(model.embed_texts(CAPTIONS), texts, atol=1e-5)
    assert (model.scale, model.bias) == (np.exp(WEIGHTS["log_scale"]), WEIGHTS["bias"])


def test_a_loaded_model_is_exported_as_it_is_now(tmp_path):
    model = siglip_jax.Model(SPEC, WEIGHTS, dtype="bfloat16")
    model.module.text.head.bias[...] += 1
    export_model(model, "hf", tmp_path)
    changed = WEIGHTS | {"text/head/bias": WEIGHTS["text/head/bias"] + 1}
    jax.tree.map(np.testing.assert_array_equal, siglip_jax.load(tmp_path).weights, changed)


def test_stablehlo_spreads_over_devices(exported, monkeypatch):
    expected = siglip_jax.load(exported("onnx")).embed_texts(CAPTIONS)
    monkeypatch.setattr("siglip_jax.inference.batching._default_devices", jax.devices)
    found = siglip_jax.load(exported("stablehlo")).embed_texts(CAPTIONS)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("config", OTHER_TOWERS.values(), ids=OTHER_TOWERS)
def test_other_towers_with_adapters(config, tmp_path):
    weights = reference.random_weights(config)
    weights |= {name: np.abs(w) + 0.5 for name, w in weights.items() if name.endswith("_var")}
    rng, name = np.random.default_rng(0), "text/layers/mlp/up/kernel"
    a, b = (np.float32(rng.normal(0, 0.2, shape)) for shape in ((2, 20, 3), (2, 3, 28)))
    spec = ModelSpec(config, ImageSpec(14), SPEC.tokenizer)
    run = write_run(tmp_path / "run", spec, weights | {f"{name}/lora_a": a, f"{name}/lora_b": b})
    merged = siglip_jax.Model(spec, weights | {name: weights[name] + a @ b})
    expected = merged.embed_pixels(PIXELS[:4]), merged.embed_texts(CAPTIONS)
    ways = [("onnx", None, 1e-5), ("stablehlo", None, 1e-5), ("onnx", open_source("scenes"), 0.05)]
    for index, (format, calibration, tolerance) in enumerate(ways):
        export_model(run, format, tmp_path / str(index), calibration=calibration)
        model = siglip_jax.load(tmp_path / str(index))
        found = model.embed_pixels(PIXELS[:4]), model.embed_texts(CAPTIONS)
        np.testing.assert_allclose(found, expected, atol=tolerance)


@pytest.mark.parametrize("format", ["onnx", "int8"])
def test_onnx_is_standard_and_keeps_its_weights_outside_the_protobuf(exported, format):
    for tower in ("image", "text"):
        path = str(exported(format) / f"{tower}.onnx")
        onnx.checker.check_model(path, full_check=True)
        graph = onnx.load(path, load_external_data=False).graph
        assert {node.domain for node in graph.node} == {""}
        assert max(len(constant.raw_data) for constant in graph.initializer) <= 1024


@pytest.mark.parametrize("format", ["onnx", "int8"])
def test_neither_threads_nor_batch_mates_change_an_embedding(exported, format):
    pixels, _ = reference.random_inputs(SPEC.config, 601)
    one, three = (siglip_jax.load(exported(format), threads=count) for count in (1, 3))
    together = three.embed_pixels(pixels)
    np.testing.assert_allclose(together, one.embed_pixels(pixels), atol=1e-6)
    np.testing.assert_allclose(together[-1:], three.embed_pixels(pixels[-1:]), atol=1e-6)


def test_onnx_classifies_without_jax(exported, tmp_path):
    picture, _ = write_pictures(tmp_path)
    script = tmp_path / "logits.py"
    script.write_text(
        "import sys, siglip_jax\n"
        "print(siglip_jax.load(sys.argv[1]).logits(sys.argv[2:], ['a cat']).tolist())"
    )
    expected = siglip_jax.load(exported("onnx")).logits([picture], ["a cat"])
    found = run_without("jax", script, exported("onnx"), picture)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_an_index_takes_float_exports_but_not_int8(exported, original, tmp_path):
    write_pictures(tmp_path)
    siglip("embed", original, tmp_path, "--out", tmp_path / "index")
    search = "search", tmp_path / "index", "a cat"
    assert siglip(*search, "--model", exported("onnx")).out == siglip(*search).out
    assert "another model" in siglip(*search, "--model", exported("int8"), status=1).err


def test_eval_scores_an_export_as_its_model(exported, original):
    arguments = "scenes:test", "--limit", "4", "--json"
    assert siglip("eval", exported("onnx"), *arguments).out == (
        siglip("eval", original, *arguments).out
    )


def test_what_an_export_cannot_do_is_refused(exported, original, tmp_path):
    folder = exported("onnx")
    for command in (
        ("export", folder, "--format", "hf", "--out", tmp_path / "again"),
        ("train", "finetune", "--init", folder, "--data.source", "scenes", "--workdir", tmp_path),
        ("train", "finetune", "--init", folder, "--data.source", "scenes", "--dry_run"),
    ):
        assert "is an export for inference" in siglip(*command, status=1).err
    with pytest.raises(UserError, match="precision is fixed"):
        siglip_jax.load(folder, dtype="bfloat16")
    for attempt in (
        lambda export: export.module,
        lambda export: export.weights,
        lambda export: export.set_weights(WEIGHTS),
        lambda export: export.save(tmp_path / "saved"),
        lambda export: export.patch_features(PIXELS),
        lambda export: export_model(export, "hf", tmp_path / "again"),
    ):
        with pytest.raises(UserError, match="no Flax module"):
            attempt(siglip_jax.load(folder))
    with pytest.raises(UserError, match=r"takes uint8 \[N, 14, 14, 3\]"):
        siglip_jax.load(folder).embed_pixels(PIXELS / 255)
    for other in (original, exported("stablehlo")):
        with pytest.raises(UserError, match="only for an ONNX export"):
            siglip_jax.load(other, threads=1)


@pytest.mark.parametrize("format", ["hf", "stablehlo"])
def test_int8_is_refused_by_name(original, format, tmp_path):
    flags = "--format", format, "--int8", "--calibration", "scenes", "--out", tmp_path / "out"
    assert f"{format} has no int8 export" in siglip("export", original, *flags, status=1).err


@pytest.mark.parametrize(
    ("format", "module"), [("onnx", "onnxruntime"), ("stablehlo", "flatbuffers")]
)
def test_a_missing_extra_is_named(exported, original, format, module, tmp_path, monkeypatch):
    folder = exported(format)
    monkeypatch.setitem(sys.modules, module, None)
    for attempt in (
        lambda: siglip_jax.load(folder),
        lambda: export_model(original, format, tmp_path),
    ):
        with pytest.raises(UserError, match=rf"pip install 'siglip-jax\[{format}\]'"):
            attempt()


@pytest.mark.parametrize(
    ("format", "name"),
    [
        ("onnx", "text.onnx"),
        ("onnx", "text.weights"),
        ("onnx", "export.json"),
        ("stablehlo", "text.stablehlo"),
        ("stablehlo", "text.safetensors"),
    ],
)
def test_a_cut_file_is_reported(exported, format, name, tmp_path):
    file = shutil.copytree(exported(format), tmp_path / "copy") / name
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with pytest.raises(UserError, match=f"{file.stem}.* is damaged"):
        siglip_jax.load(file.parent).embed_texts(["a cat"])


def test_a_newer_version_is_refused(exported, tmp_path):
    file = shutil.copytree(exported("onnx"), tmp_path / "copy") / "export.json"
    file.write_text('{"format_version": 2}')
    with pytest.raises(UserError, match="format version 2"):
        siglip_jax.load(file.parent)


@pytest.mark.parametrize("format", ["hf", "onnx"])
def test_files_that_disagree_are_not_kept(original, format, tmp_path, monkeypatch):
    def export_weights(weights, *rest, right=hf.export_weights):
        return right(weights | {"text/head/bias": weights["text/head/bias"] + 0.01}, *rest)

    monkeypatch.setattr(hf, "export_weights", export_weights)
    monkeypatch.setattr("siglip_jax.deploy.onnx_graph.Graph.lookup", wrong_lookup)
    with pytest.raises(UserError, match="failed its check"):
        export_model(original, format, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def wrong_lookup(graph, table, indices):
    return graph.op("Gather", table * 1.01, indices)


def test_int8_below_the_bar_is_not_kept(original, tmp_path, monkeypatch):
    def lookup(graph, table, indices):
        return graph.op("Gather", np.sign(table), indices)

    monkeypatch.setattr("siglip_jax.deploy.onnx_int8.Int8Graph.lookup", lookup)
    with pytest.raises(UserError, match=r"Mean cosine .* must reach 0\.99"):
        export_model(original, "onnx", tmp_path / "out", calibration="scenes")
    assert not list(tmp_path.iterdir())


def test_nan_weights_fail_the_check(tmp_path):
    hf.export_hf(SPEC, WEIGHTS | {"text/head/bias": WEIGHTS["text/head/bias"] * np.nan}, tmp_path)
    with pytest.raises(UserError, match="failed its check"):
        export_model(tmp_path, "onnx", tmp_path / "out")
