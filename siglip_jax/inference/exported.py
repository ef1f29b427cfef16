"""The `Model` of an ONNX or StableHLO export."""

from typing import NoReturn

import numpy as np

from siglip_jax.checkpoints.exports import Manifest
from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.errors import UserError, require
from siglip_jax.inference.extras import require_extra
from siglip_jax.inference.model import Model
from siglip_jax.inference.runtime import Runtime
from siglip_jax.storage import Path, PathLike
from siglip_jax.storage.reading import local_copy

THREADS_NEED_ONNX = "threads can be set only for an ONNX export; JAX uses every core that it may"


class ExportedModel(Model):
    def __init__(self, folder: PathLike, *, threads: int | None = None):
        folder = Path(folder)
        self.manifest = Manifest.load(folder)
        self.spec = ModelSpec.load(folder)
        self._files = local_copy(folder)  # The towers are read later, when they are first used.
        self._runtime = self._start(self._files, threads)

    @property
    def _flax(self) -> NoReturn:  # type: ignore[override]
        raise UserError(
            "an export has no Flax module, and gives only embeddings and logits; "
            "load the model that it was made from"
        )

    @property
    def scale(self) -> float:
        return self.manifest.scale

    @property
    def bias(self) -> float:
        return self.manifest.bias

    @property
    def fingerprint(self) -> str:
        return self.manifest.fingerprint

    def embed_pixels(self, pixels: np.ndarray) -> np.ndarray:
        pixels, row = np.asarray(pixels), self.spec.config.image.example()
        require(
            not len(pixels) or (pixels.dtype, pixels.shape[1:]) == (row.dtype, row.shape),
            f"pixels are {pixels.dtype}{list(pixels.shape)}; this export takes uint8 "
            f"[N, {', '.join(map(str, row.shape))}]",
        )
        return super().embed_pixels(pixels)

    def _start(self, folder: Path, threads: int | None) -> Runtime:
        if self.manifest.format == "onnx":
            require_extra("onnx", "onnxruntime")
            require(threads is None or threads > 0, f"threads is {threads}; it must be at least 1")
            from siglip_jax.inference.onnx_runtime import OnnxRuntime

            return OnnxRuntime(folder, self.spec.config, threads)
        require_extra("stablehlo", "flatbuffers")
        require(threads is None, THREADS_NEED_ONNX)
        from siglip_jax.inference.stablehlo_runtime import StableHloRuntime

        return StableHloRuntime(folder, self.spec.config)
