"""Several devices give what a dense loss gives, however the caller spreads the batch."""

import functools
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from siglip_jax import losses
from tests.losses import reference
from tests.losses.reference import assert_close, batch

pytestmark = pytest.mark.usefixtures("unoptimised")

ALL = (0, 1, 2, 3)
ARGUMENTS = (*batch(120, noise=2.0), 10.0, -4.0)
EXPECTED = reference.sigmoid(*ARGUMENTS), reference.sigmoid_gradients(*ARGUMENTS)
sigmoid_loss = functools.partial(losses.sigmoid_loss, tile_size=8)


def make_mesh(kind=AxisType.Auto, **sizes):
    shape = tuple(sizes.values())
    if np.prod(shape) > jax.device_count():
        pytest.skip(f"needs {np.prod(shape)} devices")
    devices = np.reshape(jax.devices()[: np.prod(shape)], shape)
    kinds = kind if isinstance(kind, tuple) else (kind,) * len(shape)
    return Mesh(devices, tuple(sizes), axis_types=kinds)


def placed(mesh, image_spec, text_spec):
    image, text, *scalars = ARGUMENTS
    image = jax.device_put(image, NamedSharding(mesh, image_spec))
    return image, jax.device_put(text, NamedSharding(mesh, text_spec)), *scalars


class RingTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters(1, 2, 3, 4, 8)
    def test_ring_equals_dense(self, devices):
        loss = functools.partial(sigmoid_loss, mesh=make_mesh(data=devices))
        assert_close(self.variant(jax.value_and_grad(loss, ALL))(*ARGUMENTS), EXPECTED)


@pytest.mark.parametrize(
    ("devices", "backend"), [(3, "xla"), (8, "xla"), (2, "hopper")], indirect=["backend"]
)
def test_every_function_with_ids_and_masks(devices, backend):
    image, text = backend.cast(*batch(24, 48, d=3))
    options = {
        "image_ids": np.arange(24) % 20,
        "text_ids": np.arange(48) // 2 + 1,
        "image_mask": np.arange(24) > 3,
        "text_mask": np.arange(48) % 7 > 0,
    }
    on_ring = {**options, "mesh": make_mesh(data=devices), "tile_size": 4}
    for plain, settings, tiled, dense in [
        (reference.sigmoid, {"bias": -2.0}, losses.sigmoid_loss, [losses.dense_sigmoid_loss]),
        (reference.softmax, {}, losses.softmax_loss, []),
        (reference.softmax, {"focal_gamma": 2}, losses.softmax_loss, [losses.dense_softmax_loss]),
    ]:
        if backend.name == "hopper" and not settings:
            continue  # The focal form takes the same path, and more.
        plain = functools.partial(plain, **settings, **options)
        expected = plain(image, text, 4.0), reference.finite_differences(plain, image, text, 4.0)
        tiled = functools.partial(tiled, backend=backend.name)
        for function in [tiled, *dense] if backend.name == "xla" else [tiled]:
            loss = jax.value_and_grad(functools.partial(function, **settings, **on_ring), (0, 1, 2))
            backend.assert_close(jax.jit(loss)(image, text, 4.0), expected)
    if backend.name == "xla":
        bias = losses.calibrate_bias(image, text, 4.0, **on_ring)
        assert_close(bias, losses.calibrate_bias(image, text, 4.0, **options))


def gathered_loss(image, text, scale, bias, axis_name):
    """The ordinary dense loss ending in `psum`, whose gradients define what is right."""
    image, text = (x / jnp.linalg.norm(x, axis=1, keepdims=True) for x in (image, text))
    text = lax.all_gather(text, axis_name, tiled=True)
    rows = lax.axis_index(axis_name) * len(image) + jnp.arange(len(image))
    signs = 2 * jax.nn.one_hot(rows, len(text)) - 1
    logits = scale * jnp.matmul(image, text.T, precision="highest") + bias
    return lax.psum(-jax.nn.log_sigmoid(signs * logits).sum(), axis_name) / len(text)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("grad_inside", [True, False])
@pytest.mark.parametrize(("kind", "axes"), [(AxisType.Auto, "y"), (AxisType.Explicit, ("y", "x"))])
def test_inside_shard_map(check_vma, grad_inside, kind, axes):
    mesh = make_mesh(kind, x=2, y=3)
    specs = P(axes), P(axes), P(), P()

    def run(loss):
        loss = functools.partial(loss, axis_name=axes)
        mapped = functools.partial(jax.shard_map, mesh=mesh, in_specs=specs, check_vma=check_vma)
        if grad_inside:
            function = mapped(jax.value_and_grad(loss, ALL), out_specs=(P(), specs))
        else:
            function = jax.value_and_grad(mapped(loss, out_specs=P()), ALL)
        with jax.set_mesh(mesh):
            return jax.device_get(jax.jit(function)(*placed(mesh, P(axes), P(axes))))

    unchecked_inside = grad_inside and not check_vma  # where JAX itself scales the gradients
    assert_close(run(sigmoid_loss), run(gathered_loss) if unchecked_inside else EXPECTED)


@pytest.mark.parametrize(
    ("kind", "image_spec", "text_spec", "axis_name", "give_mesh", "uses_ring"),
    [
        (AxisType.Auto, P(("x", "y")), P(("x", "y")), None, True, True),
        (AxisType.Auto, P("y"), P(), "y", True, True),
        (AxisType.Auto, P("x"), P("y"), None, False, False),
        (AxisType.Explicit, P("x"), P(), None, True, True),
        (AxisType.Explicit, P(("y", "x")), P(("y", "x")), None, False, True),
        (AxisType.Explicit, P(), P("x", "y"), None, False, True),
        (AxisType.Explicit, P(None, "y"), P(), None, False, False),
        ((AxisType.Explicit, AxisType.Auto), P("x"), P("x"), None, True, True),
    ],
)
def test_global_arrays(kind, image_spec, text_spec, axis_name, give_mesh, uses_ring):
    mesh = make_mesh(kind, x=3, y=2)
    loss = functools.partial(sigmoid_loss, mesh=mesh if give_mesh else None, axis_name=axis_name)
    arguments = placed(mesh, image_spec, text_spec)
    lowered = jax.jit(jax.value_and_grad(loss, ALL)).lower(*arguments)
    assert ("collective_permute" in lowered.as_text()) == uses_ring
    assert_close(lowered.compile()(*arguments), EXPECTED)
    assert_close(loss(*arguments), EXPECTED[0])


def test_inside_a_partly_manual_shard_map():
    mesh = make_mesh(AxisType.Explicit, x=3, y=2)
    loss = jax.shard_map(
        functools.partial(sigmoid_loss, axis_name="x"),
        in_specs=(P("x"), P("x"), P(), P()),
        out_specs=P(),
        axis_names={"x"},
    )
    with jax.set_mesh(mesh):
        result = jax.jit(jax.value_and_grad(loss, ALL))(*placed(mesh, P("x", "y"), P(("x", "y"))))
    assert_close(result, EXPECTED)


def test_ring_under_vmap_and_remat():
    image, text, scale, bias = ARGUMENTS
    loss = jax.checkpoint(functools.partial(sigmoid_loss, mesh=make_mesh(data=4)))
    batched = jax.vmap(jax.value_and_grad(loss, ALL), (None, 0, None, 0))
    results = jax.jit(batched)(image, np.stack([text[::-1], text]), scale, np.array([0.0, bias]))
    assert_close(jax.tree.map(lambda leaf: leaf[1], results), EXPECTED)


def test_pmap():
    make_mesh(data=4)
    image, text, scale, bias = ARGUMENTS
    loss = functools.partial(sigmoid_loss, scale=scale, bias=bias, axis_name="data")
    values = jax.pmap(loss, "data")(image.reshape(4, 30, -1), text.reshape(4, 30, -1))
    assert_close(values, np.full(4, EXPECTED[0]))


def in_shard_map(text_spec=P("data"), **options):  # noqa: B008
    def loss(image, text):
        return sigmoid_loss(image, text, *ARGUMENTS[2:], **options)[None]

    specs = {"in_specs": (P("data"), text_spec), "out_specs": P("data")}
    return jax.jit(jax.shard_map(loss, mesh=make_mesh(data=2), **specs))


def test_a_forgotten_axis_is_an_error_unless_local():
    image, text, *scalars = ARGUMENTS
    with pytest.raises(ValueError, match="without axis_name"):
        in_shard_map()(image, text)
    halves = [reference.sigmoid(image[h], text[h], *scalars) for h in (slice(60), slice(60, None))]
    assert_close(in_shard_map(local=True)(image, text), np.array(halves))


def test_replicated_rows_are_an_error():
    with pytest.raises(ValueError, match="text is replicated over 'data'"):
        in_shard_map(P(), axis_name="data")(ARGUMENTS[0], ARGUMENTS[1][:60])


def test_an_undivided_batch_is_an_error():
    with pytest.raises(ValueError, match="10 images do not divide among 4 devices"):
        sigmoid_loss(*batch(10), 1.0, 0.0, mesh=make_mesh(data=4))


def test_importing_the_losses_loads_no_training_libraries_or_pallas():
    program = "import sys, siglip_jax.losses; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {
        "flax",
        "optax",
        "grain",
        "orbax",
        "PIL",
        "tokenizers",
        "jax.experimental.pallas",
    } & set(modules)
