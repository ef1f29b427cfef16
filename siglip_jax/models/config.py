"""The sizes of a model, and how it is run."""

import abc
import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import numpy as np

from siglip_jax.errors import UserError, require

if TYPE_CHECKING:  # ONNX exports are described by these classes, and run without JAX.
    from jax.sharding import AbstractMesh, Mesh

    from siglip_jax.hardware import Chip

DTYPES = ("float32", "bfloat16", "float16")
REMAT_POLICIES = ("none", "dots", "full")
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class LayerStyle(NamedTuple):
    """How one family's transformer layers differ from another's. The defaults are SigLIP's."""

    epsilon: float = 1e-6
    exact_gelu: bool = False
    norm_after: bool = False  # after each residual sum, not before each branch


@dataclass(frozen=True)
class TowerConfig(abc.ABC):
    """A tower's sizes, as model.json stores them under its `kind`."""

    side: ClassVar[str]
    kind: ClassVar[str]
    style = LayerStyle()  # of its transformer layers, if it has any

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name, value = f"{self.side} {field.name}", getattr(self, field.name)
            if field.type is int and (not isinstance(value, int) or value < 1):
                raise UserError(f"{name} is {value!r}; it must be a positive integer")
            if isinstance(value, list):  # from JSON; `jit` needs a config that can be hashed
                object.__setattr__(self, field.name, tuple(value))
        width, heads = vars(self).get("width", 0), vars(self).get("heads", 1)
        require(not width % heads, f"{self.side} width {width} is no multiple of its {heads} heads")

    @abc.abstractmethod
    def example(self) -> np.ndarray:
        """One input, with the shape and type that an exported tower takes."""

    @property
    def embedding_width(self) -> int:
        """A text tower's head projects to that of the image tower instead."""
        return vars(self).get("projection") or vars(self)["width"]

    @property
    def widest_activation(self) -> int:
        """Its elements, for one example. Inference chooses its batch size by this."""
        return self.example().size


@dataclass(frozen=True)
class ImageConfig(TowerConfig):
    """Of any image tower. It needs a field `projection` or `width`, for that of the embeddings."""

    side = "image"
    size: int

    def example(self) -> np.ndarray:
        return np.zeros((self.size, self.size, 3), np.uint8)


@dataclass(frozen=True)
class ImageTowerConfig(ImageConfig):
    """SigLIP's ViT with attention pooling. Its width is that of the embeddings."""

    kind = "siglip"
    patch_size: int
    width: int
    depth: int
    heads: int
    mlp_dim: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size < self.patch_size:
            raise UserError(f"image size {self.size} is below the patch size {self.patch_size}")

    @property
    def grid(self) -> int:
        """Patches along one side. Pixels left over are unused, as at 384 px with patches of 14."""
        return self.size // self.patch_size

    @property
    def length(self) -> int:
        return self.grid**2

    @property
    def widest_activation(self) -> int:
        return self.length * self.mlp_dim


@dataclass(frozen=True)
class VitConfig(ImageTowerConfig):
    """A ViT that is pooled at a class token and then projected, as from ViT, MAE and DINOv2."""

    kind = "vit"
    projection: int = 256
    norm_epsilon: float = 1e-12
    layer_scale: bool = False
    pixel_mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    pixel_std: tuple[float, ...] = (0.5, 0.5, 0.5)

    @property
    def style(self) -> LayerStyle:  # type: ignore[override]
        return LayerStyle(self.norm_epsilon, exact_gelu=True)


class Convolution(NamedTuple):
    name: str
    side: int
    inputs: int
    outputs: int
    stride: int


@dataclass(frozen=True)
class ResNetConfig(ImageConfig):
    """A ResNet whose pooled features are projected. The defaults are ResNet-50's."""

    kind = "resnet"
    size: int = 224
    projection: int = 256
    stem: int = 64
    widths: tuple[int, ...] = (256, 512, 1024, 2048)
    depths: tuple[int, ...] = (3, 4, 6, 3)
    pixel_mean: tuple[float, ...] = IMAGENET_MEAN
    pixel_std: tuple[float, ...] = IMAGENET_STD

    @property
    def width(self) -> int:
        return self.widths[-1]

    @property
    def widest_activation(self) -> int:
        return (self.size // 2) ** 2 * self.stem

    def blocks(self) -> list[list[Convolution]]:
        """The stem, and then the layers of each bottleneck."""
        blocks, inputs = [[Convolution("stem", 7, 3, self.stem, 2)]], self.stem
        for stage, (width, depth) in enumerate(zip(self.widths, self.depths, strict=True)):
            for index in range(depth):
                name, narrow = f"{stage}/{index}", width // 4
                stride = 2 if stage and not index else 1
                layers = [
                    Convolution(f"{name}/reduce", 1, inputs, narrow, 1),
                    Convolution(f"{name}/mix", 3, narrow, narrow, stride),
                    Convolution(f"{name}/expand", 1, narrow, width, 1),
                ]
                if inputs != width or stride != 1:
                    layers.append(Convolution(f"{name}/shortcut", 1, inputs, width, stride))
                blocks.append(layers)
                inputs = width
        return blocks


@dataclass(frozen=True)
class TextTowerConfig(TowerConfig):
    """SigLIP's unmasked transformer, pooled at its last position and projected."""

    side = "text"
    kind = "siglip"
    length: int
    vocab_size: int
    width: int
    depth: int
    heads: int
    mlp_dim: int

    def example(self) -> np.ndarray:
        return np.zeros(self.length, np.int32)

    @property
    def widest_activation(self) -> int:
        return self.length * self.mlp_dim


@dataclass(frozen=True)
class BertConfig(TextTowerConfig):
    """BERT, which ignores padding, pooled at its first token and projected."""

    kind = "bert"
    style = LayerStyle(1e-12, exact_gelu=True, norm_after=True)


TransformerConfig = ImageTowerConfig | TextTowerConfig
# The kinds that can be described without JAX. `towers.base.tower_for` adds any other.
IMAGE_KINDS: dict[str, Any] = {c.kind: c for c in (ImageTowerConfig, VitConfig, ResNetConfig)}
TEXT_KINDS: dict[str, Any] = {c.kind: c for c in (TextTowerConfig, BertConfig)}


@dataclass(frozen=True)
class ModelConfig:
    image: ImageConfig
    text: TextTowerConfig

    @property
    def width(self) -> int:
        """Of the embeddings."""
        return self.image.embedding_width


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
        fused_attention: Use cuDNN's attention where the GPU, dtype and head size allow it. With
            "required", anything that does not allow it is an error.
        chip: What the model is to run on; by default the devices at hand.
        mesh: A `sharding.training_mesh`, over all of which the examples are spread.
    """

    dtype: str = "float32"
    remat: str = "none"
    dropout: float = 0.0
    patch_drop: float = 0.0
    unroll: bool = False
    fused_attention: bool | Literal["required"] = True
    chip: "Chip | None" = None
    mesh: "Mesh | AbstractMesh | None" = None

    def __post_init__(self) -> None:
        for name, choices in (("dtype", DTYPES), ("remat", REMAT_POLICIES)):
            if (value := getattr(self, name)) not in choices:
                raise UserError(f"{name} is {value!r}; choose one of {', '.join(choices)}")
        if (fused := self.fused_attention) not in (True, False, "required"):
            raise UserError(f"fused_attention is {fused!r}; choose True, False or 'required'")
        for name in ("dropout", "patch_drop"):
            if not 0 <= (value := getattr(self, name)) < 1:
                raise UserError(f"{name} is {value}; it must be at least 0 and below 1")


PLAIN = Compute()
