"""The library's own towers as a network to train."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
from jax import Array

from siglip_jax.models.config import Compute, ModelConfig
from siglip_jax.models.flops import image_flops, input_flops, text_flops
from siglip_jax.models.layers import Keys
from siglip_jax.models.siglip import SigLIP
from siglip_jax.models.weights import Weights, build, init_weights, weight_shapes

if TYPE_CHECKING:
    from siglip_jax.inference.runtime import Tower
    from siglip_jax.train.feed.batch import Batch
    from siglip_jax.train.plan import Plan


@dataclass(frozen=True)
class Towers:
    config: ModelConfig

    @property
    def width(self) -> int:
        return self.config.width

    @property
    def shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return weight_shapes(self.config)

    def init(self, key: Array) -> Weights:
        return init_weights(self.config, key)

    def is_parameter(self, name: str) -> bool:
        return "/running_" not in name

    def build(self, weights: Weights, compute: Compute, key: Array | None = None) -> SigLIP:
        return build(self.config, weights, compute)

    def encode(
        self, model: SigLIP, tower: "Tower", inputs: Any, keys: Keys, valid: Array | None = None
    ) -> tuple[Array, Weights]:
        encoder = getattr(model, tower)
        if valid is None or not hasattr(encoder, "with_batch_statistics"):
            return encoder(inputs, keys), {}
        embeddings, running = encoder.with_batch_statistics(inputs, valid)
        return embeddings, {f"{tower}/{name}": array for name, array in running.items()}

    def step_flops(self, plan: "Plan", batch: "Batch") -> float:
        """Each product, and each gradient of it that is needed. None is counted twice."""
        model, compute, adapters = self.config, plan.compute, bool(plan.config.lora_rank)
        passes = 2 if adapters else 3  # Under LoRA the kernels get no gradient.
        text = passes * text_flops(model) - input_flops(model.text, compute, adapters)
        image = 0 if plan.cached_images else image_flops(model, compute)
        takes_adapters = any(name.startswith("image/layers/") for name in self.shapes)
        is_locked = plan.config.lock_image or (adapters and not takes_adapters)
        if not is_locked:
            image = passes * image - input_flops(model.image, compute, adapters)
        loss = (2 if is_locked else 3) * 2 * len(batch.valid) * len(batch.text_mask) * model.width
        return len(batch.valid) * image + len(batch.tokens) * text + loss
