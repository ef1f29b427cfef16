"""Values and gradients on one device, against float64."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from hypothesis import given, settings
from hypothesis import strategies as st

from siglip_jax import losses
from tests.losses import reference
from tests.losses.reference import assert_close, batch, finite_differences

PAIRINGS = {
    "diagonal": (11, 11, {}),
    "unnormalised": (7, 7, {"normalize": False}),
    "ids_and_masks": (
        10,
        13,
        {
            "image_ids": np.stack([np.arange(10) % 7, np.arange(10) // 2], 1),
            "text_ids": np.stack([np.arange(13) + 2, np.arange(13) % 9 + 1], 1),
            "image_mask": np.arange(10) != 3,
            "text_mask": np.arange(13) % 5 != 1,
        },
    ),
}


@pytest.mark.usefixtures("unoptimised")
class GradientTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters(*PAIRINGS)
    def test_sigmoid_gradients_and_sums_match_finite_differences(self, pairing):
        n, m, options = PAIRINGS[pairing]
        arguments = (*batch(n, m, d=5), 3.0, -1.5)
        loss = functools.partial(
            losses.sigmoid_loss, return_gradient_sums=True, tile_size=4, **options
        )
        differentiated = self.variant(jax.value_and_grad(loss, (0, 1, 2, 3), has_aux=True))
        (value, sums), gradients = differentiated(*arguments)

        plain = functools.partial(reference.sigmoid, **options)
        assert_close(value, plain(*arguments))
        assert_close([*gradients, *sums], finite_differences(plain, *arguments, 0.0, 0.0))

    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters(
        ("diagonal", 0.0, "both"),
        ("diagonal", 2.0, "image_to_text"),
        ("ids_and_masks", 0.0, "text_to_image"),
        ("ids_and_masks", 0.5, "both"),
    )
    def test_softmax_gradients_match_finite_differences(self, pairing, gamma, direction):
        n, m, options = PAIRINGS[pairing]
        options = {**options, "focal_gamma": gamma, "direction": direction}
        arguments = (*batch(n, m, d=5), 3.0)
        plain = functools.partial(reference.softmax, **options)
        expected = plain(*arguments), finite_differences(plain, *arguments)
        for loss in (losses.softmax_loss, losses.dense_softmax_loss):
            loss = functools.partial(loss, tile_size=4, **options)
            assert_close(self.variant(jax.value_and_grad(loss, (0, 1, 2)))(*arguments), expected)


@pytest.mark.usefixtures("unoptimised")
@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(n=st.integers(1, 40), m=st.integers(2, 40), tile=st.integers(1, 48))
def test_any_sizes_and_any_tile(n, m, tile):
    image, text = batch(n, m)
    ids = {"image_ids": np.arange(n) % 5, "text_ids": np.arange(m) % 7}
    value = losses.sigmoid_loss(image, text, 5.0, -2.0, tile_size=tile, **ids)
    assert_close(value, reference.sigmoid(image, text, 5.0, -2.0, **ids))


def test_gradient_sums_and_a_scaled_loss(backend):
    n, m, options = PAIRINGS["unnormalised"]
    arguments = (*backend.cast(*batch(n, m, d=5)), 3.0, -1.5)

    def scaled(*arguments):
        loss, sums = losses.sigmoid_loss(
            *arguments, return_gradient_sums=True, backend=backend.name, tile_size=4, **options
        )
        return 0.3 * loss, sums

    (value, sums), gradients = jax.jit(jax.value_and_grad(scaled, range(4), True))(*arguments)
    plain = functools.partial(reference.sigmoid, **options)
    *derivatives, positive, negative = finite_differences(plain, *arguments, 0.0, 0.0)
    expected = 0.3 * plain(*arguments), [0.3 * derivative for derivative in derivatives]
    backend.assert_close((value, gradients), expected)
    assert_close(sums, (positive, negative))


def test_default_tiles_on_a_batch_that_they_do_not_divide():
    arguments = (*batch(2500, noise=1.0), 10.0, -10.0)
    value, gradients = jax.value_and_grad(losses.sigmoid_loss, (0, 1, 2, 3))(*arguments)
    assert_close(value, reference.sigmoid(*arguments))
    assert_close(gradients, reference.sigmoid_gradients(*arguments))


def test_vmap_and_remat():
    image, text = (np.stack(side) for side in zip(batch(9, seed=1), batch(9, seed=2), strict=True))
    scales = np.array([3.0, 8.0], np.float32)
    loss = jax.checkpoint(functools.partial(losses.sigmoid_loss, tile_size=4))
    gradients = jax.vmap(jax.grad(loss, (0, 1, 2, 3)), (0, 0, 0, None))(image, text, scales, -1.0)
    for i in range(2):
        expected = reference.sigmoid_gradients(image[i], text[i], scales[i], -1.0)
        assert_close([gradient[i] for gradient in gradients], expected)


@pytest.mark.parametrize("loss", [losses.sigmoid_loss, losses.dense_sigmoid_loss])
def test_forward_mode_and_second_derivatives(loss):
    image, text = batch(6, d=3)
    hessian = jax.jit(jax.hessian(lambda x: loss(x, text, 3.0, -1.0, tile_size=4)))(image)
    (expected,) = finite_differences(
        lambda x: reference.sigmoid_gradients(x, text, 3.0, -1.0)[0][2, 1], image
    )
    assert_close(hessian[2, 1], expected)


def test_float64_inputs_stay_float64():
    with jax.enable_x64():
        arguments = (*(side.astype(np.float64) for side in batch(9)), 3.0, -1.0)
        gradients = jax.grad(losses.sigmoid_loss, (0, 1, 2, 3))(*arguments, tile_size=4)
    assert_close(gradients, reference.sigmoid_gradients(*arguments), 1e-12)


@pytest.mark.parametrize(("argnums", "products"), [(None, 1), (1, 2), ((0, 1, 2, 3), 3)])
def test_only_the_needed_products_are_computed(argnums, products):
    loss = functools.partial(losses.sigmoid_loss, tile_size=8)
    function = loss if argnums is None else jax.value_and_grad(loss, argnums)
    program = jax.jit(function).lower(*batch(32), 3.0, -1.0).as_text()
    assert program.count("stablehlo.dot_general") == products


@pytest.mark.parametrize(
    "loss", [functools.partial(losses.sigmoid_loss, bias=-10.0), losses.softmax_loss]
)
def test_working_memory_is_far_below_one_logit_matrix(loss):
    n = 32768
    rows = jax.ShapeDtypeStruct((n, 64), jnp.float32)
    compiled = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(rows, rows, 10.0).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * n * n / 16
