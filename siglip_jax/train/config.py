"""Every setting of a training run, with its default."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Literal, Self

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
    projection: int | None = None  # the embeddings' width, for a tower with a head


@dataclass(frozen=True)
class TextSizes(TowerSizes):
    length: int | None = None
    vocab_size: int | None = None


@dataclass(frozen=True)
class ModelChoice:
    preset: str = "B/16"  # for the towers that `init` does not supply
    image: ImageSizes = ImageSizes()
    text: TextSizes = TextSizes()
    image_tower: str | None = None  # a transformers ResNet, ViT, MAE or DINOv2 to start from
    text_tower: str | None = None  # a transformers BERT to start from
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
    match_repeats: bool = True  # pairs that share a picture or a caption count as matches

    # Where t and b start. By default: as in `init`, or else t = 10 (1/0.07 for softmax) and b
    # calibrated on the first batch. With "none", b is 0 for good.
    scale: float | Literal["teacher"] | None = None
    bias: float | Literal["calibrated", "prior", "teacher", "none"] | None = None
    scale_policy: Literal["learned", "frozen", "dynamic"] = "learned"
    bias_policy: Literal["learned", "frozen", "reset"] = "learned"
    policy_every: int = 1000  # steps between resets of b, and between updates of a dynamic t
    class_bias: bool = False  # a further bias for each class, from its frequency

    focal_gamma: float = 0.0
    direction: Literal["both", "image_to_text", "text_to_image"] = "both"
    negatives: Literal["all", "hardest", "easiest", "random"] = "all"
    keep: int | None = None  # negatives for each image, unless all are kept

    teacher: str | None = None  # a MODEL to distil, or to take t or b from
    teacher_weight: float = 1.0  # of the distillation loss
    label_weight: float = 1.0  # of the loss on the pairs themselves; 0 leaves only distillation

    def __post_init__(self) -> None:
        scale, bias = (x if isinstance(x, float) else 1.0 for x in (self.scale, self.bias))
        is_sigmoid, distils = self.kind == "sigmoid", self.distils
        sigmoid_only = {
            "negatives": self.negatives != "all",
            "bias_policy": self.bias_policy != "learned",
            "teacher": distils,
        }
        _require(
            "loss.",
            {
                f"{key} needs loss.kind sigmoid": is_sigmoid or not on
                for key, on in sigmoid_only.items()
            }
            | {
                "direction needs loss.kind softmax": not is_sigmoid or self.direction == "both",
                "scale must be positive": 0 < scale < math.inf,
                "bias must be finite": math.isfinite(bias),
                "bias none cannot be reset": (self.bias, self.bias_policy) != ("none", "reset"),
                "policy_every must be positive": self.policy_every > 0,
                "focal_gamma must not be negative": self.focal_gamma >= 0,
                "negatives and loss.keep go together": (self.negatives == "all") == (not self.keep),
                "keep must be positive": self.keep is None or self.keep > 0,
                "teacher is not set": bool(self.teacher)
                or "teacher" not in (self.scale, self.bias),
                "weights must not be negative": min(self.label_weight, self.teacher_weight) >= 0,
                "label_weight 0 needs a loss.teacher": distils or self.label_weight > 0,
            },
        )

    @property
    def distils(self) -> bool:
        return bool(self.teacher and self.teacher_weight)

    def learns(self, name: str) -> bool:
        """Whether the optimiser moves "log_scale", or "bias"."""
        if name == "log_scale":
            return self.scale_policy == "learned"
        return self.kind == "sigmoid" and self.bias != "none" and self.bias_policy != "frozen"


@dataclass(frozen=True)
class OptimizerConfig:
    kind: Literal["adamw", "adafactor", "lion", "muon"] = "adamw"
    learning_rate: float = 1e-3
    warmup: float = 0.05  # the share of all steps; a cosine decay to zero follows
    weight_decay: float = 0.1  # times the learning rate, on kernels only
    b1: float = 0.9
    b2: float = 0.95
    clip_norm: float = 1.0
    # By default, a pretrained image tower beside new weights gets 0.1 of the rate and no decay.
    image_lr_factor: float | None = None
    text_lr_factor: float = 1.0
    decay_image: bool | None = None

    def __post_init__(self) -> None:
        rates = "learning_rate", "weight_decay", "image_lr_factor", "text_lr_factor"
        _require(
            "optimizer.",
            {
                f"{name} must be 0 or more": 0 <= (getattr(self, name) or 0) < math.inf
                for name in rates
            }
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
        needs_init = self.lora_rank or not self.init_text or self.init == ""
        if not self.init and (needs_init or (self.lock_image and not self.model.image_tower)):
            raise UserError("this config starts from a trained model: give it with --init MODEL")
        has_image, has_text = bool(self.init), bool(self.init and self.init_text)
        _require(
            "",
            {
                "set steps or epochs": bool(self.steps or self.epochs),
                "batch_size must be at least 2, to hold a negative": min(self.batch_sizes) >= 2,
                "seed must be from 0 to 2**31 - 1": 0 <= self.seed < 2**31,
                "init and model.image_tower both give an image tower": not (
                    has_image and self.model.image_tower
                ),
                "model.tokenizer cannot replace a trained text tower's": not (
                    self.model.tokenizer and (self.init or self.model.text_tower)
                ),
                "model.text_tower needs init_text false": not (has_text and self.model.text_tower),
                "loss.class_bias and data.stratify correct the same imbalance": not (
                    self.loss.class_bias and self.data.stratify
                ),
                "lora_rank needs init_text true": self.init_text or not self.lora_rank,
            },
        )

    @property
    def image_pretrained_apart(self) -> bool:
        """Whether the image tower is trained already, but not against this text tower."""
        return bool(self.model.image_tower or not self.init_text)

    @property
    def batch_sizes(self) -> set[int]:
        return {self.batch_size, *self.batch_ramp.values()}

    def with_steps(self, pairs: int | None) -> Self:
        """With `steps` set, for a source of that size. `epochs` stays only if it decided them."""
        if self.steps or not self.epochs:
            return dataclasses.replace(self, epochs=None)
        if pairs is None or self.batch_ramp:
            raise UserError(
                "epochs needs a source of known size and no batch_ramp: set steps instead"
            )
        return dataclasses.replace(
            self, steps=max(1, math.ceil(self.epochs * pairs / self.batch_size))
        )

    def batch_size_at(self, step: int) -> int:
        """The size of the batch that follows `step` finished steps."""
        ahead = [until for until in self.batch_ramp if step < until]
        return self.batch_ramp[min(ahead)] if ahead else self.batch_size
