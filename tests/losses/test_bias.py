import functools
import math

import chex
import jax
import numpy as np
import pytest
from absl.testing import parameterized
from scipy.optimize import brentq

from siglip_jax import losses
from tests.losses import reference
from tests.losses.reference import assert_close, batch


class BiasTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters((32, 32, 32), (40, 40, 10), (24, 6, 6))
    def test_prior_balances_the_sums_at_zero_similarity(self, n, m, classes):
        image, text = np.split(np.eye(n + m, dtype=np.float32), [n])
        ids = {"image_ids": np.arange(n) % classes, "text_ids": np.arange(m) % classes}
        bias = losses.prior_bias(n, texts=m, matches=n * m // classes)
        loss = functools.partial(losses.sigmoid_loss, return_gradient_sums=True, **ids)
        _, sums = self.variant(loss)(image, text, 10.0, bias)
        assert bias == pytest.approx(-math.log(classes - 1))
        assert_close(sums.negative, m / classes * (1 - 1 / classes))
        assert_close(-sums.positive, sums.negative)

    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters((14.3, None), (117.3, None), (117.3, 0.5), (-5.0, 1.0), (0.0, None))
    def test_calibrated_bias_is_the_root(self, scale, noise):
        image, text = batch(100, d=64, noise=noise)
        bias = self.variant(functools.partial(losses.calibrate_bias, tile_size=32))(
            image, text, scale
        )
        root = brentq(lambda b: reference.sigmoid_gradients(image, text, scale, b)[3], -200, 200)
        assert_close(bias, root)


def test_calibration_with_ids_masks_and_raw_embeddings():
    image, text = batch(30, 20)
    options = {
        "image_ids": np.arange(30) % 10,
        "text_ids": np.arange(20) % 10,
        "image_mask": np.arange(30) < 27,
        "normalize": False,
    }
    bias = losses.calibrate_bias(image, text, 1.0, **options)
    _, sums = losses.sigmoid_loss(image, text, 1.0, bias, return_gradient_sums=True, **options)
    assert_close(-sums.positive, sums.negative)


def test_default_prior():
    assert losses.prior_bias(256) == pytest.approx(-math.log(255))
    assert losses.prior_bias(np.int32(100_001)) == pytest.approx(-math.log(100_000))


@pytest.mark.parametrize(
    "call",
    [
        lambda: losses.prior_bias(1),
        lambda: losses.prior_bias(4, matches=0),
        lambda: losses.prior_bias(4, matches=16),
        lambda: jax.jit(losses.calibrate_bias)(*batch(1), 1.0),
        lambda: losses.calibrate_bias(*batch(2), 1.0, image_ids=[0, 0], text_ids=[0, 0]),
        lambda: losses.calibrate_bias(*batch(2), 1.0, image_ids=[0, 0], text_ids=[1, 1]),
    ],
)
def test_one_kind_of_pair_has_no_bias(call):
    with pytest.raises(ValueError, match="both matching and non-matching"):
        call()
