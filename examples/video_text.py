"""Video and text, with T clips for each video: ids say which pairs match, and give the prior.

Each clip shows part of what its caption describes. All T clips of a video match its caption, so
a batch of N videos has N·T matches among N·T × N pairs.

    python examples/video_text.py
"""

import jax
import jax.numpy as jnp
import optax

from siglip_jax.losses import prior_bias, sigmoid_loss

VIDEOS, CLIPS, EVENTS, WIDTH = 64, 4, 48, 32
CLIP_IDS, CAPTION_IDS = jnp.repeat(jnp.arange(VIDEOS), CLIPS), jnp.arange(VIDEOS)

optimizer = optax.adam(1e-2, b2=0.95)


def make_batch(key):
    """Stand-ins for the features of clips [N·T, events] and of captions [N, events]."""
    story_key, clip_key = jax.random.split(key)
    captions = jax.random.normal(story_key, (VIDEOS, EVENTS))
    shown = jax.random.bernoulli(clip_key, 0.5, (VIDEOS * CLIPS, EVENTS))
    return captions[CLIP_IDS] * shown, captions


def loss_fn(params, clips, captions):
    return sigmoid_loss(
        clips @ params["video"],
        captions @ params["text"],
        jnp.exp(params["log_scale"]),
        params["bias"],
        image_ids=CLIP_IDS,
        text_ids=CAPTION_IDS,
    )


@jax.jit
def step(params, state, key):
    loss, grads = jax.value_and_grad(loss_fn)(params, *make_batch(key))
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state, loss


def main():
    # This is −ln(N − 1). Were only one clip of each video to match, `matches=VIDEOS` would give
    # −ln(N·T − 1).
    bias = prior_bias(VIDEOS * CLIPS, texts=VIDEOS, matches=VIDEOS * CLIPS)
    video, text = jax.random.normal(jax.random.key(0), (2, EVENTS, WIDTH)) / EVENTS**0.5
    params = {"video": video, "text": text, "log_scale": jnp.log(10.0), "bias": bias}
    state = optimizer.init(params)
    for number in range(301):
        params, state, loss = step(params, state, jax.random.key(1 + number))
        if number % 100 == 0:
            print(f"step {number:3}  loss {loss:.3f}")


if __name__ == "__main__":
    main()
