"""A model with its preprocessing: from files and strings to embeddings and logits."""

import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np

from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.data.images import Array, ImageInput, as_numpy, load_pixels
from siglip_jax.data.pictures.levels import CHANNELS
from siglip_jax.errors import UserError
from siglip_jax.inference.runtime import Items, Prepare, Runtime
from siglip_jax.storage import PathLike

if TYPE_CHECKING:
    import jax

    from siglip_jax.models.siglip import SigLIP

Images = ImageInput | Iterable[ImageInput]


class Model:
    """Runs on `devices`: by default this host's accelerators, or its CPU. Never on other hosts'.

    Attributes:
        spec: The towers' sizes and the preprocessing.
        origin: The MODEL that `load` was given.
    """

    origin: str | None = None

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
        self._flax = FlaxRuntime(spec.config, weights, dtype, devices)
        self._runtime: Runtime = self._flax

    @property
    def module(self) -> "SigLIP":
        """The Flax NNX model. If it is changed in place, all else here follows it."""
        return self._flax.module

    @property
    def weights(self) -> dict[str, np.ndarray]:
        """A float32 copy of `module`'s weights, by their stored names, with the layers stacked."""
        return self._flax.weights.stored()

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Put `weights`, named and shaped as `self.weights`, into `module`."""
        self._flax.set_weights(weights)

    def save(self, folder: PathLike) -> None:
        """Write a folder that `load` and every command open. It replaces only a saved model."""
        from siglip_jax.checkpoints.saved import save_model

        save_model(folder, self.spec, self.weights)

    @property
    def scale(self) -> float:
        """t, in logit = t · cosine + b."""
        return float(np.exp(np.asarray(self.module.log_scale[...])))

    @property
    def bias(self) -> float:
        """b."""
        return float(self.module.bias[...])

    def embed_images(self, images: Images) -> np.ndarray:
        """Unit embeddings [N, d] of paths, encoded bytes, PIL images or arrays, of any size."""
        return self._on_pictures(functools.partial(self._runtime.embed, "image"), images)

    def patch_features(self, images: Images) -> np.ndarray:
        """The image tower's output before pooling, [N, patches, tower width], row by row."""
        return self._on_pictures(self._flax.patch_features, images)

    def _on_pictures(
        self, run: Callable[[Items, Prepare], np.ndarray], images: Images
    ) -> np.ndarray:
        decode = functools.partial(load_pixels, spec=self.spec.image)
        with ThreadPoolExecutor() as pool:
            return run(_as_pictures(images), lambda batch: np.stack(list(pool.map(decode, batch))))

    def embed_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Unit embeddings [N, d] of uint8 [N, size, size, 3], resized as `spec.image` says."""
        return self._runtime.embed("image", pixels, np.asarray)

    def embed_texts(self, texts: Iterable[str], *, prompts: bool = False) -> np.ndarray:
        """Unit embeddings [M, d]. With `prompts`, texts are treated as zero-shot prompts."""
        tokenize = functools.partial(self.spec.tokenizer, prompts=prompts)
        return self._runtime.embed("text", as_list(texts), tokenize)

    def logits(self, images: Images, texts: Iterable[str], *, prompts: bool = False) -> np.ndarray:
        """[N, M]. The sigmoid of a logit is the probability that its pair matches."""
        cosines = self.embed_images(images) @ self.embed_texts(texts, prompts=prompts).T
        return self.scale * cosines + self.bias

    @property
    def fingerprint(self) -> str:
        """A hash of the weights and the preprocessing: equal for models that embed alike."""
        described = json.dumps(self.spec.describe(), sort_keys=True)
        return self._flax.weights.digest(described + self.spec.tokenizer.backend.to_str())


def _as_pictures(images: Images) -> list[Any]:
    """An array of numbers is one picture, or a batch of them."""
    if not isinstance(images, Array) or len(shape := np.shape(images)) < 2:
        return as_list(images)
    if len(shape) == 2 or (len(shape) == 3 and shape[2] in CHANNELS):
        return [images]
    if len(shape) == 3 and shape[0] in (3, 4):
        raise UserError(
            f"an array of shape {list(shape)} may be one picture or {shape[0]} grey ones; "
            "give [array] for one, or list(array) for several"
        )
    return list(as_numpy(images))


def as_list(items: Any) -> list[Any]:
    """One text, path or picture is a list of one."""
    if isinstance(items, np.ndarray) and not items.ndim:
        return [items.item()]
    return (
        [items]
        if isinstance(items, str | bytes) or not isinstance(items, Iterable)
        else list(items)
    )
