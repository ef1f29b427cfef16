"""One file for each kind of tower. Importing a file makes its kind known."""

from siglip_jax.models.towers import bert, image, resnet, text, vit  # noqa: F401
