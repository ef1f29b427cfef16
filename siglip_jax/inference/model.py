"""A model with its preprocessing: from files and strings to embeddings and logits."""

import functools
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np

from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.data.images import ImageInput, load_pixels
from siglip_jax.errors import UserError
from siglip_jax.inference.runtime import Runtime

if TYPE_CHECKING:
    import jax

    from siglip_jax.models.siglip import SigLIP


class Model:
    """Runs on `devices`: by default this host's accelerators, or its CPU. Never on other hosts'.

    Attributes:
        spec: The towers' sizes and the preprocessing.
        scale: t, in logit = t · cosine + b.
        bias: b.
    """

    def __init__(
        self,
        spec: ModelSpec,
        weights: Mapping[str, Any],
        *,
        dtype: str = "float32",
        devices: "Sequence[jax.Device] | None" = None,
    ):
        from siglip_jax.inference.flax_runtime import FlaxRuntime  # exports start without Flax

        self.spec = spec
        self._weights = {name: np.asarray(array) for name, array in weights.items()}
        self.scale = float(np.exp(self._weights["log_scale"]))
        self.bias = float(self._weights["bias"])
        runtime = FlaxRuntime(spec.config, self._weights, dtype, devices)
        self._runtime: Runtime = runtime
        self._module = runtime.module

    @property
    def module(self) -> "SigLIP":
        """The Flax NNX model, with `encode_image(pixels)` and `encode_text(tokens)`."""
        return self._module

    def embed_images(self, images: Iterable[ImageInput]) -> np.ndarray:
        """Unit embeddings [N, d] of paths, encoded bytes or PIL images."""
        decode = functools.partial(load_pixels, spec=self.spec.image)
        with ThreadPoolExecutor() as pool:
            return self._runtime.embed(
                "image",
                _as_list(images, "images"),
                lambda batch: np.stack(list(pool.map(decode, batch))),
            )

    def embed_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Unit embeddings [N, d] of uint8 [N, size, size, 3], resized as `spec.image` says."""
        return self._runtime.embed("image", pixels, np.asarray)

    def embed_texts(self, texts: Iterable[str], *, prompts: bool = False) -> np.ndarray:
        """Unit embeddings [M, d]. With `prompts`, texts are treated as zero-shot prompts."""
        tokenize = functools.partial(self.spec.tokenizer, prompts=prompts)
        return self._runtime.embed("text", _as_list(texts, "texts"), tokenize)

    def logits(
        self, images: Iterable[ImageInput], texts: Iterable[str], *, prompts: bool = False
    ) -> np.ndarray:
        """[N, M]. The sigmoid of a logit is the probability that its pair matches."""
        cosines = self.embed_images(images) @ self.embed_texts(texts, prompts=prompts).T
        return self.scale * cosines + self.bias

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the weights and the preprocessing: equal for models that embed alike."""
        digest = hashlib.sha256(json.dumps(self.spec.describe(), sort_keys=True).encode())
        digest.update(self.spec.tokenizer.backend.to_str().encode())
        for name in sorted(self._weights):
            digest.update(np.ascontiguousarray(self._weights[name]).data)
        return digest.hexdigest()


def _as_list(items: Iterable[Any], name: str) -> list[Any]:
    if isinstance(items, ImageInput):
        raise UserError(f"{name} must be a list; put a single one in brackets")
    return list(items)
