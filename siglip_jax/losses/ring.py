"""The ring of devices: images stay where they are, and text shards visit every device in turn."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, get_abstract_mesh

from siglip_jax.losses.rows import Rows
from siglip_jax.losses.sums import Sums, add


@dataclasses.dataclass(frozen=True)
class Ring:
    """The devices along the axes over which the rows are spread. No axes: a ring of one."""

    axes: tuple[Hashable, ...] = ()
    mesh: Mesh | AbstractMesh | None = None  # if the loss must open a `shard_map` of its own

    @property
    def size(self) -> int:
        return lax.axis_size(self.axes) if self.axes else 1

    def index(self) -> Array | int:
        return lax.axis_index(self.axes) if self.axes else 0

    def sum(self, tree: Any) -> Any:
        return lax.psum(tree, self.axes) if self.axes else tree

    def pass_on(self, tree: Any) -> Any:
        order = get_abstract_mesh().axis_names  # as `ppermute` wants; a `vmap`'s axis is not here
        axes = tuple(sorted(self.axes, key=lambda axis: order.index(axis) if axis in order else -1))
        return lax.ppermute(tree, axes, [(i, (i + 1) % self.size) for i in range(self.size)])

    def turn(self, add_block: Callable[[Rows, Sums], Sums], texts: Rows, zeros: Sums) -> Sums:
        """Calls `add_block(shard, sums)` on every device's texts.

        In the result, `total` and `per_image` cover this device's images against all texts, and
        `per_text` covers this device's texts against all images.
        """
        if self.size == 1:
            return add_block(texts, zeros)

        def visit(_: Array, carry: tuple[Rows, Sums]) -> tuple[Rows, Sums]:
            shard, sums = carry
            # The block reads neither transfer, so both can hide behind it. For that, a shard's
            # running sums travel one step behind the shard.
            next_shard, earlier = self.pass_on((shard, sums.per_text))
            sums = add_block(shard, sums._replace(per_text=zeros.per_text))
            return next_shard, sums._replace(per_text=add(earlier, sums.per_text))

        _, sums = lax.fori_loop(0, self.size, visit, (texts, zeros))
        return sums._replace(per_text=self.pass_on(sums.per_text))
