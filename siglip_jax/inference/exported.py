"""The `Model` of an ONNX or StableHLO export."""

import tempfile
from typing import NoReturn

import numpy as np
from etils import epath

from siglip_jax.checkpoints.exports import Manifest
from siglip_jax.checkpoints.files import is_remote
from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.errors import UserError, require
from siglip_jax.inference.extras import require_extra
from siglip_jax.inference.model import Model
from siglip_jax.inference.runtime import Runtime, example_input

THREADS_NEED_ONNX = "threads can be set only for an ONNX export; JAX uses every core that it may"


class ExportedModel(Model):
    def __init__(self, folder: epath.PathLike, *, threads: int | None = None):
        folder = epath.Path(folder)
        self.manifest = Manifest.load(folder)
        self.spec = ModelSpec.load(folder)
        self.scale, self.bias = self.manifest.scale, self.manifest.bias
        self.fingerprint = self.manifest.fingerprint
        self._runtime = self._start(self._local(folder), threads)

    @property
    def module(self) -> NoReturn:
        raise UserError("an export has no Flax module; load the model that it was made from")

    def embed_pixels(self, pixels: np.ndarray) -> np.ndarray:
        pixels, row = np.asarray(pixels), example_input(self.spec.config, "image")
        require(
            not len(pixels) or (pixels.dtype, pixels.shape[1:]) == (row.dtype, row.shape),
            f"pixels are {pixels.dtype}{list(pixels.shape)}; this export takes uint8 "
            f"[N, {', '.join(map(str, row.shape))}]",
        )
        return super().embed_pixels(pixels)

    def _local(self, folder: epath.Path) -> epath.Path:
        if not is_remote(folder):
            return folder.resolve()  # the towers are read later, perhaps from another directory
        self._download = tempfile.TemporaryDirectory()
        for file in folder.iterdir():
            file.copy(epath.Path(self._download.name, file.name))
        return epath.Path(self._download.name)

    def _start(self, folder: epath.Path, threads: int | None) -> Runtime:
        if self.manifest.format == "onnx":
            require_extra("onnx", "onnxruntime")
            require(threads is None or threads > 0, f"threads is {threads}; it must be at least 1")
            from siglip_jax.inference.onnx_runtime import OnnxRuntime

            return OnnxRuntime(folder, self.spec.config, threads)
        require_extra("stablehlo", "flatbuffers")
        require(threads is None, THREADS_NEED_ONNX)
        from siglip_jax.inference.stablehlo_runtime import StableHloRuntime

        return StableHloRuntime(folder, self.spec.config)
