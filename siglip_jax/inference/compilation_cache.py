"""Keeping compiled programs between runs of a command."""

import os
from pathlib import Path

import jax


def enable_compilation_cache() -> None:
    """Use ~/.cache/siglip_jax/xla, unless the user has given JAX a cache or turned it off.

    For commands: the library itself never changes JAX's settings.
    """
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    jax.config.update("jax_compilation_cache_dir", str(Path(home, "siglip_jax", "xla")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
