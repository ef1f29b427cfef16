"""Low-rank adapters (LoRA, arXiv 2106.09685): a kernel W acts as W + A·B, with B zero at first."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from siglip_jax.errors import UserError
from siglip_jax.models.parameters import Weights


def init_adapters(
    weights: Weights, rank: int, key: jax.Array, towers: Sequence[str] = ("image", "text")
) -> Weights:
    """Adapters for every attention and MLP kernel in the layers of `towers`; nothing else."""
    if rank < 1:
        raise UserError(f"the LoRA rank is {rank}; it must be at least 1")
    adapted = tuple(f"{tower}/layers/" for tower in towers)
    adapters = {}
    for index, name in enumerate(sorted(weights)):
        if name.startswith(adapted) and name.endswith("/kernel"):
            depth, inputs, outputs = weights[name].shape
            noise = jax.random.normal(jax.random.fold_in(key, index), (depth, inputs, rank))
            adapters[f"{name}/lora_a"] = noise * inputs**-0.5
            adapters[f"{name}/lora_b"] = jnp.zeros((depth, rank, outputs))
    return adapters


def merge_adapters(weights: Weights) -> Weights:
    """`weights` with any adapters added to their kernels, and dropped. Differentiable."""
    merged = {name: array for name, array in weights.items() if "/lora_" not in name}
    for name, kernel in merged.items():
        if f"{name}/lora_a" in weights:
            a, b = weights[f"{name}/lora_a"], weights[f"{name}/lora_b"]
            merged[name] = kernel + jnp.matmul(a, b, precision="highest")
    return merged
