"""For modules of small models that are outside the folders in `conftest.SMALL_MODELS`."""

import jax
import pytest

from tests.conftest import use_older_cpu_emitters


@pytest.fixture(scope="module", autouse=True)
def unoptimised(quick_compilation):
    """Optimising their machine code takes longer than it saves. The next module sets this anew."""
    jax.config.update("jax_disable_most_optimizations", True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "True")
        if jax.__version_info__[:2] == (0, 10):
            use_older_cpu_emitters(patch)
        yield
