"""open_clip's SigLIP checkpoints: a timm image tower and open_clip's own text tower."""

import functools

from siglip_jax.checkpoints.files import parsing, read_json
from siglip_jax.checkpoints.foreign import Checkpoint, naflex_error, require_settings
from siglip_jax.checkpoints.location import Location
from siglip_jax.checkpoints.naming import Naming, nest
from siglip_jax.checkpoints.other_models import TIMM_NAME, TIMM_VARIANTS, TWO_TOWERS
from siglip_jax.checkpoints.released_tokenizers import read_released_tokenizer
from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.checkpoints.tensors import find_safetensors
from siglip_jax.data.images import ImageSpec
from siglip_jax.errors import UserError
from siglip_jax.models.config import ImageTowerConfig, ModelConfig, TextTowerConfig
from siglip_jax.models.presets import VARIANTS
from siglip_jax.storage import Path

TEXT_SETTINGS = {"no_causal_mask": True, "pool_type": "last"}
PIXEL_SETTINGS = {"mean": [0.5] * 3, "std": [0.5] * 3, "resize_mode": "squash"}

_QKV = ("attention/query", "attention/key", "attention/value")
_TIMM_MLP = {"mlp/up": "mlp.fc1.", "mlp/down": "mlp.fc2."}
_IMAGE_LAYER = {
    "attention_norm": "norm1.",
    **dict.fromkeys(_QKV, "attn.qkv."),
    "attention/out": "attn.proj.",
    "mlp_norm": "norm2.",
    **_TIMM_MLP,
}
_POOL = {
    "probe": "latent",
    "attention/query": "q.",
    "attention/key": "kv.",
    "attention/value": "kv.",
    "attention/out": "proj.",
    "mlp_norm": "norm.",
    **_TIMM_MLP,
}
_TEXT_LAYER = {
    "attention_norm": "ln_1.",
    **dict.fromkeys(_QKV, "attn.in_proj_"),
    "attention/out": "attn.out_proj.",
    "mlp_norm": "ln_2.",
    "mlp/up": "mlp.c_fc.",
    "mlp/down": "mlp.c_proj.",
}
NAMING = Naming(
    {
        "log_scale": "logit_scale",
        "bias": "logit_bias",
        "image/patches": "visual.trunk.patch_embed.proj.",
        "image/positions": "visual.trunk.pos_embed",
        **nest("image/layers", "visual.trunk.blocks.{layer}.", _IMAGE_LAYER),
        "image/norm": "visual.trunk.norm.",
        **nest("image/pool", "visual.trunk.attn_pool.", _POOL),
        "text/tokens": "text.token_embedding.weight",
        "text/positions": "text.positional_embedding",
        **nest("text/layers", "text.transformer.resblocks.{layer}.", _TEXT_LAYER),
        "text/norm": "text.ln_final.",
        "text/head": "text.text_projection.",
    },
    torch=True,
)


def open_open_clip(location: Location, config_file: Path) -> Checkpoint:
    stored = read_json(config_file)
    with parsing(config_file):
        image, text = stored["model_cfg"]["vision_cfg"], stored["model_cfg"]["text_cfg"]
        tower = image.get("timm_model_name") or "CLIP"
        if "naflex" in tower:
            raise naflex_error(location)
        if not (named := TIMM_NAME.fullmatch(tower)):
            raise UserError(f"{location} has a {tower} image tower; give {TWO_TOWERS}")
        pixels = stored.get("preprocess_cfg", {})
        require_settings(location, text | pixels, TEXT_SETTINGS | PIXEL_SETTINGS)
        variant = VARIANTS[TIMM_VARIANTS[named[1]]]
        config = ModelConfig(
            ImageTowerConfig(image["image_size"], int(named[2]), *variant),
            TextTowerConfig(
                length=text["context_length"],
                vocab_size=text["vocab_size"],
                width=text["width"],
                depth=text["layers"],
                heads=text["heads"],
                mlp_dim=int(text["width"] * text.get("mlp_ratio", 4)),
            ),
        )
    resize = ImageSpec(config.image.size, pixels.get("interpolation", "bicubic"))
    spec = ModelSpec(config, resize, read_released_tokenizer(location, config.text))
    tensors = functools.partial(find_safetensors, location, "open_clip_model")
    return Checkpoint(spec, NAMING, tensors)
