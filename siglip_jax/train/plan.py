"""A run's settings made concrete for one model and one set of devices."""

import dataclasses
import functools
import math
from typing import TYPE_CHECKING, Any

import optax
from jax.sharding import AbstractMesh, Mesh

from siglip_jax.errors import require
from siglip_jax.hardware import Chip, local_chip
from siglip_jax.models.config import Compute
from siglip_jax.train.networks.network import Network

if TYPE_CHECKING:  # Both hold terms, and a term's methods take a plan.
    from siglip_jax.train.config.schema import TrainConfig
    from siglip_jax.train.objectives.objective import Objective


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """All that the compiled step depends on. It needs no data and no weights."""

    config: "TrainConfig"
    network: Network
    objective: "Objective"
    mesh: Mesh | AbstractMesh
    chip: Chip = dataclasses.field(default_factory=local_chip)
    optimizer: optax.GradientTransformation | None = None  # in place of `config.optimizer`
    cached_images: bool = False  # batches carry a locked tower's embeddings, not pixels
    starts_with_bias: bool = False  # b comes with the starting model

    def __post_init__(self) -> None:
        micro, devices = self.config.micro_batch_size, self.mesh.size
        for size in self.config.batch_sizes:
            among = f"does not divide among {devices} devices"
            require(size % devices == 0, f"batch_size {size} {among}")
            if micro and micro < size:
                require(micro % devices == 0, f"micro_batch_size {micro} {among}")

    @property
    def steps(self) -> int:
        return self.config.steps or 1  # unknown only in a dry run, which reads no data

    @functools.cached_property
    def compute(self) -> Compute:
        chosen, attention = self.config.compute, self.config.compute.attention
        automatic = "float32" if self.chip.is_cpu else "bfloat16"
        return Compute(
            dtype=automatic if chosen.dtype == "auto" else chosen.dtype,
            remat=chosen.remat,
            unroll=chosen.unroll,
            dropout=self.config.dropout,
            patch_drop=self.config.patch_drop,
            fused_attention="required" if attention == "cudnn" else attention == "auto",
            chip=self.chip,
            mesh=self.mesh,
        )

    def at(self, step: int) -> "Plan":
        """The plan for the step that follows `step` finished ones."""
        config = self.config
        if not config.patch_drop or step < round(self.steps * (1 - config.unmasked_finish)):
            return self
        return dataclasses.replace(self, config=dataclasses.replace(config, patch_drop=0.0))

    def evaluates_at(self, step: int) -> bool:
        """Whether a step's row has scores. The last step's are in `eval.json` instead."""
        every = self.config.eval_every
        return bool(every and step % every == 0 and step < self.steps)

    def micro_batches(self, rows: int) -> int:
        """The fewest equal micro-batches that stay within `micro_batch_size`."""
        per_device = rows // self.mesh.size
        least = math.ceil(rows / (self.config.micro_batch_size or rows))
        return next(count for count in range(least, per_device + 1) if per_device % count == 0)

    def trained(self, weights: dict[str, Any]) -> dict[str, Any]:
        """The part of `weights` that gets gradients and optimiser state."""

        def is_trained(name: str) -> bool:
            if self.objective.owns(name):
                return self.objective.learns(name)
            is_locked = self.config.lock_image and name.startswith("image/")
            if is_locked or not self.network.is_parameter(name):
                return False
            return "/lora_" in name or not self.config.lora_rank

        return {name: array for name, array in weights.items() if is_trained(name)}
