"""Finds out which devices hold the batch: inside a `shard_map`, on a mesh, or just here."""

import math
from collections.abc import Hashable
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, Mesh

from siglip_jax.losses.ring import Ring
from siglip_jax.losses.rows import Rows
from siglip_jax.losses.sums import varying_axes

AxisName = Hashable | tuple[Hashable, ...]


def find_ring(
    images: Rows, texts: Rows, axis_name: AxisName, mesh: Mesh | AbstractMesh | None, local: bool
) -> Ring:
    axes = _as_tuple(axis_name)
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if local and (axes or mesh is not None):
        raise ValueError("local=True scores this device's rows alone; drop axis_name and mesh")
    if mesh is not None:
        if manual:
            raise ValueError("inside a shard_map, pass axis_name= instead of mesh=")
        return _on_mesh(images, texts, axes or mesh.axis_names, mesh)
    if axes:
        _check_rows_vary(images, texts, axes)
        return Ring(axes)
    if manual and not local:
        raise ValueError(
            f"called inside a shard_map over {manual} without axis_name=, which would lose the "
            "other devices' negatives; name the axis, or pass local=True if that is intended"
        )
    shardings = [jax.typeof(rows.embeddings).sharding for rows in (images, texts)]
    for sharding in shardings:
        if explicit := _as_tuple(sharding.spec[0]):
            return _on_mesh(images, texts, explicit, sharding.mesh)
    for sharding in shardings:
        if sharding.mesh.explicit_axes:  # No rows are spread, but something else may be.
            return Ring((), sharding.mesh)
    return Ring()


def _as_tuple(axis_name: Any) -> tuple[Hashable, ...]:
    if isinstance(axis_name, tuple | list):
        return tuple(axis_name)
    return () if axis_name is None else (axis_name,)


def _on_mesh(
    images: Rows, texts: Rows, axes: tuple[Hashable, ...], mesh: Mesh | AbstractMesh
) -> Ring:
    if unknown := [axis for axis in axes if axis not in mesh.axis_names]:
        raise ValueError(f"the mesh has axes {mesh.axis_names}, and none named {unknown[0]!r}")
    devices = math.prod(mesh.shape[axis] for axis in axes)
    for name, rows in (("images", images), ("texts", texts)):
        if rows.length % devices:
            raise ValueError(
                f"{rows.length} {name} do not divide among {devices} devices; "
                "pad the batch and pass mask="
            )
    return Ring(axes, mesh)


def _check_rows_vary(images: Rows, texts: Rows, axes: tuple[Hashable, ...]) -> None:
    for axis in axes:
        try:
            index = lax.axis_index(axis)
        except NameError:
            raise ValueError(
                f"axis_name={axis!r} is not an axis of an enclosing shard_map; "
                "for global arrays pass mesh="
            ) from None
        tracked = axis in varying_axes(index) and lax.axis_size(axis) > 1
        for name, rows in (("image", images), ("text", texts)):
            if tracked and axis not in varying_axes(rows.embeddings):
                raise ValueError(
                    f"{name} is replicated over {axis!r}, so its rows would be counted once per "
                    "device; name only the axes over which the batch is sharded"
                )
