import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from siglip_jax.errors import UserError
from siglip_jax.models.config import PLAIN, Compute
from siglip_jax.models.flops import image_flops, text_flops
from siglip_jax.models.layers import dropout
from siglip_jax.models.siglip import SigLIP
from siglip_jax.models.weights import build
from siglip_jax.sharding import row_sharding, training_mesh
from tests.models import reference
from tests.models.reference import ODD, random_inputs, random_weights

WEIGHTS = random_weights(ODD)
PIXELS, TOKENS = random_inputs(ODD, 8)
NOISY = Compute(dropout=0.2, patch_drop=0.5)


def encode(weights, pixels, tokens, keys=None, compute=PLAIN, config=ODD):
    model = build(config, weights, compute)
    return jnp.stack([model.encode_image(pixels, keys=keys), model.encode_text(tokens, keys=keys)])


jit_encode = jax.jit(encode, static_argnames=["compute", "config"])


@pytest.fixture(scope="module")
def keys():
    return jax.random.split(jax.random.key(0), 8)


@pytest.mark.parametrize(
    ("compute", "tolerance"),
    [
        (PLAIN, 5e-6),
        (Compute(unroll=True), 5e-6),
        (NOISY, 5e-6),  # without keys, nothing is dropped
        (Compute(dtype="float16"), 1e-2),
        (Compute(dtype="bfloat16"), 8e-2),
    ],
)
def test_towers_match_the_reference(compute, tolerance):
    embeddings = jit_encode(WEIGHTS, PIXELS, TOKENS, compute=compute)
    assert embeddings.dtype == compute.dtype
    expected = reference.encode(ODD, WEIGHTS, PIXELS, TOKENS)
    np.testing.assert_allclose(embeddings.astype(np.float32), expected, atol=tolerance)


def test_one_text_layer_and_float_pixels():
    config = dataclasses.replace(ODD, text=dataclasses.replace(ODD.text, depth=1))
    weights = random_weights(config)
    embeddings = jit_encode(weights, PIXELS / 127.5 - 1, TOKENS, config=config)
    expected = reference.encode(config, weights, PIXELS, TOKENS)
    np.testing.assert_allclose(embeddings, expected, atol=5e-6)


@pytest.mark.parametrize("compute", [Compute(remat="full"), Compute(remat="dots", unroll=True)])
def test_each_gradient_matches_the_references_finite_difference(compute):
    inputs = PIXELS[:1], TOKENS[:1]
    gradient = jax.grad(lambda weights: jnp.square(encode(weights, *inputs, compute=compute)).sum())
    gradients = jax.jit(gradient)(WEIGHTS)
    for name, direction in random_weights(ODD, seed=1).items():
        moved = [WEIGHTS | {name: WEIGHTS[name] + np.float64(e) * direction} for e in (1e-6, -1e-6)]
        up, down = (np.square(reference.encode(ODD, weights, *inputs)).sum() for weights in moved)
        slope = np.vdot(gradients[name], direction)
        assert slope == pytest.approx((up - down) / 2e-6, rel=1e-3, abs=1e-5), name


def test_remat_saves_memory():
    def memory(remat):
        compute = Compute(remat=remat)
        deep = dataclasses.replace(ODD, image=dataclasses.replace(ODD.image, depth=8, size=32))
        gradient = jax.grad(lambda w, x: build(deep, w, compute).encode_image(x).sum())
        lowered = jax.jit(gradient).lower(random_weights(deep), random_inputs(deep, 16)[0])
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert memory("full") < memory("dots") < memory("none")


def test_an_examples_randomness_depends_on_its_key_alone(keys):
    whole = jit_encode(WEIGHTS, PIXELS, TOKENS, keys, NOISY)
    unrolled = dataclasses.replace(NOISY, unroll=True)
    part = jit_encode(WEIGHTS, PIXELS[5:], TOKENS[5:], keys[5:], unrolled)
    np.testing.assert_allclose(part, whole[:, 5:], atol=1e-5)
    other = jit_encode(WEIGHTS, PIXELS, TOKENS, keys[::-1], NOISY)
    assert np.abs(other - whole).max(-1).min() > 1e-2


def test_dropout_keeps_the_mean(keys):
    dropped = dropout(jnp.ones((8, 4000)), 0.25, keys)
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert dropped.mean() == pytest.approx(1, abs=0.02)


def test_patch_dropping_keeps_each_patch_with_its_position(keys):
    images, _ = jit_encode(WEIGHTS, PIXELS, TOKENS, keys, Compute(patch_drop=1 / 9))
    dropped = []
    for picture, embedding in zip(PIXELS, np.asarray(images), strict=True):
        options = [
            reference.encode_image(ODD, WEIGHTS, picture, np.arange(9) != i) for i in range(9)
        ]
        errors = np.abs(options - embedding).max(-1)
        assert errors.min() < 5e-6
        dropped.append(errors.argmin())
    assert len(set(dropped)) > 2


def test_sharded_rows_need_no_communication(keys):
    mesh = training_mesh()
    weights = jax.device_put(WEIGHTS, NamedSharding(mesh, P()))
    rows = jax.device_put((PIXELS, TOKENS, keys), row_sharding(mesh))
    compiled = jit_encode.lower(weights, *rows, compute=NOISY).compile()
    assert not any(op in compiled.as_text() for op in ("all-gather", "all-reduce", "all-to-all"))
    expected = jit_encode(WEIGHTS, PIXELS, TOKENS, keys, NOISY)
    np.testing.assert_allclose(compiled(weights, *rows), expected, atol=1e-5)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_lowers_for_accelerators_with_full_precision_in_float32(platform, dtype, keys):
    compute = dataclasses.replace(NOISY, dtype=dtype)
    gradient = jax.jit(jax.grad(lambda w: encode(w, PIXELS, TOKENS, keys, compute).sum()))
    text = gradient.trace(WEIGHTS).lower(lowering_platforms=(platform,)).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert {"HIGHEST" in line for line in products} == {dtype == "float32"}


def test_flops_are_those_of_the_traced_products(keys):
    def count(jaxpr):
        total = 0
        for equation in jaxpr.eqns:
            if equation.primitive.name == "dot_general":
                summed = equation.params["dimension_numbers"][0][0]
                terms = np.prod([equation.invars[0].aval.shape[axis] for axis in summed])
                total += 2 * terms * equation.outvars[0].aval.size
            elif "jaxpr" in equation.params:
                total += count(equation.params["jaxpr"].jaxpr)
        return total

    compute = Compute(patch_drop=0.5, unroll=True)
    one, two = (
        count(jit_encode.trace(WEIGHTS, PIXELS[:n], TOKENS[:n], keys[:n], compute).jaxpr.jaxpr)
        for n in (1, 2)
    )
    assert two - one == image_flops(ODD, compute) + text_flops(ODD)


def test_is_an_ordinary_nnx_module():
    model = nnx.jit(lambda: SigLIP(ODD, rngs=nnx.Rngs(0)))()
    assert np.exp(model.log_scale[...]) == pytest.approx(10)
    assert model.bias[...] == -10
    gradients = nnx.jit(nnx.grad(lambda model: model.encode_text(TOKENS).sum()))(model)
    np.testing.assert_allclose(gradients["text"]["head"]["bias"][...], len(TOKENS))


def test_wrong_inputs_are_refused():
    model = build(ODD, WEIGHTS)
    with pytest.raises(UserError, match=r"\[N, 14, 14, 3\]"):
        model.encode_image(PIXELS.transpose(0, 3, 1, 2))
    with pytest.raises(UserError, match="uint8"):
        model.encode_image(PIXELS.astype(np.int32))
    with pytest.raises(UserError, match="pad them"):
        model.encode_text(TOKENS[:, :3])
