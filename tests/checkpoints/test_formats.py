import dataclasses
import json

import huggingface_hub
import numpy as np
import pytest

from siglip_jax.checkpoints.formats import read_model, read_spec
from siglip_jax.errors import UserError
from tests.inference.samples import SIGLIP, TEXTS
from tests.models.reference import ODD, random_weights

CONFIG = dataclasses.replace(ODD, text=dataclasses.replace(ODD.text, vocab_size=32_000))
CONFIG = dataclasses.replace(CONFIG, image=dataclasses.replace(ODD.image, size=12))


def big_vision_tensors(config, weights, scanned):
    """Our weights under big_vision's names and in its shapes."""
    tensors = {
        "t": weights["log_scale"][None],
        "b": weights["bias"][None],
        "img/pos_embedding": weights["image/positions"][None],
        "img/MAPHead_0/probe": weights["image/pool/probe"][None],
        "txt/pos_embedding": weights["text/positions"][None],
        "txt/Embed_0/embedding": weights["text/tokens"],
    }
    renames = {
        "image/patches": "img/embedding",
        "image/layers": "img/Transformer/encoderblock",
        "image/norm": "img/Transformer/encoder_norm",
        "image/pool/mlp_norm": "img/MAPHead_0/LayerNorm_0",
        "image/pool": "img/MAPHead_0",
        "text/layers": "txt/Encoder_0/encoderblock",
        "text/norm": "txt/Encoder_0/encoder_norm",
        "text/head": "txt/head",
        "attention_norm": "LayerNorm_0",
        "mlp_norm": "LayerNorm_1",
        "attention": "MultiHeadDotProductAttention_0",
        "mlp/up": "MlpBlock_0/Dense_0",
        "mlp/down": "MlpBlock_0/Dense_1",
    }
    for name, value in weights.items():
        if not name.endswith(("/kernel", "/bias", "/scale")):
            continue
        tower = getattr(config, name.split("/")[0])
        if name == "image/patches/kernel":
            value = value.reshape(tower.patch_size, tower.patch_size, 3, -1)
        elif name.endswith("out/kernel"):
            value = value.reshape(*value.shape[:-2], tower.heads, -1, tower.width)
        elif name.split("/")[-2] in ("query", "key", "value"):
            value = value.reshape(*value.shape[:-1], tower.heads, -1)
        for ours, theirs in renames.items():
            name = name.replace(ours, theirs)
        if "encoderblock" in name and not scanned:
            for index, layer in enumerate(value):
                tensors[name.replace("encoderblock", f"encoderblock_{index}")] = layer
        else:
            tensors[name] = value
    return tensors


@pytest.mark.parametrize(
    ("scanned", "prefix"), [(True, "params/"), (False, "params/"), (False, "")]
)
def test_big_vision(scanned, prefix, tmp_path):
    weights = random_weights(CONFIG)
    tensors = big_vision_tensors(CONFIG, weights, scanned)
    np.savez(tmp_path / "model.npz", **{prefix + name: value for name, value in tensors.items()})
    spec, loaded = read_model(tmp_path / "model.npz")
    assert spec.config == CONFIG
    assert all(np.array_equal(loaded[name], weights[name]) for name in weights)
    assert spec.tokenizer.backend.encode("A cat.").tokens == ["▁", "a", "▁cat", *["</s>"] * 4]


def test_the_multilingual_so400m_has_no_text_head(tmp_path):
    text = dataclasses.replace(CONFIG.text, vocab_size=250_000, width=CONFIG.image.width)
    config = dataclasses.replace(CONFIG, text=text)
    tensors = big_vision_tensors(config, random_weights(config), scanned=True)
    del tensors["txt/head/kernel"], tensors["txt/head/bias"]
    np.savez(tmp_path / "model.npz", **tensors)
    (tmp_path / "spiece.model").symlink_to(huggingface_hub.hf_hub_download(SIGLIP, "spiece.model"))
    _, weights = read_model(tmp_path / "model.npz")
    np.testing.assert_array_equal(weights["text/head/kernel"], np.eye(text.width))
    assert not weights["text/head/bias"].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"img/embedding/kernel": np.zeros((48, 24))}, "NaFlex"),
        ({"img/cls": np.zeros(24)}, "no place for: img/cls"),
        ({"txt/Embed_0/embedding": np.zeros((77, 20))}, "no released tokenizer has 77"),
        ({"t": np.array([{}])}, "allow_pickle=False"),
    ],
)
def test_other_npz_files_are_refused(change, message, tmp_path):
    tensors = big_vision_tensors(CONFIG, random_weights(CONFIG), scanned=True)
    np.savez(tmp_path / "model.npz", **tensors | change)
    with pytest.raises(UserError, match=message):
        read_model(tmp_path / "model.npz")


def test_open_clips_copy_is_the_same_model():
    spec, weights = read_model("timm/ViT-B-16-SigLIP")
    expected_spec, expected = read_model(SIGLIP)
    assert spec.describe() == expected_spec.describe()
    np.testing.assert_array_equal(spec.tokenizer(TEXTS), expected_spec.tokenizer(TEXTS))
    assert [name for name in expected if not np.array_equal(weights[name], expected[name])] == []


@pytest.mark.parametrize(
    ("tower", "message"), [("naflexvit_base_patch16_siglip", "NaFlex"), (None, "CLIP image tower")]
)
def test_other_open_clip_models_are_refused(tower, message, tmp_path):
    config = {"model_cfg": {"vision_cfg": {"timm_model_name": tower}, "text_cfg": {}}}
    (tmp_path / "open_clip_config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        read_spec(tmp_path)


def test_a_cached_model_needs_no_network(monkeypatch):
    expected = read_spec(SIGLIP)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", None)
    assert read_spec(SIGLIP).config == expected.config


def test_paths_that_hold_no_model(tmp_path):
    (tmp_path / "model.pt").touch()
    for name, message in {
        "": "holds no model",
        "typo": "no such file or folder",
        "model.pt": "is a file",
        "typo.npz": "is missing",
    }.items():
        with pytest.raises(UserError, match=message):
            read_model(tmp_path / name)
