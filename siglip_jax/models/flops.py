"""The FLOPs of one example's forward pass: the matrix products that are really computed."""

from siglip_jax.models.config import PLAIN, Compute, ModelConfig, TowerConfig


def image_flops(config: ModelConfig, compute: Compute = PLAIN) -> float:
    image = config.image
    patches = compute.kept_patches(image)
    embedding = 2 * patches * 3 * image.patch_size**2 * image.width
    # The probe's query is the same for all examples, so only the value and output kernels count.
    pool = _one_query(image, patches, kernels=2)
    return float(embedding + image.depth * _layer(image, patches) + pool)


def text_flops(config: ModelConfig) -> float:
    text = config.text
    layers = (text.depth - 1) * _layer(text, text.length) + _one_query(text, text.length, kernels=4)
    return float(layers + 2 * text.width * config.image.width)


def _layer(tower: TowerConfig, length: int) -> int:
    return 2 * length * tower.width * (4 * tower.width + 2 * tower.mlp_dim + 2 * length)


def _one_query(tower: TowerConfig, length: int, kernels: int) -> int:
    return 2 * tower.width * (kernels * tower.width + 2 * tower.mlp_dim + 2 * tower.heads * length)
