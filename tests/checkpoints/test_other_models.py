"""Checkpoints that are no two-tower SigLIP: what is said of them, and that it can be followed."""

import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from siglip_jax.checkpoints import open_clip
from siglip_jax.checkpoints.backbones import open_image_backbone
from siglip_jax.checkpoints.formats import read_spec
from siglip_jax.checkpoints.hf import export_hf
from siglip_jax.checkpoints.naming import export_weights
from siglip_jax.data.images import ImageSpec
from siglip_jax.errors import UserError
from siglip_jax.models import presets
from siglip_jax.models.weights import build, init_weights, resize_positions
from siglip_jax.train.config_file import load_config
from siglip_jax.train.networks.choice import starting_model
from tests.checkpoints.small import small_model
from tests.checkpoints.test_hf import edit_json
from tests.models.reference import random_inputs

SPEC, WEIGHTS = small_model()
IMAGE_WEIGHTS = {name: array for name, array in WEIGHTS.items() if name.startswith("image/")}
QUANTISED = {"language_model.model.norm.weight": np.zeros(3, "i1")}
# The prefix of the tower's tensors, the other tensors, and what the message calls the model.
HOLDERS = {
    "vision tower": ("vision_model.", {}, "lone SigLIP vision tower"),
    "vision tower, unprefixed": ("", {}, "lone SigLIP vision tower"),
    "classifier": ("vision_model.", {"classifier.bias": np.zeros(3, "f4")}, "image classifier"),
    "paligemma": ("vision_tower.vision_model.", QUANTISED, "holds a SigLIP vision tower"),
    "gemma3": ("model.vision_tower.", QUANTISED, "'gemma3' model that holds"),
}


def saved_as(kind, folder, head=True):
    export_hf(SPEC, WEIGHTS, folder)
    prefix, others, _ = HOLDERS[kind]
    tower = {
        prefix + name.removeprefix("vision_model."): tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
        if name.startswith("vision_model.") and (head or ".head." not in name)
    }
    save_file(tower | others, folder / "model.safetensors")
    whole = json.loads((folder / "config.json").read_text())
    config = whole["vision_config"] | {"model_type": "siglip_vision_model"}
    if kind == "classifier":
        config = whole | {"architectures": ["SiglipForImageClassification"]}
    elif others:
        config = {"model_type": kind, "vision_config": config}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").unlink()
    return str(folder)


def assert_is_the_tower(backbone):
    assert (backbone.config, backbone.resample) == (SPEC.config.image, "bicubic")
    np.testing.assert_equal(backbone.read_weights(), jax.device_get(IMAGE_WEIGHTS))


@pytest.mark.parametrize("kind", HOLDERS)
def test_it_is_named_as_a_model_and_serves_as_a_tower(kind, tmp_path):
    folder = saved_as(kind, tmp_path / "model")
    with pytest.raises(UserError, match=f"{HOLDERS[kind][2]}.* --model.image_tower {folder}$"):
        read_spec(folder)
    assert_is_the_tower(open_image_backbone(folder, None, 256))


def test_a_whole_siglip_serves_at_any_size(tmp_path):
    export_hf(SPEC, WEIGHTS, tmp_path / "model")
    assert_is_the_tower(open_image_backbone(str(tmp_path / "model"), None, 256))
    larger = open_image_backbone(str(tmp_path / "model"), 28, 256)
    config, weights = resize_positions(SPEC.config, IMAGE_WEIGHTS, 28)
    assert larger.config == config.image
    np.testing.assert_equal(larger.read_weights(), jax.device_get(weights))


def test_only_the_towers_shards_are_needed(tmp_path):
    folder = saved_as("paligemma", tmp_path)
    shards = dict.fromkeys(load_file(tmp_path / "model.safetensors"), "1.safetensors")
    (tmp_path / "model.safetensors").rename(tmp_path / "1.safetensors")
    index = {"weight_map": shards | dict.fromkeys(QUANTISED, "2.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_is_the_tower(open_image_backbone(folder, None, 256))


def test_timms_tower(tmp_path, monkeypatch):
    image = SPEC.config.image
    monkeypatch.setitem(presets.VARIANTS, "B", tuple(vars(image).values())[2:])
    tensors = export_weights(WEIGHTS, open_clip.NAMING, SPEC.config)
    trunk = {n.removeprefix("visual.trunk."): t for n, t in tensors.items() if "trunk" in n}
    save_file(trunk | {"head.bias": np.zeros(3, "f4")}, tmp_path / "model.safetensors")
    name = f"vit_base_patch{image.patch_size}_siglip_{image.size}"
    (tmp_path / "config.json").write_text(json.dumps({"architecture": name}))
    with pytest.raises(UserError, match=f"timm's '{name}'.* --model.image_tower"):
        read_spec(tmp_path)
    assert_is_the_tower(open_image_backbone(str(tmp_path), None, 256))


def test_a_tower_without_its_head_starts_as_the_mean_of_its_patches(tmp_path):
    backbone = open_image_backbone(saved_as("gemma3", tmp_path, head=False), None, 256)
    pixels, _ = random_inputs(SPEC.config, 3)

    @jax.jit
    def both(given):
        tower = build(SPEC.config, init_weights(SPEC.config, jax.random.key(0)) | given).image
        return tower(pixels), build(SPEC.config, WEIGHTS).patch_features(pixels)

    pooled, patches = both(backbone.read_weights())
    np.testing.assert_allclose(pooled, patches.mean(axis=1), atol=1e-5)


def test_a_run_starts_with_the_tower_and_its_preprocessing(tmp_path):
    tower = saved_as("vision tower", tmp_path / "tower")
    SPEC.save(run := tmp_path / "run")
    choice = {"model.image_tower": tower, "model.text_tower": None, "model.tokenizer": str(run)}
    spec, weights = starting_model(load_config("clip", choice), source=None)
    assert (spec.config.image, spec.image) == (SPEC.config.image, ImageSpec(14, "bicubic"))
    np.testing.assert_equal(weights, jax.device_get(IMAGE_WEIGHTS))
    with pytest.raises(UserError, match=f"--init {run}, and add --init_text false"):
        open_image_backbone(str(run), None, 256)


def test_a_tower_with_other_preprocessing_is_refused(tmp_path):
    folder = saved_as("vision tower", tmp_path)
    edit_json(tmp_path / "preprocessor_config.json", {"image_mean": [0.48, 0.46, 0.41]})
    with pytest.raises(UserError, match="image_mean"):
        open_image_backbone(folder, None, 256)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "siglip_text_model"}, "lone SigLIP text tower.*patch16-224$"),
        ({"model_type": "siglip2_vision_model"}, "NaFlex"),
        ({"model_type": "clip", "vision_config": {}}, "'clip' model; give a two-tower.*224$"),
        ({"model_type": "llava", "vision_config": {"model_type": "clip_vision_model"}}, "224$"),
        ({"model_type": "bert"}, "--model.text_tower"),
        (
            {"model_type": "vit", "architectures": ["ViTForImageClassification"]},
            "image classifier on a 'vit' tower.*--model.image_tower",
        ),
        ({"architecture": "resnet50"}, "timm's 'resnet50'.*224$"),
        ({}, "has no model_type"),
    ],
)
def test_others_are_named_and_offered_only_what_works(config, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        read_spec(tmp_path)


def test_an_adapter_is_named_with_the_way_to_merge_it(tmp_path):
    (adapter := tmp_path / "checkpoint-500").mkdir()
    config = {
        "base_model_name_or_path": "google/siglip-base-patch16-224",
        "auto_mapping": {"base_model_class": "SiglipVisionModel"},
    }
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    message = r"PEFT adapter.*SiglipVisionModel.from_pretrained\('google/siglip-base.*merge_and_"
    for open_it in (read_spec, lambda folder: open_image_backbone(str(folder), None, 256)):
        with pytest.raises(UserError, match=message):
            open_it(adapter)
        with pytest.raises(UserError, match=f"folders inside it, such as {adapter}"):
            open_it(tmp_path)
    (adapter / "config.json").write_text('{"model_type": "siglip"}')
    with pytest.raises(UserError, match=message):
        read_spec(adapter)


def test_open_clips_model_loads_beside_timms_config(tmp_path):
    from huggingface_hub import hf_hub_download

    shutil.copy(hf_hub_download("timm/ViT-B-16-SigLIP", "open_clip_config.json"), tmp_path)
    (tmp_path / "config.json").write_text('{"architecture": "vit_base_patch16_siglip_224"}')
    assert read_spec(tmp_path).config == presets.PRESETS["B/16"]
