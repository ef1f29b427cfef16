"""Focal weights, chosen negatives, offsets, distillation and the dynamic temperature."""

import functools

import jax
import numpy as np
import pytest

from siglip_jax import losses
from tests.losses import reference
from tests.losses.reference import assert_close, batch, finite_differences
from tests.losses.test_ring import make_mesh

pytestmark = pytest.mark.usefixtures("unoptimised")

OPTIONS = {
    "image_ids": np.arange(15) % 12,
    "text_ids": np.arange(18) // 2,
    "image_mask": np.arange(15) != 4,
    "text_mask": np.arange(18) % 7 > 0,
}
ARGUMENTS = (*batch(15, 18, d=4), 3.0, -1.0, np.linspace(-1, 1, 18, dtype=np.float32))
TEACHER = losses.Teacher(*batch(15, 18, d=6, seed=1), 7.0, -2.0)


def on(devices):
    return {"mesh": make_mesh(data=devices) if devices > 1 else None, "tile_size": 4}


@pytest.mark.parametrize(("devices", "gamma"), [(1, 2.0), (3, 0.5)])
def test_focal_weights_and_offsets(devices, gamma, backend):
    arguments = (*backend.cast(*ARGUMENTS[:2]), *ARGUMENTS[2:])
    options = {"focal_gamma": gamma, **OPTIONS}

    def loss(*arguments):
        where = {"backend": backend.name, **on(devices)}
        return losses.sigmoid_loss(*arguments[:4], bias_offsets=arguments[4], **options, **where)

    plain = functools.partial(reference.sigmoid_variant, **options)
    expected = plain(*arguments), finite_differences(plain, *arguments)
    backend.assert_close(jax.jit(jax.value_and_grad(loss, range(5)))(*arguments), expected)


@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize(
    "settings",
    [
        {"negatives": "hardest", "keep": 5, "focal_gamma": 0.5},
        {"negatives": "easiest", "keep": 3},
        {"negatives": "hardest", "keep": 1000},
        {"teacher": TEACHER},
    ],
    ids=lambda settings: "-".join(f"{k}={v}"[:17] for k, v in settings.items()),
)
def test_against_float64_and_finite_differences(settings, devices):
    ours, plain = losses.sigmoid_loss, reference.sigmoid_variant
    if "teacher" in settings:
        ours, plain = losses.distillation_loss, reference.distillation

    def loss(*arguments):
        return ours(*arguments[:4], bias_offsets=arguments[4], **settings, **OPTIONS, **on(devices))

    plain = functools.partial(plain, **settings, **OPTIONS)
    expected = plain(*ARGUMENTS), finite_differences(plain, *ARGUMENTS)
    assert_close(jax.jit(jax.value_and_grad(loss, range(5)))(*ARGUMENTS), expected)


def test_random_negatives_are_uniform_and_the_same_on_any_devices():
    n, keep, rounds = 12, 3, 400
    image, text = np.split(np.eye(2 * n, dtype=np.float32), 2)

    def kept_pairs(key, devices):
        """Orthogonal embeddings make each image's gradient spell out its row of pairs."""
        options = {"negatives": "random", "keep": keep, "key": key, **on(devices)}
        return jax.grad(losses.sigmoid_loss)(image, text, 1.0, 0.0, **options)[:, n:] > 0

    keys = jax.random.split(jax.random.key(0), rounds)
    kept = np.asarray(jax.vmap(functools.partial(kept_pairs, devices=1))(keys))
    np.testing.assert_array_equal(kept_pairs(keys[0], devices=3), kept[0])
    assert (kept.sum(2) == keep).all()
    np.testing.assert_allclose(kept.mean(0), (1 - np.eye(n)) * keep / (n - 1), atol=0.09)

    image, text = batch(n, d=4)
    loss = jax.jit(
        functools.partial(losses.sigmoid_loss, negatives="random", keep=keep, key=keys[0])
    )
    logit_mask = kept[0] | np.eye(n, dtype=bool)

    def plain(image, text, scale, bias):
        cosines, match = reference.cosines_and_matches(image, text)
        logits = scale * cosines + bias
        return np.logaddexp(0, np.where(match, -logits, logits))[logit_mask].sum() / n

    arguments = image, text, 3.0, -1.0
    expected = plain(*arguments), finite_differences(plain, *arguments)
    assert_close(jax.value_and_grad(loss, range(4))(*arguments), expected)


@pytest.mark.parametrize("devices", [1, 3])
def test_dynamic_temperature(devices):
    image, text = ARGUMENTS[:2]
    for shift in (0, 300):  # the second: nearly collapsed, as in a fresh model
        tau = losses.dynamic_temperature(image + shift, text + shift, **OPTIONS, **on(devices))
        assert_close(tau, reference.temperature(image + shift, text + shift, **OPTIONS), 1e-6)


def test_calibration_counts_the_offsets():
    image, text, scale, _, offsets = ARGUMENTS
    options = {"bias_offsets": offsets + 30, **OPTIONS}
    bias = losses.calibrate_bias(image, text, scale, **options)
    _, sums = losses.sigmoid_loss(image, text, scale, bias, return_gradient_sums=True, **options)
    assert_close(-sums.positive, sums.negative, 1e-4)


def test_no_gradient_reaches_the_teacher():
    loss = functools.partial(losses.distillation_loss, *ARGUMENTS[:4], **OPTIONS)
    assert not any(leaf.any() for leaf in jax.grad(loss)(TEACHER))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"negatives": "hard", "keep": 1}, "must be one of"),
        ({"negatives": "hardest"}, "together with keep"),
        ({"keep": 2}, "together with keep"),
        ({"negatives": "random", "keep": 2}, "needs key"),
        ({"focal_gamma": -1}, "not be negative"),
        ({"bias_offsets": np.ones(15)}, "each of 18 texts"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        losses.sigmoid_loss(*ARGUMENTS[:4], **settings, **OPTIONS)
