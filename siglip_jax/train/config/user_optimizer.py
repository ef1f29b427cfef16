"""Making any optax optimiser fit for the step and for checkpoints."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
import xxhash

from siglip_jax.models.weights import Weights
from siglip_jax.train.objectives.objective import SCALE_AND_BIAS


def adapted(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    return _with_plain_keys(_without_decay_of_scale_and_bias(optimizer))


def program_digest(optimizer: Any, weights: dict[str, jax.ShapeDtypeStruct]) -> str:
    """Changes with any of its hyperparameters, which cannot be read from it; and with JAX."""
    weights = {name: jax.ShapeDtypeStruct(w.shape, w.dtype) for name, w in weights.items()}

    def first_update(grads: Weights, weights: Weights, loss: jax.Array) -> Any:
        return optimizer.update(grads, optimizer.init(weights), weights, value=loss)

    program = jax.jit(first_update).lower(weights, weights, 0.0).as_text()
    return xxhash.xxh3_128_hexdigest(program.encode())


def _without_decay_of_scale_and_bias(
    optimizer: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """Shows it t and b as zeros, since users cannot mask weights that `fit` has supplied.

    One whose state starts from the weights, as a schedule-free one's does, must see them all.
    """
    optimizer = optax.with_extra_args_support(optimizer)

    def update(grads: Weights, state: Any, weights: Weights, **extra: Any) -> tuple[Weights, Any]:
        init = jax.make_jaxpr(optimizer.init)(weights).jaxpr
        read = {id(x) for used in (*(e.invars for e in init.eqns), init.outvars) for x in used}
        if read.isdisjoint(map(id, init.invars)):
            weights = {k: w * 0 if k in SCALE_AND_BIAS else w for k, w in weights.items()}
        return optimizer.update(grads, state, weights, **extra)

    return optax.GradientTransformationExtraArgs(optimizer.init, update)


def _with_plain_keys(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """Its state holds the data of any PRNG keys, since a checkpoint has only plain arrays."""

    def is_key(leaf: Any) -> bool:
        return jnp.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key)

    def plain(state: Any) -> Any:
        return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, state)

    def update(grads: Weights, state: Any, weights: Weights, **extra: Any) -> tuple[Weights, Any]:
        like = jax.eval_shape(optimizer.init, weights)
        state = jax.tree.map(
            lambda x, y: jax.random.wrap_key_data(x) if is_key(y) else x, state, like
        )
        updates, state = optimizer.update(grads, state, weights, **extra)
        return updates, plain(state)

    return optax.GradientTransformationExtraArgs(lambda w: plain(optimizer.init(w)), update)
