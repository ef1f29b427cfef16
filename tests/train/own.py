"""A user's own module, data, term and hook. As a program, it is a `fit` that may be killed.

own.py RUN_FOLDER KILL_AT_STEP [COORDINATOR HOST]
"""

import dataclasses
import functools
import os
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxlib import _jax

import siglip_jax
from siglip_jax.train.objectives import Term, TermOutput


class Plain(nnx.Module):
    def __init__(self):
        def drawn(key, shape, dtype):  # by NumPy, whose bits do not depend on XLA's flags
            return jnp.asarray(np.random.default_rng(0).normal(0, shape[0] ** -0.5, shape), dtype)

        rngs = nnx.Rngs(0)
        self.project = nnx.Linear(512, 8, kernel_init=drawn, rngs=rngs)  # FSDP splits this one.
        self.words = nnx.Embed(30, 8, embedding_init=drawn, rngs=rngs)

    def encode_image(self, features):
        return self.project(features)

    def encode_text(self, tokens):
        return self.words(tokens).mean(1)


class Noisy(Plain):
    def __init__(self):
        super().__init__()
        self.norm = nnx.BatchNorm(8, rngs=nnx.Rngs(1))
        self.dropout = nnx.Dropout(0.3, rngs=nnx.Rngs(2))

    def encode_image(self, features):
        return self.dropout(self.norm(self.project(features)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Anchor(Term):
    """Draws the images towards a learned point, and keeps a running mean of how far they are."""

    momentum: float = 0.5

    def init_weights(self, plan, key):
        return {"point": jax.random.normal(key, (plan.network.width,))}

    def init_state(self, plan, weights):
        return {"mean": 0.0}

    def loss(self, x):
        distance = jnp.square(x.images - x.weights["point"]).mean()
        mean = self.momentum * x.state["mean"] + (1 - self.momentum) * distance
        metrics = {"anchor_mean": mean, "anchor_sum": x.weights["point"].sum()}
        return TermOutput(distance, metrics, {"mean": mean})


def stop_at_two(step, metrics):
    return step >= 2


def columns(count=40, seed=0):
    rng = np.random.default_rng(seed)
    tokens = rng.integers(0, 30, (count, 4), np.int32)
    return {"image": rng.normal(size=(count, 512)).astype(np.float32), "text": tokens}


def items(count=40, seed=0):
    pairs = zip(*columns(count, seed).values(), strict=True)
    return [{"image": image, "text": text} for image, text in pairs]


def arrays(model):
    state = nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.RngState)))
    return {"/".join(path): np.array(variable[...]) for path, variable in state}


def noisy_run(folder, hooks=(), **settings):
    """Epochs end inside its batches, and every kind of state has to be carried over."""
    model = Noisy()
    optimizer = optax.chain(optax.add_noise(0.01, 0.5, key=0), optax.adam(1e-2))
    objective = ["sigmoid", Anchor(weight=0.1)]
    settings |= {"steps": 9, "batch_size": 16, "checkpoint_every": 2, "log_every": 1}
    siglip_jax.fit(
        model, items(), folder, optimizer=optimizer, objective=objective, hooks=hooks, **settings
    )
    return arrays(model)


if __name__ == "__main__":
    folder, last, *cluster = sys.argv[1:]
    if cluster:
        gloo = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
        _jax.make_gloo_tcp_collectives = gloo
        jax.distributed.initialize(
            *(cluster[0], 2, int(cluster[1])),
            cluster_detection_method="deactivate",
            coordinator_bind_address=cluster[0],
        )

    def kill(step, metrics):
        if step == int(last):
            os.kill(os.getpid(), signal.SIGKILL)

    trained = noisy_run(folder, [kill], compute={"fsdp": 2})
    np.savez(f"{folder}-{jax.process_index()}.npz", **trained)
