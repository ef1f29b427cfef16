"""What `siglip train CONFIG --dry_run [--target CHIP:COUNT]` prints."""

import collections
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from siglip_jax.hardware import Chip
    from siglip_jax.train.config.schema import TrainConfig
    from siglip_jax.train.sizing.dry_run import Compiled, Needs

GPU_SHARE = 0.75  # of a GPU's memory, which JAX takes unless told otherwise
MAX_GPU_SHARE = 0.95  # The driver and NCCL need the rest.

Lines = Iterator[tuple[str, str]]


def print_dry_run(config: "TrainConfig", target: str | None = None) -> None:
    import jax

    from siglip_jax.target import Target
    from siglip_jax.train.sizing.dry_run import dry_run

    if target is not None:  # No accelerator is opened, and a plugin loads though it finds none.
        jax.config.update("jax_platforms", "cpu")
    needs = dry_run(config, None if target is None else Target.parse(target))
    for name, value in (*_summary(needs), *_memory(needs), *_collectives(needs.compiled)):
        print(f"{name:<26} {value}".rstrip())


def verdict(needed: int, chip: "Chip") -> str:
    assert chip.memory
    share = needed / chip.memory
    amount = f"{share:.0%} of {chip.memory / 2**30:.0f} GiB"
    if share > (MAX_GPU_SHARE if chip.is_gpu else 1):
        return f"no: {amount}; lower micro_batch_size, or raise compute.fsdp"
    if chip.is_gpu and share > GPU_SHARE:
        return f"only with XLA_PYTHON_CLIENT_MEM_FRACTION={MAX_GPU_SHARE}: {amount}"
    return f"yes: {amount}"


def _summary(needs: "Needs") -> Lines:
    plan = needs.plan
    mesh = " × ".join(f"{axis} {size}" for axis, size in plan.mesh.shape.items())
    yield "parameters", f"{needs.parameters:,} ({needs.trained_parameters:,} trained)"
    yield "FLOPs per step", f"{needs.step_flops:.3g}"
    yield "devices", f"{plan.mesh.size} ({plan.chip.kind}; {mesh})"
    yield "attention", f"{'cudnn' if needs.fused_attention else 'plain'}, {plan.compute.dtype}"
    if plan.cached_images:
        yield "images", "cached; for a stream or a very large source, add --cache_images false"


def _memory(needs: "Needs") -> Lines:
    chip, resident = needs.plan.chip, needs.resident_bytes
    if compiled := needs.compiled:
        needed = resident + max(compiled.step_bytes, compiled.evaluation_bytes)
        yield "memory per device", _mib(needed)
        yield "  state and batch", _mib(resident)
        yield "  working", _mib(compiled.step_bytes)
        yield "  or evaluating", _mib(compiled.evaluation_bytes)
        if chip.memory:
            yield "fits", verdict(needed, chip)
        return
    yield "memory per device", f"over {_mib(resident)}, which the state and a batch take"
    if needs.refusal:
        yield "fits", f"no: {needs.refusal}"
        return
    yield "fits", "no" if resident > (chip.memory or resident) else "not known"
    yield "only traced", f"to compile it too: pip install 'siglip-jax[{chip.platform}]'"


def _collectives(compiled: "Compiled | None") -> Lines:
    if not (compiled and compiled.transfers):
        return
    totals = collections.Counter[str]()
    for transfer, count in compiled.transfers.items():
        totals[f"{transfer.operation} {transfer.dtype}"] += count * transfer.bytes
    yield "collectives per step", "by the size of their results on one device"
    for name, size in totals.most_common():
        yield f"  {name}", _mib(size) if size >= 2**20 else "under 1 MiB"


def _mib(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"
