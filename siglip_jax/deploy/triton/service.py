"""Answering a batch of requests, with one call of each tower."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from siglip_jax.data.images import BadImage, load_pixels
from siglip_jax.deploy.triton.relay import Answer, Request
from siglip_jax.deploy.triton.settings import Settings
from siglip_jax.deploy.triton.text_cache import Text, TextCache
from siglip_jax.errors import UserError, require
from siglip_jax.inference import Model

COUNTERS = {
    "siglip_images_embedded": "Images that went through the image tower",
    "siglip_texts_embedded": "Texts that went through the text tower",
    "siglip_text_cache_hits": "Texts whose embedding was already known",
}
NOTHING = np.empty(0, object)


class Decoded(NamedTuple):
    pixels: list[np.ndarray]
    texts: list[Text]


class Service:
    def __init__(self, model: Model, settings: Settings, threads: int):
        self._model = model
        self._settings = settings
        self._cache = TextCache(model, settings.cached_texts)
        # Requests wait for their pictures in one pool, while the other decodes them all.
        self._requests, self._pictures = ThreadPoolExecutor(threads), ThreadPoolExecutor(threads)

    def answer(self, requests: list[Request]) -> tuple[list[Answer], dict[str, int]]:
        """An answer to each request, and how much each of COUNTERS has risen."""
        outcomes = list(self._requests.map(self._decode_or_refuse, requests))
        good = [outcome for outcome in outcomes if isinstance(outcome, Decoded)]
        images = self._model.embed_pixels(np.array([p for each in good for p in each.pixels]))
        texts, computed = self._cache.embed([text for each in good for text in each.texts])
        image_parts = _split(images, [len(each.pixels) for each in good])
        text_parts = _split(texts, [len(each.texts) for each in good])
        answers = [
            outcome
            if isinstance(outcome, str)
            else self._outputs(request, next(image_parts), next(text_parts))
            for request, outcome in zip(requests, outcomes, strict=True)
        ]
        counts = (len(images), computed, len(texts) - computed)
        return answers, dict(zip(COUNTERS, counts, strict=True))

    def _decode_or_refuse(self, request: Request) -> Decoded | str:
        try:
            return self._decode(request)
        except UserError as error:
            return str(error)

    def _decode(self, request: Request) -> Decoded:
        if request.parameters is None:
            raise UserError("the request's parameters are not UTF-8")
        limits, prompts = self._settings, request.parameters.get("prompts", False)
        images = _items(request, "images", limits.max_images, limits.max_image_bytes)
        texts = _items(request, "texts", limits.max_texts, limits.max_text_bytes)
        require(images or texts, "the request has no images and no texts")
        require(isinstance(prompts, bool), "the parameter prompts must be true or false")
        strings = [(_string(index, text), prompts) for index, text in enumerate(texts)]
        return Decoded(list(self._pictures.map(self._pixels, range(len(images)), images)), strings)

    def _pixels(self, index: int, image: bytes) -> np.ndarray:
        try:
            return load_pixels(bytes(image), self._model.spec.image)  # a str would be a path
        except BadImage as error:
            raise BadImage(error.reason, f"images[{index}]") from None

    def _outputs(self, request: Request, images: np.ndarray, texts: np.ndarray) -> Answer:
        """Each row of the request's tensors is matched on its own."""
        rows = len(next(iter(request.inputs.values())))
        images, texts = (x.reshape(rows, len(x) // rows, x.shape[1]) for x in (images, texts))
        logits = self._model.scale * (images @ texts.mT) + self._model.bias
        outputs = {
            "image_embeddings": images,
            "text_embeddings": texts,
            "logits": logits,
            "probabilities": np.exp(-np.logaddexp(0, -logits)),
        }
        # Empty ones are left out: asked to classify one, Triton crashes.
        wanted = {name: outputs[name] for name in request.outputs or outputs if outputs[name].size}
        lacking = "texts" if images.size else "images"
        return wanted or f"the request has no {lacking}, so no {' or '.join(request.outputs)}"


def _items(request: Request, name: str, most: int, longest: int) -> list[bytes]:
    items = request.inputs.get(name, NOTHING).ravel().tolist()
    require(len(items) <= most, f"the request has {len(items):,} {name}; the limit is {most:,}")
    for index, size in enumerate(map(len, items)):
        require(size <= longest, f"{name}[{index}]: {size:,} bytes; the limit is {longest:,}")
    return items


def _string(index: int, text: bytes) -> str:
    try:
        return text.decode()
    except UnicodeDecodeError:
        raise UserError(f"texts[{index}]: not UTF-8") from None


def _split(rows: np.ndarray, sizes: list[int]) -> Iterator[np.ndarray]:
    return iter(np.split(rows, np.cumsum(sizes, dtype=int)))
