"""A cluster that is not at hand, such as `h100:64`, for which programs are traced and compiled."""

import contextlib
import dataclasses
import functools
import os
from typing import Any
from unittest import mock

import jax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import topologies
from jaxlib import xla_client

from siglip_jax.errors import require
from siglip_jax.hardware import CHIPS, Chip

GPUS_A_HOST = 8
MAX_GPUS = 4096
# A TPU generation's name for libtpu, the axes of its slices, and its largest slice in chips.
TPU_SLICES = {
    "v4": ("v4", 3, 4096),
    "v5e": ("v5e", 2, 256),
    "v5p": ("v5", 3, 4096),
    "v6e": ("v6e", 2, 256),
}

# For XLA's tiling and its cost model, by compute capability: a multiprocessor's shared memory in
# KiB and its fp32 units, the clock in GHz, the L2 cache in MiB, and the bandwidth in GB/s.
GPU_ARCHITECTURES = {(8, 0): (164, 64, 1.41, 40, 2039), (9, 0): (228, 128, 1.98, 50, 3352)}
CUDNN_MINOR = 12  # 9.12 is the oldest cuDNN that JAX's CUDA 13 plugin accepts


@dataclasses.dataclass(frozen=True)
class Target:
    """Nothing here opens a device, or looks for another host."""

    name: str
    count: int

    @classmethod
    def parse(cls, text: str) -> "Target":
        name, _, digits = text.lower().partition(":")
        require(
            name in CHIPS and digits.isdecimal(),
            f"the target is {text!r}; write CHIP:COUNT, as in h100:64, with {', '.join(CHIPS)}",
        )
        count = int(digits)
        if name in TPU_SLICES:
            largest = TPU_SLICES[name][2]
            exists = 4 <= count <= largest and count.bit_count() == 1
            rule = f"a power of two from 4 to {largest}"
        else:
            exists = 0 < count <= MAX_GPUS and (count < GPUS_A_HOST or count % GPUS_A_HOST == 0)
            rule = f"1 to {GPUS_A_HOST}, or whole hosts of {GPUS_A_HOST} up to {MAX_GPUS}"
        require(exists, f"the target is {text!r}, but the number of {name} chips must be {rule}")
        return cls(name, count)

    @property
    def chip(self) -> Chip:
        return CHIPS[self.name]

    @property
    def topology(self) -> str:
        """Hosts × 1 × GPUs a host, or the most nearly cubic TPU slice."""
        if self.chip.is_gpu:
            return f"{-(-self.count // GPUS_A_HOST)}x1x{min(self.count, GPUS_A_HOST)}"
        generation, axes, _ = TPU_SLICES[self.name]
        doublings = self.count.bit_length() - 1
        sides = [2 ** ((doublings + axis) // axes) for axis in range(axes)]
        sides.sort(key=lambda side: side == 1)  # A single host is called 2x2x1.
        return f"{generation}:{'x'.join(map(str, sides))}"

    @property
    def can_compile(self) -> bool:
        return self._compiler_devices is not None

    @functools.cached_property
    def devices(self) -> list[jax.Device]:
        """The compiler's, or else CPU devices: JAX lowers cuDNN's call on no abstract mesh."""
        if self._compiler_devices:
            return self._compiler_devices
        client: Any = xla_client.make_cpu_client(num_devices=self.count)
        return client.devices()

    def tracing(self) -> contextlib.AbstractContextManager:
        """JAX asks for this machine's cuDNN before it traces a call that will run on another's."""
        version = 90_000 + 100 * CUDNN_MINOR
        return mock.patch.object(cudnn, "check_cudnn_version", return_value=version)

    @property
    def compiler_options(self) -> dict[str, Any]:
        """cuDNN builds no kernel without a driver, so its calls stay in the program, unbuilt."""
        return {"xla_gpu_experimental_disable_binary_libraries": True} if self.chip.is_gpu else {}

    @functools.cached_property
    def _compiler_devices(self) -> list[jax.Device] | None:
        try:
            return self._gpus() if self.chip.is_gpu else self._tpus()
        except RuntimeError as error:
            if isinstance(error, NotImplementedError) or "not installed" in str(error):
                return None
            raise

    def _gpus(self) -> list[jax.Device]:
        return topologies.get_topology_desc(
            platform="cuda", topology=self.topology, target_config=_gpu_description(self.chip)
        ).devices

    def _tpus(self) -> list[jax.Device]:
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # or libtpu asks Google Cloud's metadata server
        return topologies.get_topology_desc(
            self.topology,
            "tpu",
            chip_config_name="megacore" if TPU_SLICES[self.name][1] == 3 else "default",
            chips_per_host_bounds=(2, 2, 1),
            num_slices=1,
        ).devices


def _gpu_description(chip: Chip) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    assert chip.compute_capability
    major, minor = chip.compute_capability
    shared, units, clock, cache, bandwidth = GPU_ARCHITECTURES[major, minor]
    features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    return f"""
        platform_name: "CUDA"
        device_description_str: "{chip.kind}"
        runtime_version {{ major: 13 }}
        dnn_version_info {{ major: 9 minor: {CUDNN_MINOR} }}
        gpu_device_info {{
            name: "{chip.kind}" runtime_version: "13.0.0" dnn_version: "9.{CUDNN_MINOR}.0"
            cuda_compute_capability {{
                major: {major} minor: {minor} feature_extension: {features}
            }}
            device_memory_size: {chip.memory} memory_bandwidth: {bandwidth * 10**9}
            core_count: {chip.multiprocessors} fpus_per_core: {units} clock_rate_ghz: {clock}
            l2_cache_size: {cache << 20} shared_memory_per_core: {shared << 10}
            shared_memory_per_block: {48 << 10} shared_memory_per_block_optin: {shared - 1 << 10}
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
            registers_per_core_limit: 65536 registers_per_block_limit: 65536
            block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
        }}"""
