import os

import jax

# Tests share eight CPU devices, unless JAX_PLATFORMS asks for an accelerator.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
jax.config.update("jax_num_cpu_devices", 8)
