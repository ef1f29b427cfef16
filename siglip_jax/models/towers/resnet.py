"""A bottleneck ResNet (arXiv 1512.03385) as an image tower, with its stride in the 3×3 layers."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.nn import initializers

from siglip_jax.models.config import Compute, Convolution, ResNetConfig
from siglip_jax.models.fsdp import gathered
from siglip_jax.models.layers import Keys, image_head, precision_for
from siglip_jax.models.parameters import Scope, Weights
from siglip_jax.models.pixels import standardised
from siglip_jax.models.towers.base import Features, Tower, tower_for

NORM_EPSILON = 1e-5
MOMENTUM = 0.9


class ConvNorm(nnx.Module):
    """A convolution and a batch norm."""

    def __init__(self, weights: Scope, shape: Convolution):
        name, side, inputs, outputs, _ = self.shape = shape
        own, zeros, ones = weights / name, initializers.zeros, initializers.ones
        self.kernel = own.param("kernel", (side**2 * inputs, outputs), initializers.he_normal())
        # Each block starts as the identity.
        self.scale = own.param("scale", (outputs,), zeros if name.endswith("expand") else ones)
        self.bias = own.param("bias", (outputs,), zeros)
        self.mean = nnx.BatchStat(own.array("running_mean", (outputs,), zeros))
        self.variance = nnx.BatchStat(own.array("running_var", (outputs,), ones))

    def __call__(self, x: jax.Array, valid: jax.Array | None) -> tuple[jax.Array, Weights]:
        """Given `valid`, normalises by those rows' statistics, and gives the new running ones."""
        name, side, inputs, outputs, stride = self.shape
        x = lax.conv_general_dilated(
            x,
            self.kernel[...].reshape(side, side, inputs, outputs).astype(x.dtype),
            (stride, stride),
            [(side // 2, side // 2)] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            precision=precision_for(x),
        )
        wide, mean, variance = x.astype(jnp.float32), self.mean[...], self.variance[...]
        running = {}
        if valid is not None:
            # Under `jit` the batch is one global array, so these sums span all devices.
            count, rows = valid.sum() * math.prod(x.shape[1:3]), valid[:, None, None, None]
            mean = wide.sum((0, 1, 2), where=rows) / jnp.maximum(count, 1)
            squares = jnp.square(wide - mean).sum((0, 1, 2), where=rows)
            variance = squares / jnp.maximum(count, 1)
            unbiased = squares / jnp.maximum(count - 1, 1)
            running = {
                f"{name}/running_mean": MOMENTUM * self.mean[...] + (1 - MOMENTUM) * mean,
                f"{name}/running_var": MOMENTUM * self.variance[...] + (1 - MOMENTUM) * unbiased,
            }
        y = (wide - mean) * (lax.rsqrt(variance + NORM_EPSILON) * self.scale[...]) + self.bias[...]
        return y.astype(x.dtype), running


class Bottleneck(nnx.Module):
    """Three layers, and a fourth on the shortcut if the shape changes."""

    def __init__(self, weights: Scope, shapes: list[Convolution]):
        self.layers = nnx.List(ConvNorm(weights, shape) for shape in shapes)

    def __call__(self, x: jax.Array, valid: jax.Array | None) -> tuple[jax.Array, Weights]:
        y, (shortcut, running) = x, self.layers[3](x, valid) if len(self.layers) > 3 else (x, {})
        for index in range(3):
            y, new = self.layers[index](jax.nn.relu(y) if index else y, valid)
            running = running | new
        return jax.nn.relu(y + shortcut), running


@tower_for(ResNetConfig)
class ResNetTower(Tower):
    def __init__(self, weights: Scope, config: ResNetConfig, compute: Compute, width: int):
        super().__init__(weights, config, compute, width)
        (stem,), *blocks = config.blocks()
        self.stem = ConvNorm(weights, stem)
        self.blocks = nnx.List(Bottleneck(weights, shapes) for shapes in blocks)
        self.head = image_head(weights, config.width, width)

    def features(self, pixels: jax.Array, keys: Keys = None) -> Features:
        """With the running statistics. The patches are the cells of the last feature map."""
        return self._run(pixels, None)[0]

    def with_batch_statistics(
        self, pixels: jax.Array, valid: jax.Array
    ) -> tuple[jax.Array, Weights]:
        """Embeddings by the statistics of the `valid` rows, and the new running statistics."""
        features, running = self._run(pixels, valid)
        return features.pooled, running

    def _run(self, pixels: jax.Array, valid: jax.Array | None) -> tuple[Features, Weights]:
        x = standardised(pixels, self.config)
        x, running = gathered(self.stem, self.compute)(x.astype(self.compute.dtype), valid)
        x = nnx.max_pool(jax.nn.relu(x), (3, 3), (2, 2), [(1, 1), (1, 1)])

        def run(block: Bottleneck, x: jax.Array) -> tuple[jax.Array, Weights]:
            return gathered(block, self.compute)(x, valid)

        for block in self.blocks:
            x, new = (run if self.compute.remat == "none" else jax.checkpoint(run))(block, x)
            running |= new
        pooled, cells = x.mean((1, 2)), lax.collapse(x, 1, 3)
        return Features(gathered(self.head, self.compute)(pooled), cells), running
