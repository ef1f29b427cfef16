"""The sizes of a model, and how it is run."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from siglip_jax.errors import UserError

DTYPES = ("float32", "bfloat16", "float16")
REMAT_POLICIES = ("none", "dots", "full")


@dataclass(frozen=True)
class ImageTowerConfig:
    """A ViT with attention pooling. Its width is that of the embeddings."""

    size: int
    patch_size: int
    width: int
    depth: int
    heads: int
    mlp_dim: int

    def __post_init__(self) -> None:
        _check_tower("image", self)
        if self.size < self.patch_size:
            raise UserError(f"image size {self.size} is below the patch size {self.patch_size}")

    @property
    def grid(self) -> int:
        """Patches along one side. Pixels left over are unused, as at 384 px with patches of 14."""
        return self.size // self.patch_size

    @property
    def length(self) -> int:
        return self.grid**2


@dataclass(frozen=True)
class TextTowerConfig:
    """An unmasked transformer, pooled at its last position and projected to the image width."""

    length: int
    vocab_size: int
    width: int
    depth: int
    heads: int
    mlp_dim: int

    def __post_init__(self) -> None:
        _check_tower("text", self)


TowerConfig = ImageTowerConfig | TextTowerConfig


def _check_tower(name: str, tower: TowerConfig) -> None:
    for field, value in dataclasses.asdict(tower).items():
        if not isinstance(value, int) or value < 1:
            raise UserError(f"{name} {field} is {value!r}; it must be a positive integer")
    if tower.width % tower.heads:
        raise UserError(f"{name} width {tower.width} is no multiple of its {tower.heads} heads")


@dataclass(frozen=True)
class ModelConfig:
    image: ImageTowerConfig
    text: TextTowerConfig


@dataclass(frozen=True)
class Compute:
    """How a model runs. None of this changes the names or shapes of its `Weights`.

    Attributes:
        dtype: Of products and activations. Weights, norms and softmax stay in float32.
        remat: What each layer recomputes in the backward pass: nothing ("none"), all but
            the products with its kernels ("dots"), or everything ("full").
        dropout: The fraction of activations dropped, when the caller gives keys.
        patch_drop: The fraction of an image's patches left out, when the caller gives keys.
        unroll: Compile each layer separately instead of scanning over one. That takes longer,
            but spares the CPU a copy of every layer's weights and activations.
        fused_attention: Use cuDNN's attention where the GPU, dtype and head size allow it.
        layer_sharding: Where a layer's weights are brought while it runs. Under FSDP, that is
            whole on every device.
    """

    dtype: str = "float32"
    remat: str = "none"
    dropout: float = 0.0
    patch_drop: float = 0.0
    unroll: bool = False
    fused_attention: bool = True
    layer_sharding: Any = None

    def __post_init__(self) -> None:
        for name, choices in (("dtype", DTYPES), ("remat", REMAT_POLICIES)):
            if (value := getattr(self, name)) not in choices:
                raise UserError(f"{name} is {value!r}; choose one of {', '.join(choices)}")
        for name in ("dropout", "patch_drop"):
            if not 0 <= (value := getattr(self, name)) < 1:
                raise UserError(f"{name} is {value}; it must be at least 0 and below 1")

    def kept_patches(self, image: ImageTowerConfig) -> int:
        return max(1, round(image.length * (1 - self.patch_drop)))


PLAIN = Compute()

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
}
