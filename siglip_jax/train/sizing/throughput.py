"""How much arithmetic a step does, and how much the devices could do."""

import time

import jax
import jax.numpy as jnp
import numpy as np

from siglip_jax.models.flops import image_flops, input_flops, text_flops
from siglip_jax.models.layers import precision_for
from siglip_jax.train.feed.batch import Batch
from siglip_jax.train.networks.towers import Towers
from siglip_jax.train.plan import Plan

# Small products fit between the interruptions of a busy machine, and large ones fill a large one.
CPU_SIZES, ACCELERATOR_SIZES = (512, 1024, 2048, 4096), (4096, 8192)
SECONDS_PER_SIZE = 0.05
LONG_ENOUGH = 0.004  # seconds for one product, beyond which a larger one is no faster
SUSPECT_UTILISATION = 0.8  # of a measured peak: more than training reaches
FIRST_RECHECK = 60.0  # seconds


def step_flops(plan: Plan, batch: Batch) -> float:
    """Each product, and each gradient of it that is needed. None is counted twice."""
    if not isinstance(plan.network, Towers):
        return 0  # XLA's own count takes a scanned layer once.
    model, compute, adapters = plan.network.config, plan.compute, bool(plan.config.lora_rank)
    passes = 2 if adapters else 3  # Under LoRA the kernels get no gradient.
    text = passes * text_flops(model) - input_flops(model.text, compute, adapters)
    image = 0 if plan.cached_images else image_flops(model, compute)
    takes_adapters = any(name.startswith("image/layers/") for name in plan.network.shapes)
    is_locked = plan.config.lock_image or (adapters and not takes_adapters)
    if not is_locked:
        image = passes * image - input_flops(model.image, compute, adapters)
    loss = (2 if is_locked else 3) * 2 * len(batch.valid) * len(batch.text_mask) * model.width
    return len(batch.valid) * image + len(batch.tokens) * text + loss


def peak_flops(plan: Plan) -> float:
    """Per second, of all devices together. Unlisted chips and fp32 runs are measured."""
    if tflops := _stated_tflops(plan):
        return 1e12 * tflops * plan.mesh.size
    if not plan.chip.is_cpu:
        return _measured_flops(ACCELERATOR_SIZES, plan.compute.dtype) * plan.mesh.size
    dtypes = {plan.compute.dtype, "float32"}  # A CPU may widen half precision, and be faster so.
    fastest = max(_measured_flops(CPU_SIZES, dtype) for dtype in dtypes)
    return fastest * jax.process_count()  # A host's CPU devices share its cores.


class Peak:
    """A measured peak is too low if the machine was busy, so it is the best of several."""

    def __init__(self, plan: Plan):
        self._plan = plan
        self._flops = peak_flops(plan)
        self._began, self._recheck_after = time.monotonic(), FIRST_RECHECK
        self._rechecked_rate = 0.0

    def utilisation(self, rate: float, running: object) -> float:
        """For `rate` FLOPs a second. A measurement of the peak first waits for `running`."""
        if _stated_tflops(self._plan):
            return rate / self._flops
        age = time.monotonic() - self._began
        is_suspect = rate > max(SUSPECT_UTILISATION * self._flops, 1.1 * self._rechecked_rate)
        if is_suspect or age > self._recheck_after:
            jax.block_until_ready(running)
            self._flops = max(self._flops, peak_flops(self._plan))
            self._recheck_after, self._rechecked_rate = max(2 * age, FIRST_RECHECK), rate
        self._flops = max(self._flops, rate)  # Training, too, shows what the devices can do.
        return rate / self._flops


def _stated_tflops(plan: Plan) -> float | None:
    listed = plan.chip.peak_tflops if plan.compute.dtype != "float32" else None
    return plan.config.compute.peak_tflops or listed


def _measured_flops(sizes: tuple[int, ...], dtype: str) -> float:
    best = 0.0
    for size in sizes:
        matrix = jax.device_put(np.ones((size, size), jnp.dtype(dtype)))
        _product(matrix).block_until_ready()  # compiles
        times: list[float] = []
        while len(times) < 3 or sum(times) < SECONDS_PER_SIZE:
            start = time.perf_counter()
            _product(matrix).block_until_ready()
            times.append(time.perf_counter() - start)
        best = max(best, 2 * size**3 / min(times))
        if min(times) > LONG_ENOUGH:
            break
    return best


@jax.jit
def _product(matrix: jax.Array) -> jax.Array:
    """As the towers compute. A CPU's fast path for bf16 needs the float32 result."""
    return jnp.dot(
        matrix, matrix, precision=precision_for(matrix), preferred_element_type=jnp.float32
    )
