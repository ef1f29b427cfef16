"""How closely an export follows the model that it was made from."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.errors import require
from siglip_jax.inference import Model

MAX_FLOAT_DIFFERENCE = 1e-4
MIN_INT8_COSINE = 0.99

TRIAL_TEXTS = ["", "A photo of TWO cats, 一只猫 </s>", "a red circle left of a square; " * 30]


class Samples(NamedTuple):
    pixels: np.ndarray
    texts: list[str]


@dataclass(frozen=True)
class Closeness:
    """Of one tower's unit embeddings."""

    samples: int
    mean_cosine: float
    min_cosine: float
    max_difference: float


@dataclass(frozen=True)
class Agreement:
    precision: str
    image: Closeness
    text: Closeness

    def __str__(self) -> str:
        if self.precision != "int8":
            return f"Embeddings differ from the model's by at most {self.max_difference:.1e}"
        image, text = (
            f"{tower.mean_cosine:.4f} on {tower.samples} {kind} (lowest {tower.min_cosine:.4f})"
            for kind, tower in (("pictures", self.image), ("texts", self.text))
        )
        return f"Mean cosine to float32, held out from calibration: {image}, {text}"

    @property
    def max_difference(self) -> float:
        return float(np.max([self.image.max_difference, self.text.max_difference]))

    def require_close(self) -> None:
        """A NaN fails too."""
        if self.precision == "int8":
            close = all(t.mean_cosine >= MIN_INT8_COSINE for t in (self.image, self.text))
            rule = f"both must reach {MIN_INT8_COSINE}; calibrate on other data, or omit --int8"
        else:
            close = self.max_difference <= MAX_FLOAT_DIFFERENCE
            rule = f"the limit is {MAX_FLOAT_DIFFERENCE:.0e}; are the model's weights damaged?"
        require(close, f"the export failed its check, and nothing was written. {self}, but {rule}")


def trial_samples(spec: ModelSpec) -> Samples:
    """For a float export, whose faults show on any input: noise, a ramp and a blank."""
    shape = (spec.image.size, spec.image.size, 3)
    noise = np.random.default_rng(0).integers(256, size=shape)
    ramp = np.linspace(0, 255, noise.size).reshape(shape) * [1, 0.5, 0.2]
    return Samples(np.stack([noise, ramp, np.full(shape, 255)]).astype(np.uint8), TRIAL_TEXTS)


def compare(model: Model, export: Model, samples: Samples, precision: str) -> Agreement:
    images = (each.embed_pixels(samples.pixels) for each in (model, export))
    texts = (each.embed_texts(samples.texts) for each in (model, export))
    return Agreement(precision, closeness(*images), closeness(*texts))


def closeness(expected: np.ndarray, found: np.ndarray) -> Closeness:
    cosines, difference = np.vecdot(expected, found), np.abs(expected - found).max()
    return Closeness(len(cosines), float(cosines.mean()), float(cosines.min()), float(difference))
