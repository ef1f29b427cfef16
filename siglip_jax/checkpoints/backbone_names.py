"""transformers' names for the weights of single towers."""

from siglip_jax.checkpoints.naming import Naming, nest
from siglip_jax.models.config import ResNetConfig

_LAYER = "encoder.layer.{layer}."
_DENSE_MLP = {"mlp/up": "intermediate.dense.", "mlp/down": "output.dense."}


def _attention(module: str) -> dict[str, str]:
    inputs = {
        f"attention/{part}": f"attention.{module}.{part}." for part in ("query", "key", "value")
    }
    return inputs | {"attention/out": "attention.output.dense."}


def _vit(layer: dict[str, str]) -> Naming:
    return Naming(
        {
            "image/class": "class",
            "image/positions": "positions",
            "image/patches": "embeddings.patch_embeddings.projection.",
            **nest("image/layers", _LAYER, _attention("attention") | layer),
            "image/norm": "layernorm.",
        },
        torch=True,
    )


VIT = _vit({"attention_norm": "layernorm_before.", "mlp_norm": "layernorm_after.", **_DENSE_MLP})
DINOV2 = _vit(
    {
        "attention_norm": "norm1.",
        "attention_gain": "layer_scale1.lambda1",
        "mlp_norm": "norm2.",
        "mlp/up": "mlp.fc1.",
        "mlp/down": "mlp.fc2.",
        "mlp_gain": "layer_scale2.lambda1",
    }
)
_BERT_NORMS = {"attention_norm": "attention.output.LayerNorm.", "mlp_norm": "output.LayerNorm."}
BERT = Naming(
    {
        "text/tokens": "embeddings.word_embeddings.weight",
        "text/positions": "positions",
        "text/norm": "embeddings.LayerNorm.",
        **nest("text/layers", _LAYER, _attention("self") | _BERT_NORMS | _DENSE_MLP),
    },
    torch=True,
)


def resnet(config: ResNetConfig) -> Naming:
    parts = {"reduce": "layer.0", "mix": "layer.1", "expand": "layer.2", "shortcut": "shortcut"}
    leaves = {
        "kernel": "convolution.weight",
        "scale": "normalization.weight",
        **{leaf: f"normalization.{leaf}" for leaf in ("bias", "running_mean", "running_var")},
    }
    names = nest("image/stem", "embedder.embedder.", leaves)
    for block in config.blocks()[1:]:
        for layer in block:
            stage, index, part = layer.name.split("/")
            theirs = f"encoder.stages.{stage}.layers.{index}.{parts[part]}."
            names |= nest(f"image/{layer.name}", theirs, leaves)
    return Naming(names, torch=True)
