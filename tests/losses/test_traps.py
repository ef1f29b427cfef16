"""Inputs on which a careless implementation goes wrong."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

from siglip_jax import losses
from tests.losses import reference
from tests.losses.reference import assert_close, batch, finite_differences

value_and_gradients = jax.value_and_grad(losses.sigmoid_loss, (0, 1, 2, 3))


class ExtremesTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters(200.0, -200.0)
    def test_logits_of_200_keep_their_gradient(self, scale):
        image = np.array([[1, 0], [-1, 0], [0.6, 0.8]], np.float32)
        arguments = image, image[[0, 1, 0]], scale, 0.0
        value, gradients = self.variant(value_and_gradients)(*arguments)
        assert_close(value, reference.sigmoid(*arguments))
        assert_close(gradients, reference.sigmoid_gradients(*arguments))

        value, gradient = self.variant(jax.value_and_grad(losses.softmax_loss, 2))(*arguments[:3])
        assert_close(value, reference.softmax(*arguments[:3]))
        assert_close(gradient, finite_differences(reference.softmax, *arguments[:3])[2])

    @chex.variants(with_jit=True, without_jit=True)
    def test_zero_embedding(self):
        image, text = batch(6)
        image[2] = 0
        value, gradients = self.variant(value_and_gradients)(image, text, 10.0, -3.0)
        assert_close(value, reference.sigmoid(image, text, 10.0, -3.0))
        chex.assert_tree_all_finite(gradients)
        dense = jax.grad(losses.dense_sigmoid_loss, (0, 1, 2, 3))(image, text, 10.0, -3.0)
        assert_close(gradients, dense)

    @chex.variants(with_jit=True, without_jit=True)
    def test_fp16_sums_do_not_overflow(self):
        image, text = (side.astype(np.float16) for side in batch(512))
        value, gradients = self.variant(value_and_gradients)(image, text, 0.0, 0.0)
        assert round(float(value), 2) == 354.89
        assert_close(gradients[3], 512 / 2 - 1)
        chex.assert_tree_all_finite(gradients)


def test_confident_batch(backend):
    arguments = (*backend.cast(*batch(256, d=512, noise=0.3)), 117.3, -40.0)
    result = value_and_gradients(*arguments, backend=backend.name)
    assert result[0] < 1e-6
    # A logit near 100 is only known to 1e-5 in fp32, and the loss is its exponential.
    expected = reference.sigmoid(*arguments), reference.sigmoid_gradients(*arguments)
    backend.assert_close(result, expected, 1e-4)


@pytest.mark.parametrize("scale", [200.0, -200.0])
def test_extreme_logits_beside_a_zero_embedding(scale, backend):
    image, text = backend.cast([[1, 0], [-1, 0], [3, 4], [0, 0]], [[1, 0], [-1, 0], [1, 0], [0, 1]])
    value, gradients = value_and_gradients(image, text, scale, 0.0, backend=backend.name)
    plain = functools.partial(reference.sigmoid, image, text)
    expected = plain(scale, 0.0), finite_differences(plain, scale, 0.0)
    backend.assert_close((value, gradients[2:]), expected)
    chex.assert_tree_all_finite(gradients)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_non_finite_input_shows_in_the_result(poison, backend):
    image, text = backend.cast(*batch(6))
    image[1, 3] = poison
    assert np.isnan(losses.sigmoid_loss(image, text, 10.0, -3.0, backend=backend.name))


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_non_finite_input_shows_in_the_row_statistics(poison):
    image, text = batch(6)
    image[1, 3] = poison
    assert np.isnan(losses.softmax_loss(image, text, 10.0))
    assert np.isnan(losses.softmax_loss(image, text, 10.0, focal_gamma=2))
    assert np.isnan(losses.calibrate_bias(image, text, 10.0))


@pytest.mark.parametrize(
    "loss", [functools.partial(losses.sigmoid_loss, bias=-3.0), losses.softmax_loss]
)
def test_padding_may_hold_anything(loss, backend):
    image, text = backend.cast(*batch(10))
    mask = np.arange(10) > 4  # one tile is all padding
    differentiated = jax.value_and_grad(functools.partial(loss, backend=backend.name), (0, 1, 2))
    expected, (*expected_rows, expected_scale) = differentiated(image[mask], text[mask], 5.0)
    image[~mask], text[~mask] = np.nan, np.inf
    value, (*rows, scale) = differentiated(image, text, 5.0, mask=mask, tile_size=4)
    backend.assert_close(
        (value, [scale, *(r[mask] for r in rows)]), (expected, [expected_scale, *expected_rows])
    )
    assert not any(r[~mask].any() for r in rows)

    nothing = differentiated(image, text, 5.0, mask=np.zeros(10, bool), tile_size=4)
    assert not any(leaf.any() for leaf in jax.tree.leaves(nothing))


def test_fp16_gradients_survive_until_the_loss_scale():
    image, text = (side.astype(np.float16) for side in batch(64, d=64, noise=0.1))
    gradient = jax.grad(lambda x: 2.0**24 * losses.sigmoid_loss(x, text, 40.0, -25.0))(image)
    unscaled = reference.sigmoid_gradients(image, text, 40.0, -25.0)[0]
    assert np.median(np.abs(unscaled)) < 2.0**-25  # it would round to zero
    assert gradient.dtype == jnp.float16
    assert_close(gradient, 2.0**24 * unscaled, 1e-3)


def test_bf16_inputs_are_not_rounded_again(backend):
    image, text = (jnp.asarray(side, jnp.bfloat16) for side in batch(128, d=256, noise=8.0))
    value, gradients = value_and_gradients(image, text, 117.3, -12.9, backend=backend.name)
    assert_close(value, reference.sigmoid(image, text, 117.3, -12.9))
    assert gradients[0].dtype == jnp.bfloat16
    assert_close(gradients, reference.sigmoid_gradients(image, text, 117.3, -12.9), 3e-3)


def test_64_bit_ids_keep_their_high_bits(backend):
    image, text = backend.cast(*batch(4))
    ids = 5 + (np.arange(4, dtype=np.int64) << 32)
    expected = reference.sigmoid(image, text, 5.0, -1.0)

    def loss(ids):
        options = {"image_ids": ids, "text_ids": ids, "backend": backend.name}
        return losses.sigmoid_loss(image, text, 5.0, -1.0, **options)

    assert_close(loss(ids), expected)
    assert_close(jax.jit(loss)(losses.wide_ids(ids)), expected)


def test_ids_of_different_widths_match_by_value():
    image, text = batch(4)
    ids = {"image_ids": jnp.arange(4, dtype=jnp.int8) - 2, "text_ids": [-2, -1, 0, 1]}
    expected = reference.sigmoid(image, text, 5.0, -1.0)
    assert_close(losses.sigmoid_loss(image, text, 5.0, -1.0, **ids), expected)


def test_focal_gradient_is_finite_at_certainty(backend):
    rows = jnp.eye(4, dtype=backend.dtype)
    tiled = functools.partial(losses.softmax_loss, backend=backend.name)
    for loss in (tiled, losses.dense_softmax_loss) if backend.name == "xla" else (tiled,):
        chex.assert_tree_all_finite(jax.grad(loss, (0, 1, 2))(rows, rows, 200.0, focal_gamma=0.5))


@pytest.mark.parametrize(("precision", "highest"), [(None, 3), ("default", 0)])
def test_fp32_products_get_full_precision_on_accelerators(precision, highest):
    traced = jax.jit(functools.partial(value_and_gradients, precision=precision)).trace(
        *batch(8), 5.0, -1.0
    )
    program = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert program.count("precision = [HIGHEST, HIGHEST]") == highest


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image": np.ones(4)}, r"image must have shape \[rows, d\]"),
        ({"image": np.ones((0, 3))}, "not be empty"),
        ({"text": np.ones((4, 3), int)}, "floating-point"),
        ({"text": np.ones((4, 2))}, "3 wide but text is 2 wide"),
        ({"text": np.ones((5, 3))}, "4 images and 5 texts need image_ids"),
        ({"scale": np.ones(4)}, "scale must be a scalar"),
        ({"image_ids": np.arange(4)}, "both image_ids and text_ids"),
        ({"image_ids": np.arange(3), "text_ids": np.arange(4)}, "image_ids has 3 rows"),
        ({"image_ids": np.ones(4), "text_ids": np.ones(4)}, "ids must be integers"),
        ({"image_ids": np.ones((4, 2), int), "text_ids": np.arange(4)}, "2 columns"),
        ({"mask": np.ones((4, 4))}, r"mask must have shape \[4\]"),
        ({"mask": np.ones(4), "text_mask": np.ones(4)}, "covers both sides"),
        ({"axis_name": "data"}, "not an axis of an enclosing shard_map"),
        ({"axis": "data"}, "unknown keyword 'axis'"),
    ],
)
def test_mistakes_are_named(changes, message):
    arguments = {"image": np.ones((4, 3)), "text": np.ones((4, 3)), "scale": 1.0, "bias": 0.0}
    with pytest.raises((ValueError, TypeError), match=message):
        losses.sigmoid_loss(**arguments | changes)
