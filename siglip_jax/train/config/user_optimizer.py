"""Making any optax optimiser fit for the step and for checkpoints."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
import xxhash

from siglip_jax.errors import UserError
from siglip_jax.models.weights import Weights
from siglip_jax.train.objectives.objective import SCALE_AND_BIAS


def adapted(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    return _with_plain_keys(_without_decay_of_scale_and_bias(optimizer))


def program_digest(optimizer: Any, weights: dict[str, jax.ShapeDtypeStruct]) -> str:
    """Changes with any of its hyperparameters, which cannot be read from it; and with JAX."""
    weights = {name: jax.ShapeDtypeStruct(w.shape, w.dtype) for name, w in weights.items()}

    def first_update(grads: Weights, weights: Weights, loss: jax.Array) -> Any:
        return optimizer.update(grads, optimizer.init(weights), weights, value=loss)

    try:
        program = jax.jit(first_update).lower(weights, weights, 0.0).as_text()
    except (TypeError, ValueError) as error:
        raise UserError(
            f"the optimiser cannot update a flat dict of {', '.join(weights):.300} from gradients "
            f"alone: {error!s:.300}"
        ) from error
    return xxhash.xxh3_128_hexdigest(program.encode())


def _without_decay_of_scale_and_bias(
    optimizer: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """Users cannot mask weights that `fit` has supplied, so their decay is cancelled here.

    Decay changes its sign with the weight, and nothing else does, so it drops out of the mean of
    the updates at ±t and ±b. XLA computes the second update for those two alone. An optimiser whose
    state starts from the weights, as a schedule-free one's does, is left as it is.
    """
    optimizer = optax.with_extra_args_support(optimizer)

    def mean(path: Any, own: Any, mirrored: Any) -> Any:
        is_scalar = path and getattr(path[-1], "key", None) in SCALE_AND_BIAS
        return ((own + mirrored) / 2).astype(own.dtype) if is_scalar else own

    def update(grads: Weights, state: Any, weights: Weights, **extra: Any) -> tuple[Weights, Any]:
        own = optimizer.update(grads, state, weights, **extra)
        init = jax.make_jaxpr(optimizer.init)(weights).jaxpr
        read = {id(x) for used in (*(e.invars for e in init.eqns), init.outvars) for x in used}
        if not read.isdisjoint(map(id, init.invars)):
            return own
        mirrored = {name: -w if name in SCALE_AND_BIAS else w for name, w in weights.items()}
        return jax.tree.map_with_path(mean, own, optimizer.update(grads, state, mirrored, **extra))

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
