import os
import tempfile

import jax
import pytest
from jax._src import compiler

# Tests share eight CPU devices, unless JAX_PLATFORMS asks for an accelerator.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
jax.config.update("jax_num_cpu_devices", 8)

# One compilation cache for the whole test run and the commands that it starts, and not the user's.
_cache = tempfile.TemporaryDirectory()
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _cache.name)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])

# XLA splits a program to compile it on many cores, which costs more in all than it saves on two.
if jax.__version_info__[:2] == (0, 10):
    _flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = f"{_flags} --xla_cpu_parallel_codegen_split_count=1"

SMALL_MODELS = (
    "ablation/",
    "bucket/",
    "checkpoints/test_other_models",
    "checkpoints/test_stored",
    "deploy/test_embed",
    "deploy/test_export",
    "deploy/test_index",
    "deploy/test_stored",
    "deploy/test_triton",
    "docs/",
    "evaluation/",
    "inference/test_classify",
    "inference/test_model",
    "inference/test_saving",
    "models/",
    "test_",
    "trackers/",
    "train/",
)


@pytest.fixture(scope="module", autouse=True)
def quick_compilation(request):
    """Where models are so small that optimising their machine code takes longer than it saves."""
    is_small = request.node.nodeid.removeprefix("tests/").startswith(SMALL_MODELS)
    jax.config.update("jax_disable_most_optimizations", is_small)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(is_small))
        if is_small and jax.__version_info__[:2] == (0, 10):
            use_older_cpu_emitters(patch)
        yield


def use_older_cpu_emitters(patch, options=compiler.get_compile_options):
    """They compile in half the time. XLA has read its flags already, but a command will anew."""
    flag = "xla_cpu_use_fusion_emitters"

    def with_flag(*arguments, env_options_overrides=None, **rest):
        overrides = {flag: False, **(env_options_overrides or {})}
        return options(*arguments, env_options_overrides=overrides, **rest)

    patch.setattr(compiler, "get_compile_options", with_flag)
    patch.setenv("XLA_FLAGS", f"{os.environ.get('XLA_FLAGS', '')} --{flag}=false")
