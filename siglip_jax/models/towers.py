"""The image tower and the text tower."""

import jax
import jax.numpy as jnp
from flax import nnx

from siglip_jax.errors import UserError
from siglip_jax.models.attention import Attention
from siglip_jax.models.config import Compute, ImageTowerConfig, TextTowerConfig
from siglip_jax.models.layers import Keys, LayerNorm, Linear, Mlp, dropout, fold_in, under
from siglip_jax.models.parameters import Weights
from siglip_jax.models.transformer import Layers

# Where an example's key is used. They differ, so one key may serve a picture and its caption.
PATCH_DROP, PATCH_DROPOUT, IMAGE_LAYERS, TEXT_LAYERS = range(4)


class AttentionPool(nnx.Module):
    """A learned probe attends to all patches."""

    def __init__(self, weights: Weights, heads: int):
        self.probe = nnx.Param(weights["probe"])
        self.attention = Attention(under("attention", weights), heads, fused=False)
        self.mlp_norm = LayerNorm(under("mlp_norm", weights))
        self.mlp = Mlp(under("mlp", weights))

    def __call__(self, x: jax.Array) -> jax.Array:
        pooled = self.attention.pool(jnp.asarray(self.probe[...], x.dtype), x)
        return pooled + self.mlp(self.mlp_norm(pooled))


class ImageTower(nnx.Module):
    def __init__(self, weights: Weights, config: ImageTowerConfig, compute: Compute):
        self.config = config
        self.compute = compute
        self.patches = Linear(under("patches", weights))
        self.positions = nnx.Param(weights["positions"])
        self.layers = Layers(under("layers", weights), config, compute)
        self.norm = LayerNorm(under("norm", weights))
        self.pool = AttentionPool(under("pool", weights), config.heads)

    def __call__(self, pixels: jax.Array, keys: Keys = None) -> jax.Array:
        patches = self._cut(pixels)
        positions = jnp.asarray(self.positions[...])
        if self.compute.patch_drop and (patch_keys := fold_in(keys, PATCH_DROP)) is not None:
            kept = jax.vmap(self._choose_patches)(patch_keys)
            patches = jnp.take_along_axis(patches, kept[..., None], axis=1)
            positions = positions[kept]
        if patches.dtype == jnp.uint8:
            patches = patches.astype(jnp.float32) / 127.5 - 1
        dtype = self.compute.dtype
        x = self.patches(patches.astype(dtype)) + positions.astype(dtype)
        x = dropout(x, self.compute.dropout, fold_in(keys, PATCH_DROPOUT))
        return self.pool(self.norm(self.layers(x, fold_in(keys, IMAGE_LAYERS))))

    def _cut(self, pixels: jax.Array) -> jax.Array:
        """[N, size, size, 3] to [N, patches, patch·patch·3]."""
        size, grid, patch = self.config.size, self.config.grid, self.config.patch_size
        usable = pixels.dtype == jnp.uint8 or jnp.issubdtype(pixels.dtype, jnp.floating)
        if pixels.shape[1:] != (size, size, 3) or not usable:
            raise UserError(
                f"pixels are {pixels.dtype}{list(pixels.shape)}; this model takes "
                f"[N, {size}, {size}, 3], as uint8 or as floats in [-1, 1]"
            )
        covered = jnp.asarray(pixels)[:, : grid * patch, : grid * patch]
        rows = covered.reshape(-1, grid, patch, grid, patch * 3)
        return rows.swapaxes(2, 3).reshape(-1, grid * grid, patch * patch * 3)

    def _choose_patches(self, key: jax.Array) -> jax.Array:
        shuffled = jax.random.permutation(key, self.config.length)
        return shuffled[: self.compute.kept_patches(self.config)]


class TextTower(nnx.Module):
    def __init__(self, weights: Weights, config: TextTowerConfig, compute: Compute):
        self.config = config
        self.compute = compute
        self.tokens = nnx.Param(weights["tokens"])
        self.positions = nnx.Param(weights["positions"])
        self.layers = Layers(under("layers", weights), config, compute)
        self.norm = LayerNorm(under("norm", weights))
        self.head = Linear(under("head", weights))

    def __call__(self, tokens: jax.Array, keys: Keys = None) -> jax.Array:
        if tokens.shape[1:] != (self.config.length,):
            raise UserError(
                f"tokens have shape {list(tokens.shape)}; this model is pooled at its last "
                f"position, so pad them to [N, {self.config.length}]"
            )
        x = jnp.take(self.tokens[...], tokens, axis=0) + self.positions[...]
        last = self.layers.last_position(x.astype(self.compute.dtype), fold_in(keys, TEXT_LAYERS))
        return self.head(self.norm(last))
