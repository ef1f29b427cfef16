"""Zero-shot classification of a few images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from siglip_jax.inference.model import Images, Model, as_list


class Match(NamedTuple):
    label: str
    logit: float
    sigmoid: float  # the probability that this pair matches, whatever the other labels are
    softmax: float  # its probability if exactly one of the labels is right


def classify(
    model: Model, images: Images, labels: Sequence[str], template: str = "{}"
) -> list[list[Match]]:
    """Each image's labels, best first. A label's prompt is `template` with it in place of {}."""
    labels = as_list(labels)
    prompts = [template.replace("{}", label) for label in labels]
    logits = model.logits(images, prompts, prompts=True).astype(np.float64)
    sigmoid = np.exp(-np.logaddexp(0, -logits))
    softmax = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    return [
        sorted(map(Match, labels, *rows.tolist()), key=lambda match: -match.logit)
        for rows in np.stack([logits, sigmoid, softmax], axis=1)
    ]
