"""The `backend` fixture, through which one suite serves all back ends.

With JAX_PLATFORMS=cuda on a Hopper GPU, every test runs the real kernel. Elsewhere Pallas's
interpreter is too slow for that, and hangs on several devices. So test_hopper.py interprets the
kernel, and the other tests run all of the back end but its copies and barriers.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.config import _check_vma

from siglip_jax import hardware
from tests.conftest import use_older_cpu_emitters
from tests.losses.reference import assert_close


class Backend(NamedTuple):
    name: str
    dtype: Any
    tolerance: float  # of gradients

    def cast(self, *embeddings):
        return [np.asarray(side).astype(self.dtype) for side in embeddings]

    def assert_close(self, actual, expected, tolerance=1e-5):
        """For (value, gradients). bf16 inputs do not excuse the value."""
        assert_close(actual[0], expected[0], tolerance)
        assert_close(actual[1], expected[1], max(tolerance, self.tolerance))


def plain_product(epilogue, left, right, row_vectors, column_vectors, scalars, **_):
    products = jnp.matmul(left, right.T, preferred_element_type=jnp.float32)
    rows = [jnp.broadcast_to(vector[:, None], products.shape) for vector in row_vectors]
    columns = [jnp.broadcast_to(vector, products.shape) for vector in column_vectors]
    with _check_vma(False):  # as in a kernel
        parts, result = epilogue(products, rows, columns, list(scalars))
    return jnp.stack(parts).sum(1), result


@pytest.fixture
def unoptimised(monkeypatch):
    """Compiles faster, for tests of logic. Tests of rounding and of memory do without it."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    if jax.__version_info__[:2] == (0, 10):
        use_older_cpu_emitters(monkeypatch)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(scope="session")
def has_hopper():
    return hardware.local_chip().compute_capability == (9, 0)


@pytest.fixture
def hopper(has_hopper, monkeypatch):
    if not has_hopper:
        monkeypatch.setattr(hardware, "local_chip", lambda: hardware.CHIPS["h100"])
    return Backend("hopper", jnp.bfloat16, 6e-3)


@pytest.fixture(params=["xla", "hopper"])
def backend(request, has_hopper, monkeypatch):
    if request.param == "xla":
        return Backend("xla", np.float32, 1e-5)
    if not has_hopper:
        monkeypatch.setattr("siglip_jax.losses.hopper.tile.fused_product", plain_product)
    return request.getfixturevalue("hopper")
