"""From a caller's arguments to the `Pairs` on each device. Every public function comes this way."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypedDict, Unpack, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from siglip_jax import hardware
from siglip_jax.errors import UserError
from siglip_jax.losses.pairs import Backend, Pairs
from siglip_jax.losses.placement import AxisName, find_ring
from siglip_jax.losses.rows import check_sides_agree, checked_rows, checked_scalar
from siglip_jax.losses.sums import vary, varying_axes


class Options(TypedDict, total=False):
    """The keywords that all losses share; `sigmoid_loss` describes them."""

    axis_name: AxisName
    mesh: Mesh | AbstractMesh | None
    local: bool
    image_ids: ArrayLike | None
    text_ids: ArrayLike | None
    mask: ArrayLike | None
    image_mask: ArrayLike | None
    text_mask: ArrayLike | None
    bias_offsets: ArrayLike | None
    normalize: bool
    precision: lax.PrecisionLike
    tile_size: int | None
    chip: hardware.Chip | None


def checked_pairs(
    image: ArrayLike,
    text: ArrayLike,
    scale: ArrayLike,
    bias: ArrayLike,
    backend: Backend = "xla",
    /,
    **options: Unpack[Options],
) -> Pairs:
    """The batch as the caller holds it, and where it is."""
    if unknown := sorted(options.keys() - Options.__optional_keys__):
        raise TypeError(
            f"unknown keyword {unknown[0]!r}; known: {', '.join(Options.__annotations__)}"
        )
    masks = options.get("image_mask"), options.get("text_mask")
    if (mask := options.get("mask")) is not None:
        if any(side is not None for side in masks):
            raise ValueError("mask= covers both sides; give it, or image_mask= and text_mask=")
        masks = mask, mask
    images = checked_rows("image", image, options.get("image_ids"), masks[0])
    texts = checked_rows("text", text, options.get("text_ids"), masks[1])
    check_sides_agree(images, texts)
    ring = find_ring(
        images, texts, options.get("axis_name"), options.get("mesh"), options.get("local", False)
    )

    given = jnp.promote_types(images.embeddings.dtype, texts.embeddings.dtype)
    chip = options.get("chip") or hardware.local_chip()
    _check_backend(backend, given, chip)
    wide = jnp.promote_types(given, jnp.float32)
    precision = options.get("precision")
    if precision is None and given == wide:
        precision = lax.Precision.HIGHEST  # Accelerators would otherwise round fp32 operands.
    if (tile_size := options.get("tile_size")) is not None and tile_size < 1:
        raise ValueError(f"tile_size must be positive, got {tile_size}")
    if (offsets := options.get("bias_offsets")) is not None:
        texts = texts._replace(offsets=jnp.asarray(offsets, wide))
        if texts.offsets.shape != (texts.length,):
            raise ValueError(f"bias_offsets must hold one number for each of {texts.length} texts")
    return Pairs(
        images._replace(embeddings=images.embeddings.astype(given)),
        texts._replace(embeddings=texts.embeddings.astype(given)),
        checked_scalar("scale", scale, wide),
        checked_scalar("bias", bias, wide),
        shared=None,
        ring=ring,
        normalize=options.get("normalize", True),
        precision=precision,
        tile_shape=(tile_size, tile_size) if tile_size else _default_tile_shape(backend, chip),
        backend=backend,
        chip=chip,
    )


def checked_gamma(gamma: float) -> float:
    if gamma < 0:
        raise ValueError(f"focal_gamma must not be negative, got {gamma}")
    return float(gamma)


def _check_backend(backend: Backend, dtype: jnp.dtype, chip: hardware.Chip) -> None:
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be one of {', '.join(get_args(Backend))}, got {backend!r}")
    if backend == "hopper" and dtype != jnp.bfloat16:
        raise UserError(f"backend='hopper' needs bfloat16 images and texts, got {dtype}")
    if backend == "hopper" and chip.compute_capability != (9, 0):
        raise UserError(
            f"backend='hopper' needs an NVIDIA H100 or H200, but JAX runs on {chip.kind}"
        )


def _default_tile_shape(backend: Backend, chip: hardware.Chip) -> tuple[int, int]:
    # A CPU wants the tile in its cache. An accelerator wants few, large products, and tall ones,
    # since the texts' running sums are copied for every tile. The kernel stores no logits.
    if backend == "hopper":
        return 16_384, 4096
    return (1024, 1024) if chip.is_cpu else (8192, 4096)


@functools.partial(jax.jit, static_argnames=("function", "settings"))
def run_on_devices(
    function: Callable[..., Any], pairs: Pairs, settings: tuple[Any, ...] = ()
) -> Any:
    """`function(local pairs, *settings)` on every device. It must return the same on all."""

    def on_device(local: Pairs) -> Any:
        # Marking t and b as per-device *before* the custom rule makes JAX sum their gradients.
        return function(vary(local, varying_axes((local, local.ring.index()))), *settings)

    def layout(axes: tuple[Any, ...]) -> Any:
        """Rows spread over `axes`, and all else whole."""
        specs: Any = jax.tree.map(lambda _: P(), pairs)
        rows = jax.tree.map(lambda _: P(axes or None), (pairs.images, pairs.texts))
        return dataclasses.replace(specs, images=rows[0], texts=rows[1])

    axes, mesh = pairs.ring.axes, pairs.ring.mesh
    if mesh is None:
        if axes and jax.sharding.get_abstract_mesh().explicit_axes:  # a partly manual `shard_map`
            pairs = jax.sharding.reshard(pairs, layout(()))
        return on_device(pairs)
    if mesh.explicit_axes:  # `shard_map` does not move data along Explicit axes by itself.
        explicit = layout(tuple(axis for axis in axes if axis in mesh.explicit_axes))
        pairs = jax.sharding.reshard(
            pairs, jax.tree.map(lambda s: NamedSharding(mesh, s), explicit)
        )
    return jax.shard_map(on_device, mesh=mesh, in_specs=(layout(axes),), out_specs=P())(pairs)
