"""The losses written out plainly in NumPy float64, sharing nothing with the library."""

import numpy as np
from scipy.special import expit, log_softmax


def batch(n, m=None, d=16, seed=0, noise=None):
    """Random embeddings of uneven length; with `noise`, texts are near their images."""
    rng = np.random.default_rng(seed)
    image, text = rng.normal(size=(n, d)), rng.normal(size=(m or n, d))
    if noise is not None:
        text = image + noise * text
    return [
        (side * rng.uniform(0.5, 3, (len(side), 1))).astype(np.float32) for side in (image, text)
    ]


def cosines_and_matches(
    image, text, image_ids=None, text_ids=None, image_mask=None, text_mask=None, normalize=True
):
    """Cosines and matches of the valid rows alone."""
    sides, labels = [], []
    for rows, ids, mask in ((image, image_ids, image_mask), (text, text_ids, text_mask)):
        keep = np.ones(len(rows), bool) if mask is None else mask
        ids = np.arange(len(rows)) if ids is None else ids
        rows = np.asarray(rows, np.float64)[keep]
        norms = np.linalg.norm(rows, axis=1, keepdims=True)
        sides.append(rows / np.where(norms == 0, 1, norms) if normalize else rows)
        labels.append(ids.reshape(len(ids), -1)[keep])
    return sides[0] @ sides[1].T, (labels[0][:, None] == labels[1][None]).any(-1)


def sigmoid(image, text, scale, bias, shift_matches=0.0, shift_others=0.0, **options):
    cosines, match = cosines_and_matches(image, text, **options)
    logits = scale * cosines + bias + np.where(match, shift_matches, shift_others)
    return np.logaddexp(0, np.where(match, -logits, logits)).sum() / len(cosines)


def sigmoid_variant(
    image, text, scale, bias, offsets, focal_gamma=0.0, negatives="all", keep=None, **options
):
    cosines, match = cosines_and_matches(image, text, **options)
    logits = scale * cosines + bias + offsets[options["text_mask"]]
    total = 0.0
    for row, hits in zip(logits, match, strict=True):
        others = np.sort(row[~hits])
        others = {"all": others, "hardest": others[::-1], "easiest": others}[negatives][:keep]
        right = np.concatenate([expit(row[hits]), expit(-others)])
        total -= ((1 - right) ** focal_gamma * np.log(right)).sum()
    return total / len(logits)


def distillation(image, text, scale, bias, offsets, teacher, **options):
    p = expit(
        scale * cosines_and_matches(image, text, **options)[0]
        + bias
        + offsets[options["text_mask"]]
    )
    q = expit(teacher[2] * cosines_and_matches(*teacher[:2], **options)[0] + teacher[3])
    return (q * np.log(q / p) + (1 - q) * np.log((1 - q) / (1 - p))).sum() / len(p)


def temperature(image, text, **options):
    return 0.07 * (1 + np.tanh(cosines_and_matches(image, text, **options)[0].std() / 0.5))


def sigmoid_gradients(image, text, scale, bias):
    """By the chain rule, for diagonal batches too large for finite differences."""
    cosines, match = cosines_and_matches(image, text)
    logits = scale * cosines + bias
    slopes = np.where(match, -expit(-logits), expit(logits)) / len(image)
    image, text = np.asarray(image, np.float64), np.asarray(text, np.float64)

    def through(rows, others, slopes):
        norms = np.linalg.norm(rows, axis=1, keepdims=True)
        unit = rows / norms
        gradient = scale * slopes @ (others / np.linalg.norm(others, axis=1, keepdims=True))
        return (gradient - unit * (unit * gradient).sum(1, keepdims=True)) / norms

    image_gradient, text_gradient = through(image, text, slopes), through(text, image, slopes.T)
    return image_gradient, text_gradient, (slopes * cosines).sum(), slopes.sum()


def softmax(image, text, scale, focal_gamma=0.0, direction="both", **options):
    cosines, match = cosines_and_matches(image, text, **options)

    def one_way(logits, match):
        rows = [
            log_softmax(row)[hits] for row, hits in zip(logits, match, strict=True) if hits.any()
        ]
        return np.mean([np.mean(-((-np.expm1(log_p)) ** focal_gamma) * log_p) for log_p in rows])

    means = {
        "image_to_text": one_way(scale * cosines, match),
        "text_to_image": one_way(scale * cosines.T, match.T),
    }
    return means.get(direction, np.mean(list(means.values())))


def finite_differences(function, *arguments, step=1e-6):
    arguments = [np.array(argument, np.float64) for argument in arguments]
    gradients = [np.zeros_like(argument) for argument in arguments]
    for argument, gradient in zip(arguments, gradients, strict=True):
        for index in np.ndindex(argument.shape):
            centre = argument[index].copy()
            for sign in (1, -1):
                argument[index] = centre + sign * step
                gradient[index] += sign * function(*arguments) / (2 * step)
            argument[index] = centre
    return gradients


def assert_close(actual, expected, tolerance=1e-5):
    """Each array is within `tolerance` of its expected value, relative to that value's norm."""
    if isinstance(expected, tuple | list):
        for a, e in zip(actual, expected, strict=True):
            assert_close(a, e, tolerance)
        return
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    error, size = np.linalg.norm(actual - expected), np.linalg.norm(expected)
    assert error <= tolerance * size, f"off by {error:.3g} in {size:.3g}"
