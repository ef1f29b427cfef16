"""The towers as the papers give them, in NumPy and float64, without any short cut."""

import numpy as np

from siglip_jax.models.config import ImageTowerConfig, ModelConfig, TextTowerConfig
from siglip_jax.models.weights import weight_shapes

# No two sizes agree, and the patches leave two pixels over, as So400m/14's do at 384 px.
ODD = ModelConfig(
    ImageTowerConfig(size=14, patch_size=4, width=24, depth=2, heads=3, mlp_dim=40),
    TextTowerConfig(length=7, vocab_size=300, width=20, depth=3, heads=2, mlp_dim=28),
)


def random_weights(config, seed=0):
    """Unlike fresh weights, these have no zero bias or unit scale to hide a mistake behind."""
    rng = np.random.default_rng(seed)
    return {
        name: np.asarray(rng.normal(name.endswith("scale"), 0.2, shape.shape), np.float32)
        for name, shape in weight_shapes(config).items()
    }


def random_inputs(config, count, seed=0):
    rng = np.random.default_rng(seed)
    pixels = rng.integers(256, size=(count, config.image.size, config.image.size, 3), dtype="uint8")
    return pixels, rng.integers(config.text.vocab_size, size=(count, config.text.length))


def linear(w, name, x):
    return x @ w[f"{name}/kernel"] + w[f"{name}/bias"]


def norm(w, name, x):
    standard = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
    return standard * w[f"{name}/scale"] + w[f"{name}/bias"]


def mlp(w, name, x):
    h = linear(w, f"{name}/mlp/up", norm(w, f"{name}/mlp_norm", x))
    gelu = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
    return linear(w, f"{name}/mlp/down", gelu)


def attention(w, name, queries, x, heads):
    parts = [
        np.split(linear(w, f"{name}/attention/{part}", source), heads, axis=-1)
        for part, source in (("query", queries), ("key", x), ("value", x))
    ]
    mixed = []
    for q, k, v in zip(*parts, strict=True):
        weights = np.exp(q @ k.T / np.sqrt(q.shape[-1]))
        mixed.append(weights / weights.sum(-1, keepdims=True) @ v)
    return linear(w, f"{name}/attention/out", np.hstack(mixed))


def transformer(w, name, tower, x):
    layers = f"{name}/layers"
    for index in range(tower.depth):
        layer = {key: value[index] for key, value in w.items() if key.startswith(layers)}
        normed = norm(layer, f"{layers}/attention_norm", x)
        x = x + attention(layer, layers, normed, normed, tower.heads)
        x = x + mlp(layer, layers, x)
    return norm(w, f"{name}/norm", x)


def cut(config, picture):
    size = config.image.patch_size
    corners = range(0, config.image.size - size + 1, size)
    patches = [picture[y : y + size, x : x + size].ravel() for y in corners for x in corners]
    return np.array(patches) / 255 * 2 - 1


def patch_features(config, w, patches, positions):
    x = linear(w, "image/patches", np.float64(patches)) + positions
    return transformer(w, "image", config.image, x)


def pool(config, w, x):
    pooled = attention(w, "image/pool", w["image/pool/probe"], x, config.image.heads)
    return (pooled + mlp(w, "image/pool", pooled))[0]


def encode_image(config, w, picture, kept=slice(None)):
    patches, positions = cut(config, picture)[kept], w["image/positions"][kept]
    return pool(config, w, patch_features(config, w, patches, positions))


def encode_text(config, w, tokens):
    x = w["text/tokens"][tokens].astype(np.float64) + w["text/positions"]
    return linear(w, "text/head", transformer(w, "text", config.text, x)[-1])


def encode(config, weights, pixels, tokens):
    return (
        np.array([encode_image(config, weights, picture) for picture in pixels]),
        np.array([encode_text(config, weights, row) for row in tokens]),
    )
