"""The loss in a training loop of your own: data parallel under `shard_map`, with plain optax.

Two linear towers learn to pair noisy views of the same hidden vector. To try the ring on a CPU:

    JAX_NUM_CPU_DEVICES=4 python examples/own_training_loop.py
"""

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from siglip_jax.losses import prior_bias, sigmoid_loss

BATCH_SIZE, HIDDEN, FEATURES, WIDTH = 96 * jax.device_count(), 16, 48, 32

mesh = Mesh(jax.devices(), ("data",))
optimizer = optax.adam(1e-2, b2=0.95)


def make_batch(key):
    views = jax.random.normal(jax.random.key(0), (2, HIDDEN, FEATURES))
    hidden_key, noise_key = jax.random.split(key)
    hidden = jax.random.normal(hidden_key, (BATCH_SIZE, HIDDEN))
    return tuple(hidden @ views + jax.random.normal(noise_key, (2, BATCH_SIZE, FEATURES)))


@jax.shard_map(mesh=mesh, in_specs=(P(), P("data"), P("data")), out_specs=P())
def loss_fn(params, images, texts):
    """Each device embeds its own rows, and the loss scores them against every device's."""
    images, texts = images @ params["image"], texts @ params["text"]
    return sigmoid_loss(
        images, texts, jnp.exp(params["log_scale"]), params["bias"], axis_name="data"
    )


@jax.jit
def step(params, state, key):
    loss, grads = jax.value_and_grad(loss_fn)(params, *make_batch(key))
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state, loss


def main():
    image, text = jax.random.normal(jax.random.key(1), (2, FEATURES, WIDTH)) / FEATURES**0.5
    params = {
        "image": image,
        "text": text,
        "log_scale": jnp.log(10.0),
        "bias": prior_bias(BATCH_SIZE),
    }
    state = optimizer.init(params)
    for number in range(201):
        params, state, loss = step(params, state, jax.random.key(2 + number))
        jax.block_until_ready(loss)  # Devices simulated on a CPU can stall behind a long queue.
        if number % 50 == 0:
            print(f"step {number:3}  loss {loss:.3f}")


if __name__ == "__main__":
    main()
