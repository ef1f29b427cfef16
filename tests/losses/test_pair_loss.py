"""A pair function of the user's own, against the same function on the whole logit matrix."""

import dataclasses
import functools
import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from scipy.special import expit

from siglip_jax import losses
from siglip_jax.errors import UserError
from tests.losses import reference
from tests.losses.reference import assert_close, batch, finite_differences
from tests.losses.test_hopper import lowered_for_cuda
from tests.losses.test_ring import make_mesh
from tests.losses.test_variants import ARGUMENTS, OPTIONS, on

pytestmark = pytest.mark.usefixtures("unoptimised")


def squared_hinge(logits, match, xp=jnp):
    return xp.where(match, 3.0, 0.5) * xp.maximum(1 - xp.where(match, logits, -logits), 0) ** 2


@losses.pair_loss
def hinge_loss(logits, match):
    """A margin of one."""
    return jax.nn.relu(1 - jnp.where(match, logits, -logits))


def dense(image, text, scale, bias, offsets, shift_matches=0.0, shift_others=0.0, gamma=0, keep=99):
    cosines, match = reference.cosines_and_matches(image, text, **OPTIONS)
    logits = scale * cosines + bias + offsets[OPTIONS["text_mask"]]
    logits += np.where(match, shift_matches, shift_others)
    kept = match | (np.where(match, np.inf, -logits).argsort(1).argsort(1) < keep)
    weights = expit(np.where(match, -logits, logits)) ** gamma
    return (weights * squared_hinge(logits, match, np))[kept].sum() / len(logits)


@pytest.mark.parametrize(
    ("backend", "dtype", "devices", "variant"),
    [
        ("xla", np.float32, 1, {}),
        ("xla", jnp.bfloat16, 3, {}),
        ("xla", np.float32, 3, {"focal_gamma": 1.5, "negatives": "hardest", "keep": 4}),
        ("hopper", jnp.bfloat16, 1, {}),
    ],
    indirect=["backend"],
)
def test_value_gradients_and_sums_with_ids_masks_and_offsets(backend, dtype, devices, variant):
    arguments = (*(side.astype(dtype) for side in ARGUMENTS[:2]), *ARGUMENTS[2:])
    options = {"backend": backend.name, "return_gradient_sums": True, **variant, **on(devices)}

    def loss(*arguments):
        tiled = losses.pair_loss(squared_hinge)
        return tiled(*arguments[:4], bias_offsets=arguments[4], **OPTIONS, **options)

    (value, sums), gradients = jax.jit(jax.value_and_grad(loss, range(5), True))(*arguments)
    plain = functools.partial(
        dense, gamma=variant.get("focal_gamma", 0), keep=variant.get("keep", 99)
    )
    *expected, positive, negative = finite_differences(plain, *arguments, 0.0, 0.0)
    assert_close((value, *sums), (plain(*arguments), positive, negative))
    assert_close(gradients, expected, 1e-5 if dtype == np.float32 else 6e-3)


def test_softplus_gives_the_sigmoid_loss_inside_a_shard_map():
    loss = losses.pair_loss(
        lambda logits, match: jax.nn.softplus(jnp.where(match, -logits, logits))
    )
    specs = {"in_specs": (P("data"), P("data"), P(), P()), "out_specs": P()}
    loss = jax.shard_map(functools.partial(loss, axis_name="data"), mesh=make_mesh(data=3), **specs)
    arguments = (*batch(9), 10.0, -3.0)
    expected = reference.sigmoid(*arguments), reference.sigmoid_gradients(*arguments)
    assert_close(jax.jit(jax.value_and_grad(loss, range(4)))(*arguments), expected)


def test_a_function_that_is_nan_on_padding_leaks_nothing():
    # The function is NaN at and below zero, where the bias puts the logits of padding.
    loss = losses.pair_loss(lambda logits, match: jnp.where(match, -logits, 1) * jnp.log(logits))
    image, text = (side + 20 for side in batch(7, d=3))
    mask = np.arange(7) < 5

    @jax.jit
    def derivatives(image, text, **options):
        function = functools.partial(loss, image, text, 3.0, **options)
        return function(-1.0), jax.grad(function)(-1.0), jax.grad(jax.grad(function))(-1.0)

    expected = derivatives(image[mask], text[mask])
    chex.assert_tree_all_finite(expected)
    image[~mask], text[~mask] = np.nan, np.inf
    assert_close(derivatives(image, text, mask=mask), expected)


def test_no_logit_matrix_and_three_products():
    rows = jax.ShapeDtypeStruct((32768, 64), jnp.float32)
    program = jax.jit(jax.value_and_grad(hinge_loss, (0, 1))).lower(rows, rows, 1.0, 0.0).as_text()
    assert "1024x1024xf32" in program
    assert "32768x32768" not in program
    assert program.count("stablehlo.dot_general") == 3


def test_the_kernel_takes_a_function_with_a_custom_derivative(hopper):
    rows = jax.ShapeDtypeStruct((200, 64), jnp.bfloat16)
    loss = jax.value_and_grad(functools.partial(hinge_loss, backend="hopper"))
    assert "custom_call @mosaic_gpu" in lowered_for_cuda(loss, rows, rows, 1.0, 0.0)


def test_the_loss_has_the_functions_name_and_the_sigmoid_losss_signature():
    assert (hinge_loss.__module__, hinge_loss.__qualname__) == (__name__, "hinge_loss")
    assert hinge_loss.__doc__ == "A margin of one."
    assert list(inspect.signature(hinge_loss).parameters)[:4] == ["image", "text", "scale", "bias"]


def test_one_function_is_compiled_once():
    tiles = []

    def function(logits, match):
        tiles.append(logits.shape)
        return logits * match

    losses.pair_loss(function)(*batch(3), 1.0, 0.0)
    assert (3, 3) in tiles
    tiles.clear()
    losses.pair_loss(function)(*batch(3, seed=1), 2.0, 1.0)
    assert (3, 3) not in tiles


@dataclasses.dataclass
class Margin:
    margin: float

    def __call__(self, logits, match):
        return jnp.maximum(self.margin - jnp.where(match, logits, -logits), 0)


@pytest.mark.parametrize("transform", [jax.grad, jax.jit])
def test_a_traced_margin_is_an_error_even_after_a_call_with_a_constant(transform):
    function = Margin(jnp.float32(1.0))
    loss = functools.partial(losses.pair_loss(function), np.eye(2), np.eye(2), 2.0, -1.5)
    assert loss() == 0.5

    def with_margin(margin):
        function.margin = margin
        return loss()

    with pytest.raises(UserError, match="closes over a traced value"):
        transform(with_margin)(1.0)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, match: x.sum(), r"a float for each pair, \[rows, columns\], got float32\[\]"),
        (lambda x, match: x.T, r"got float32\[columns, rows\]"),
        (lambda x, match: match, "got bool"),
        (lambda x, match: (x, x), "a float for each pair"),
        (lambda x, match: None, "got None"),
        (lambda x: x, "failed on logits and match.*positional argument"),
        (lambda x, match: x if match else -x, "two traced arrays"),
        (lambda x, match: x * np.ones(4), "arrays of any size"),
        (lambda x, match: x / len(x), "arrays of any size"),
        (lambda x, match: x / x.shape[1], "must be elementwise"),
        (lambda x, match: jax.nn.log_softmax(x), "elementwise.*reduce_max"),
        (lambda x, match: x / match.sum(), "elementwise.*reduce_sum"),
        (lambda x, match: x.cumsum(1), "elementwise.*cumsum"),
        (lambda x, match: x[::-1], "must be elementwise"),
        (lambda x, match: x * jnp.eye(*x.shape), "must be elementwise"),
    ],
)
def test_mistakes_are_named(function, message):
    with pytest.raises(UserError, match=message):
        losses.pair_loss(function)(*batch(4), 1.0, 0.0)


def test_elementwise_functions_may_stack_and_look_up():
    def function(x, match):
        weight = jnp.array([1.0, 2.0])[match.astype(int)]
        return weight * jax.nn.logsumexp(jnp.stack([x, -x]), 0) + jnp.select([x > 0], [x], 0.0)

    logits = 2 * np.eye(3, dtype=np.float32) - 0.5
    expected = ((1 + np.eye(3)) * np.logaddexp(logits, -logits) + np.maximum(logits, 0)).sum() / 3
    assert_close(losses.pair_loss(function)(np.eye(3), np.eye(3), 2.0, -0.5), expected)
