import os
import tempfile

import jax
import pytest

# Tests share eight CPU devices, unless JAX_PLATFORMS asks for an accelerator.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
jax.config.update("jax_num_cpu_devices", 8)

# One compilation cache for the whole test run and the commands that it starts, and not the user's.
_cache = tempfile.TemporaryDirectory()
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _cache.name)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])

SMALL_MODELS = ("ablation/", "checkpoints/test_stored", "evaluation/", "models/", "train/")


@pytest.fixture(scope="module", autouse=True)
def quick_compilation(request):
    """Where models are so small that optimising their machine code takes longer than it saves."""
    is_small = request.node.nodeid.removeprefix("tests/").startswith(SMALL_MODELS)
    jax.config.update("jax_disable_most_optimizations", is_small)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(is_small))
        yield
