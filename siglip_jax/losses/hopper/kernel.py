"""A matrix product for Hopper whose fp32 result never leaves the registers.

Each multiprocessor runs one block of three warpgroups. The *producer* streams both operands
through a ring of shared-memory stages. Two *consumers* take the block's 128 × 128 patches of the
result in turn, so that one feeds the tensor cores while the other runs the epilogue.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

PATCH = 128  # rows and columns of the result in a consumer's accumulator
DEPTH = 64  # of a stage: 128 bytes of bf16, the widest swizzle
PIECE = 64  # rows and columns that the epilogue sees at once; more would spill registers
_STAGES = 5
_CONSUMERS = 2

# (products, the rows' vectors, the columns' vectors, scalars), all but the last as [PIECE, PIECE]
# → (a [PIECE] part of each total, the piece to store or None).
Epilogue = Callable[[Array, list[Array], list[Array], list[Array]], tuple[list[Array], Any]]


def fused_product(
    epilogue: Epilogue,
    left: Array,  # bf16 [m, d]
    right: Array,  # bf16 [n, d]
    row_vectors: Array,  # int32 [any, m]
    column_vectors: Array,  # int32 [any, n]
    scalars: Array,  # fp32 [any]
    *,
    totals: int,
    store: bool,
    multiprocessors: int,
) -> tuple[Array, Array | None]:
    """The epilogue's totals over `left @ right.T`, and if `store`, its bf16 [m, n] result.

    m and n must be multiples of PATCH, and d of DEPTH.
    """
    m, n = len(left), len(right)
    patches = (m // PATCH) * (n // PATCH)
    blocks = min(multiprocessors, patches)
    swizzled = functools.partial(
        plgpu.SMEM,
        dtype=jnp.bfloat16,
        transforms=(plgpu.TilingTransform((8, DEPTH)), plgpu.SwizzleTransform(128)),
    )
    out_types = [jax.ShapeDtypeStruct((blocks * _CONSUMERS, totals, PIECE), jnp.float32)]
    out_types += [jax.ShapeDtypeStruct((m, n), jnp.bfloat16)] * store
    parts, *result = plgpu.kernel(
        functools.partial(_block, epilogue, blocks),
        out_type=out_types,
        scratch_types={
            "left_stages": swizzled((_STAGES, PATCH, DEPTH)),
            "right_stages": swizzled((_STAGES, PATCH, DEPTH)),
            "output_buffer": swizzled((_CONSUMERS * 2, PIECE, PIECE)),
            "row_buffer": plgpu.SMEM((_CONSUMERS, len(row_vectors), PATCH), jnp.int32),
            "column_buffer": plgpu.SMEM((_CONSUMERS, len(column_vectors), PATCH), jnp.int32),
            # A waiter must see every phase of a barrier, so each consumer has its own.
            "filled": plgpu.Barrier(num_arrivals=2, num_barriers=_CONSUMERS * _STAGES),
            "emptied": plgpu.Barrier(num_barriers=_STAGES),
            "delivered": plgpu.Barrier(num_arrivals=2, num_barriers=_CONSUMERS),
        },
        grid=(blocks,),
        grid_names=("block",),
        num_threads=_CONSUMERS + 1,
        thread_name="warpgroup",
        kernel_name="fused_pairs",
        compiler_params=plgpu.CompilerParams(
            approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
    )(left, right, row_vectors, column_vectors, scalars)
    return parts.sum((0, 2)), result[0] if store else None


def _block(
    epilogue: Epilogue,
    blocks: int,
    left: Any,
    right: Any,
    row_vectors: Any,
    column_vectors: Any,
    scalars: Any,
    parts: Any,
    result: Any = None,
    *,
    left_stages: Any,
    right_stages: Any,
    output_buffer: Any,
    row_buffer: Any,
    column_buffer: Any,
    filled: Any,
    emptied: Any,
    delivered: Any,
) -> None:
    block, consumer = lax.axis_index("block"), lax.axis_index("warpgroup")
    (m, d), n = left.shape, right.shape[0]
    across, steps = n // PATCH, d // DEPTH
    turns = lax.div(m // PATCH * across - block + (blocks - 1), blocks)

    def corner(turn: Array) -> tuple[Array, Array]:
        # Blocks that run together share rows, so the L2 cache serves nearly every load.
        patch = turn * blocks + block
        return lax.div(patch, across) * PATCH, lax.rem(patch, across) * PATCH

    def stage_of(turn: Array, step: Any) -> Array:
        return lax.rem(turn * steps + step, _STAGES)

    def produce() -> None:
        plgpu.set_max_registers(40, action="decrease")

        @pl.loop(0, turns)
        def _(turn: Array) -> None:
            top, start = corner(turn)

            @pl.loop(0, steps)
            def _(step: Array) -> None:
                stage, depth = stage_of(turn, step), pl.ds(step * DEPTH, DEPTH)
                pl.when(turn * steps + step >= _STAGES)(
                    lambda: plgpu.barrier_wait(emptied.at[stage])
                )
                done = filled.at[lax.rem(turn, _CONSUMERS) * _STAGES + stage]
                for side, stages, first in ((left, left_stages, top), (right, right_stages, start)):
                    source = side.at[pl.ds(first, PATCH), depth]
                    plgpu.copy_gmem_to_smem(source, stages.at[stage], done)

        @pl.loop(0, lax.min(turns * steps, _STAGES))
        def _(stage: Array) -> None:
            plgpu.barrier_wait(emptied.at[stage])

    def multiply(turn: Array, accumulator: Any) -> Array:
        @pl.loop(0, steps)
        def _(step: Array) -> None:
            stage = stage_of(turn, step)
            plgpu.barrier_wait(filled.at[consumer * _STAGES + stage])
            columns = right_stages.at[stage].transpose((1, 0))
            plgpu.wgmma(accumulator, left_stages.at[stage], columns)
            plgpu.wgmma_wait(1)  # This step stays in flight; the one before is done with its stage.
            pl.when(step > 0)(lambda: plgpu.barrier_arrive(emptied.at[stage_of(turn, step - 1)]))

        products = accumulator[...]
        plgpu.barrier_arrive(emptied.at[stage_of(turn, steps - 1)])
        return products

    def spread(buffer: Any, offset: int, axis: int) -> list[Array]:
        """Each vector's PIECE values from `offset` on, repeated along `axis`."""
        layout = plgpu.Layout.WGMMA
        vectors = (buffer[consumer, v, pl.ds(offset, PIECE)] for v in range(buffer.shape[1]))
        vectors = (plgpu.layout_cast(vector, layout.reduce(axis)) for vector in vectors)
        return [
            plgpu.layout_cast(lax.broadcast_in_dim(vector, (PIECE, PIECE), [1 - axis]), layout)
            for vector in vectors
        ]

    def consume() -> None:
        plgpu.set_max_registers(232, action="increase")
        numbers = [scalars[i] for i in range(scalars.shape[0])]

        def add_patch(i: Array, sums: list[Array]) -> list[Array]:
            turn = i * _CONSUMERS + consumer
            top, start = corner(turn)
            for vectors, buffer, offset in (
                (row_vectors, row_buffer, top),
                (column_vectors, column_buffer, start),
            ):
                source = vectors.at[:, pl.ds(offset, PATCH)]
                plgpu.copy_gmem_to_smem(source, buffer.at[consumer], delivered.at[consumer])
            products = pl.run_scoped(
                functools.partial(multiply, turn), plgpu.ACC((PATCH, PATCH), jnp.float32)
            )
            plgpu.barrier_wait(delivered.at[consumer])
            for k, (r, c) in enumerate(itertools.product(range(0, PATCH, PIECE), repeat=2)):
                terms, piece = epilogue(
                    products[r : r + PIECE, c : c + PIECE],
                    spread(row_buffer, r, 1),
                    spread(column_buffer, c, 0),
                    numbers,
                )
                sums = [total + term for total, term in zip(sums, terms, strict=True)]
                if result is not None:
                    slot = output_buffer.at[consumer * 2 + k % 2]
                    plgpu.wait_smem_to_gmem(1, wait_read_only=True)
                    slot[...] = piece
                plgpu.commit_smem()  # orders the reads of the buffers before their next copy, too
                if result is not None:
                    target = result.at[pl.ds(top + r, PIECE), pl.ds(start + c, PIECE)]
                    plgpu.copy_smem_to_gmem(slot, target)
            return sums

        zeros = plgpu.layout_cast(jnp.zeros(PIECE, jnp.float32), plgpu.Layout.WGMMA.reduce(1))
        mine = lax.div(turns - consumer + (_CONSUMERS - 1), _CONSUMERS)
        for t, total in enumerate(lax.fori_loop(0, mine, add_patch, [zeros] * parts.shape[1])):
            parts[block * _CONSUMERS + consumer, t] = total
        plgpu.wait_smem_to_gmem(0)

    pl.when(consumer == _CONSUMERS)(produce)
    pl.when(consumer < _CONSUMERS)(consume)
