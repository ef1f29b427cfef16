"""Named model sizes."""

from siglip_jax.models.config import (
    BertConfig,
    ImageTowerConfig,
    ModelConfig,
    ResNetConfig,
    TextTowerConfig,
    VitConfig,
)

# Width, depth, heads and MLP width.
VARIANTS = {
    "Ti": (192, 12, 3, 768),
    "S": (384, 12, 6, 1536),
    "B": (768, 12, 12, 3072),
    "L": (1024, 24, 16, 4096),
    "So400m": (1152, 27, 16, 4304),
    "g-opt": (1536, 40, 16, 6144),
}


def _preset(
    variant: str, patch_size: int, size: int, text: str | None = None, vocab_size: int = 32_000
) -> ModelConfig:
    return ModelConfig(
        ImageTowerConfig(size, patch_size, *VARIANTS[variant]),
        TextTowerConfig(64, vocab_size, *VARIANTS[text or variant]),
    )


PRESETS: dict[str, ModelConfig] = {
    "tiny": ModelConfig(
        ImageTowerConfig(size=32, patch_size=8, width=64, depth=2, heads=2, mlp_dim=256),
        TextTowerConfig(length=16, vocab_size=1024, width=64, depth=2, heads=2, mlp_dim=256),
    ),
    "Ti/16": _preset("Ti", 16, 224),
    "S/16": _preset("S", 16, 224),
    "B/32": _preset("B", 32, 256),
    "B/16": _preset("B", 16, 224),
    "L/16": _preset("L", 16, 256),
    "So400m/16": _preset("So400m", 16, 256),
    "So400m/14": _preset("So400m", 14, 224),
    "g-opt/16": _preset("g-opt", 16, 256, text="So400m", vocab_size=256_000),
    "ResNet-50+BERT": ModelConfig(ResNetConfig(), BertConfig(64, 30_522, *VARIANTS["B"])),
    "ViT+BERT": ModelConfig(
        VitConfig(224, 16, *VARIANTS["B"]), BertConfig(64, 30_522, *VARIANTS["B"])
    ),
}
