"""Serving with NVIDIA Triton.

Triton's Python back end garbles strings under NumPy 2, which this library needs. So a repository's
`model.py` only hands requests, through `relay.py`, to a `worker` process in another Python.
"""

from siglip_jax.deploy.triton.repository import export_triton

__all__ = ["export_triton"]
