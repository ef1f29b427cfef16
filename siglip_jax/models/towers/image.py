"""SigLIP's image tower: a ViT with attention pooling."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx

from siglip_jax.errors import require
from siglip_jax.models.attention import Attention, Lengths
from siglip_jax.models.config import Compute, ImageTowerConfig
from siglip_jax.models.fsdp import gathered
from siglip_jax.models.layers import Keys, LayerNorm, Linear, Mlp, dropout, fold_in, table, xavier
from siglip_jax.models.parameters import Scope
from siglip_jax.models.patches import Patches, checked_patches, positions_on_grids
from siglip_jax.models.pixels import checked_pixels, signed
from siglip_jax.models.towers import base
from siglip_jax.models.transformer import Layers, padding_last


class AttentionPool(nnx.Module):
    """A learned probe attends to all patches."""

    def __init__(self, weights: Scope, config: ImageTowerConfig, compute: Compute):
        self.probe = weights.param("probe", (1, config.width), xavier)
        self.attention = Attention(weights / "attention", config, compute)
        self.mlp_norm = LayerNorm(weights / "mlp_norm", config)
        self.mlp = Mlp(weights / "mlp", config)

    def __call__(self, x: jax.Array, lengths: Lengths = None) -> jax.Array:
        pooled = self.attention.pool(jnp.asarray(self.probe[...], x.dtype), x, lengths)
        return pooled + self.mlp(self.mlp_norm(pooled))


class PatchTransformer(base.Tower):
    """What the ViTs have in common."""

    def __init__(self, weights: Scope, config: ImageTowerConfig, compute: Compute, width: int):
        super().__init__(weights, config, compute, width)
        self.patches = Linear(weights / "patches", 3 * config.patch_size**2, config.width)
        self.positions = table(weights, "positions", config.length, config.width)
        self.layers = Layers(weights / "layers", config, compute)
        self.norm = LayerNorm(weights / "norm", config)

    def embed_patches(
        self, patches: jax.Array, keys: Keys, grids: jax.Array | None = None
    ) -> jax.Array:
        """The first layer's input. `grids` are those of `Patches`; without, all are square."""
        project, positions = gathered(
            (self.patches, jnp.asarray(self.positions[...])), self.compute
        )
        if grids is not None:
            positions = positions_on_grids(positions, grids, patches.shape[1])
        if self.compute.patch_drop and (patch_keys := fold_in(keys, base.PATCH_DROP)) is not None:
            require(grids is None, "patch_drop is for pixels; leave Patches out with their mask")
            kept = jax.vmap(self._choose_patches)(patch_keys)
            patches = jnp.take_along_axis(patches, kept[..., None], axis=1)
            positions = positions[kept]
        dtype = self.compute.dtype
        x = project(signed(patches).astype(dtype)) + positions.astype(dtype)
        return dropout(x, self.compute.dropout, fold_in(keys, base.PATCH_DROPOUT))

    def encode(self, x: jax.Array, keys: Keys, lengths: Lengths = None) -> jax.Array:
        """From the first layer's input to every position's features."""
        return self.norm(self.layers(x, fold_in(keys, base.IMAGE_LAYERS), lengths))

    def cut(self, pixels: jax.Array) -> jax.Array:
        """[N, size, size, 3] to [N, patches, patch·patch·3]."""
        grid, patch = self.config.grid, self.config.patch_size
        covered = pixels[:, : grid * patch, : grid * patch]
        rows = covered.reshape(-1, grid, patch, grid, patch * 3)
        return rows.swapaxes(2, 3).reshape(-1, grid * grid, patch * patch * 3)

    def _choose_patches(self, key: jax.Array) -> jax.Array:
        kept = max(1, round(self.config.length * (1 - self.compute.patch_drop)))
        return jax.random.permutation(key, self.config.length)[:kept]


@base.tower_for(ImageTowerConfig)
class ImageTower(PatchTransformer):
    def __init__(self, weights: Scope, config: ImageTowerConfig, compute: Compute, width: int):
        super().__init__(weights, config, compute, width)
        self.pool = AttentionPool(weights / "pool", config, compute)

    def features(self, inputs: jax.Array | Patches | Mapping, keys: Keys = None) -> base.Features:
        if isinstance(inputs, Patches | Mapping):
            return self._of_patches(checked_patches(inputs, self.config.patch_size), keys)
        patches = self.cut(checked_pixels(inputs, self.config.size))
        x = self.embed_patches(patches, keys)
        pool, x = gathered(self.pool, self.compute), self.encode(x, keys)
        return base.Features(pool(x), x)

    def _of_patches(self, inputs: Patches, keys: Keys) -> base.Features:
        is_real = inputs.mask[..., None]  # Padding may hold anything, even NaN.
        x = self.embed_patches(jnp.where(is_real, inputs.patches, 0), keys, inputs.grid)
        x, order, lengths = padding_last(x, ~inputs.mask)
        x = self.encode(x, keys, lengths)
        in_place = jnp.take_along_axis(x, order.argsort(1), axis=1)
        pooled = gathered(self.pool, self.compute)(x, lengths)
        return base.Features(pooled, jnp.where(is_real, in_place, 0))
