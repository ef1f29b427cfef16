"""Optional dependencies."""

import importlib.util

from siglip_jax.errors import require


def require_extra(extra: str, *modules: str) -> None:
    """Says what to install unless `modules`, which come with `extra`, are there."""
    for module in modules:
        require(
            importlib.util.find_spec(module),
            f"this needs {module}; install it with: pip install 'siglip-jax[{extra}]'",
        )
