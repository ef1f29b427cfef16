"""Every setting of a training run, with its default."""

import math
from dataclasses import dataclass, field
from typing import Literal

from siglip_jax.data.config import DataConfig
from siglip_jax.errors import UserError


def _require(section: str, rules: dict[str, bool]) -> None:
    for rule, holds in rules.items():
        if not holds:
            raise UserError(section + rule)


@dataclass(frozen=True)
class TowerSizes:
    """Changes to one tower of the preset."""

    width: int | None = None
    depth: int | None = None
    heads: int | None = None
    mlp_dim: int | None = None


@dataclass(frozen=True)
class ImageSizes(TowerSizes):
    size: int | None = None  # with `init`, position embeddings are resized to suit
    patch_size: int | None = None


@dataclass(frozen=True)
class TextSizes(TowerSizes):
    length: int | None = None
    vocab_size: int | None = None


@dataclass(frozen=True)
class ModelChoice:
    preset: str = "B/16"  # for the towers that `init` does not supply
    image: ImageSizes = ImageSizes()
    text: TextSizes = TextSizes()
    tokenizer: str | None = None  # a MODEL to borrow it from; by default learnt from the captions


@dataclass(frozen=True)
class ComputeConfig:
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # fp32 on a CPU, else bf16
    remat: Literal["none", "dots", "full"] = "none"
    unroll: bool = False  # compile each layer separately instead of scanning
    fsdp: int = 1  # the devices that share one copy of the weights and optimiser state
    peak_tflops: float | None = None  # of one device, for `mfu`; by default looked up or measured


@dataclass(frozen=True)
class LossConfig:
    kind: Literal["sigmoid", "softmax"] = "sigmoid"
    # Where t and b start. By default: as in `init`, or else t = 10 (1/0.07 for softmax) and b
    # calibrated on the first batch.
    scale: float | None = None
    bias: float | Literal["calibrated", "prior"] | None = None
    match_repeats: bool = True  # pairs that share a picture or a caption count as matches
    focal_gamma: float = 0.0  # softmax only

    def __post_init__(self) -> None:
        _require(
            "loss.",
            {
                "scale must be positive": self.scale is None or 0 < self.scale < math.inf,
                "bias must be finite": not isinstance(self.bias, float) or math.isfinite(self.bias),
                "focal_gamma must not be negative": self.focal_gamma >= 0,
                "focal_gamma needs loss.kind softmax": self.kind == "softmax"
                or not self.focal_gamma,
            },
        )


@dataclass(frozen=True)
class OptimizerConfig:
    kind: Literal["adamw", "adafactor", "lion", "muon"] = "adamw"
    learning_rate: float = 1e-3
    warmup: float = 0.05  # the share of all steps; a cosine decay to zero follows
    weight_decay: float = 0.1  # times the learning rate, on kernels only
    b1: float = 0.9
    b2: float = 0.95
    clip_norm: float = 1.0
    image_lr_factor: float = 1.0
    text_lr_factor: float = 1.0
    decay_image: bool = True  # the paper turns this off for a pretrained image tower

    def __post_init__(self) -> None:
        rates = "learning_rate", "weight_decay", "image_lr_factor", "text_lr_factor"
        _require(
            "optimizer.",
            {f"{name} must be 0 or more": 0 <= getattr(self, name) < math.inf for name in rates}
            | {
                "warmup is a share of the steps, from 0 to 1": 0 <= self.warmup <= 1,
                "b1 and b2 must be at least 0 and below 1": 0 <= self.b1 < 1 and 0 <= self.b2 < 1,
                "clip_norm must be positive": self.clip_norm > 0,
            },
        )


@dataclass(frozen=True)
class ClusterConfig:
    """How hosts find each other: `auto` on Cloud TPU and Slurm, or else the other three keys."""

    auto: bool = False
    coordinator: str | None = None  # ADDRESS:PORT of host 0
    hosts: int = 1
    host: int = 0

    def __post_init__(self) -> None:
        _require(
            "cluster.",
            {
                "host must be at least 0 and below cluster.hosts": 0 <= self.host < self.hosts,
                "hosts above 1 needs cluster.coordinator": self.hosts == 1
                or bool(self.coordinator),
                "auto excludes cluster.coordinator": not (self.auto and self.coordinator),
            },
        )


_POSITIVE = (
    *("steps", "epochs", "micro_batch_size", "lora_rank"),
    *("log_every", "checkpoint_every", "keep_checkpoints", "eval_every", "eval_limit"),
)


@dataclass(frozen=True)
class TrainConfig:
    steps: int | None = None
    epochs: float | None = None  # used only if `steps` is not set
    batch_size: int = 256  # over all devices
    micro_batch_size: int | None = None  # over all devices; changes memory, not the result
    batch_ramp: dict[int, int] = field(default_factory=dict)  # {until this step: batch size}
    seed: int = 0

    init: str | None = None  # a MODEL to start from
    init_text: bool = True  # false: take only the image tower and the tokenizer from `init`
    lock_image: bool = False  # LiT: the image tower is frozen
    cache_images: bool = True  # a locked tower embeds each picture once, if nothing augments it
    lora_rank: int | None = None  # train low-rank adapters, t and b, and nothing else
    dropout: float = 0.0
    patch_drop: float = 0.0

    log_every: int = 10
    checkpoint_every: int = 1000
    keep_checkpoints: int = 2
    eval_every: int | None = None  # by default only at the end
    eval_limit: int | None = None  # the most records that an evaluation reads
    profile_steps: int = 0  # trace this many steps, after the first few

    model: ModelChoice = ModelChoice()
    data: DataConfig = field(default_factory=DataConfig)
    loss: LossConfig = LossConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    compute: ComputeConfig = ComputeConfig()
    cluster: ClusterConfig = ClusterConfig()

    def __post_init__(self) -> None:
        for name in _POSITIVE:
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise UserError(f"{name} must be positive, not {value}")
        builds_on_a_model = self.lock_image or self.lora_rank or not self.init_text
        if not self.init and (builds_on_a_model or self.init == ""):
            raise UserError("this config starts from a trained model: give it with --init MODEL")
        _require(
            "",
            {
                "set steps or epochs": bool(self.steps or self.epochs),
                "batch_size must be at least 2, to hold a negative": min(self.batch_sizes) >= 2,
                "seed must be from 0 to 2**31 - 1": 0 <= self.seed < 2**31,
                "lora_rank needs init_text true": self.init_text or not self.lora_rank,
            },
        )

    @property
    def batch_sizes(self) -> set[int]:
        return {self.batch_size, *self.batch_ramp.values()}

    def batch_size_at(self, step: int) -> int:
        """The size of the batch that follows `step` finished steps."""
        ahead = [until for until in self.batch_ramp if step < until]
        return self.batch_ramp[min(ahead)] if ahead else self.batch_size
