"""The settings of a training run, with their defaults."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from siglip_jax.data.config import DataConfig
from siglip_jax.errors import UserError, require
from siglip_jax.train.config.choices import check_choices
from siglip_jax.train.config.loss import LossConfig
from siglip_jax.train.optimizer import OptimizerConfig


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
    image_tower: str | None = None  # a SigLIP, ResNet, ViT, MAE or DINOv2 tower to start from
    text_tower: str | None = None  # a transformers BERT to start from
    tokenizer: str | None = None  # a MODEL to borrow it from; by default learnt from the captions


@dataclass(frozen=True)
class ComputeConfig:
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # fp32 on a CPU, else bf16
    remat: Literal["none", "dots", "full"] = "none"
    unroll: bool = False  # compile each layer separately instead of scanning
    attention: Literal["auto", "cudnn", "plain"] = "auto"  # auto: cuDNN's wherever it can run
    share_captions: bool = True  # embed a caption once, however often a batch holds it
    fsdp: int = 1  # the devices that share one copy of the weights and optimiser state
    peak_tflops: float | None = None  # of one device, for `mfu`; by default looked up or measured

    def __post_init__(self) -> None:
        check_choices(self, "compute")


@dataclass(frozen=True)
class ClusterConfig:
    """How hosts find each other: `auto` on Cloud TPU and Slurm, or else the other three keys."""

    auto: bool = False
    coordinator: str | None = None  # ADDRESS:PORT of host 0
    hosts: int = 1
    host: int = 0

    def __post_init__(self) -> None:
        require(0 <= self.host < self.hosts, "cluster.host must be from 0 to below cluster.hosts")
        require(self.hosts == 1 or self.coordinator, "several hosts need cluster.coordinator")
        require(not (self.auto and self.coordinator), "cluster.auto excludes cluster.coordinator")

    @property
    def has_several_hosts(self) -> bool:
        return self.auto or self.hosts > 1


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
    unmasked_finish: float = 0.0  # the fraction of the steps, at the end, that drop no patches

    log_every: int = 10
    checkpoint_every: int = 1000
    keep_checkpoints: int = 2
    eval_every: int | None = None  # by default only at the end
    eval_limit: int | None = None  # the most records that an evaluation reads
    eval_config: str | None = None  # a benchmark to score on, as for `siglip eval --config`
    profile_steps: int = 0  # trace this many steps, after the first few

    model: ModelChoice = ModelChoice()
    data: DataConfig = field(default_factory=DataConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    compute: ComputeConfig = ComputeConfig()
    cluster: ClusterConfig = ClusterConfig()

    # Each entry is a name, an import path, or a mapping with one of those and its options.
    objective: tuple[Any, ...] = ()  # by default the one loss that `loss.kind` names
    hooks: tuple[Any, ...] = ()
    # What `fit` was given as objects, in words, since no config can hold them.
    from_python: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in _POSITIVE:
            value = getattr(self, name)
            require(value is None or 0 < value < math.inf, f"{name} must be positive, not {value}")
        require(self.steps or self.epochs, "set steps or epochs")
        require(min(self.batch_sizes) >= 2, "batch_size must be at least 2, to hold a negative")
        require(0 <= self.seed < 2**31, "seed must be from 0 to 2**31 - 1")
        if self.loss.class_bias and self.data.stratify:
            raise UserError("data.stratify leaves loss.class_bias nothing to correct")
        require(0 <= self.unmasked_finish <= 1, "unmasked_finish is a fraction, from 0 to 1")
        if not self.objective:  # which is left for later, since it may import a user's code
            self.loss.terms()
        self._check_starting_point()
        if self.optimizer.kind == "auto":  # Chosen here, so that a run folder names its optimiser.
            pretrained = self.init or self.model.image_tower or self.model.text_tower
            optimizer = dataclasses.replace(self.optimizer, kind="adamw" if pretrained else "muon")
            object.__setattr__(self, "optimizer", optimizer)

    def _check_starting_point(self) -> None:
        model = self.model
        locks_nothing = self.lock_image and not model.image_tower
        if self.init == "" or self.lora_rank or locks_nothing or not self.init_text:
            require(self.init, "this config starts from a trained model: give it with --init MODEL")
        if self.init:
            require(not model.image_tower, "init and model.image_tower both give an image tower")
            if model.text_tower:
                require(not self.init_text, "model.text_tower needs init_text false")
            require(self.init_text or not self.lora_rank, "lora_rank needs init_text true")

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
        require(
            pairs is not None and not self.batch_ramp,
            "a stream or a batch_ramp needs steps, not epochs",
        )
        steps = math.ceil(self.epochs * (pairs or 0) / self.batch_size)
        return dataclasses.replace(self, steps=max(1, steps))

    def batch_size_at(self, step: int) -> int:
        """The size of the batch that follows `step` finished steps."""
        ahead = [until for until in self.batch_ramp if step < until]
        return self.batch_ramp[min(ahead)] if ahead else self.batch_size
