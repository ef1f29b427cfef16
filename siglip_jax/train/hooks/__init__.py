"""Hooks. A config can name any that is imported here by its name in lower case."""

from siglip_jax.train.hooks.hook import Hook as Hook
from siglip_jax.train.hooks.mlflow import MLflow as MLflow
from siglip_jax.train.hooks.wandb import WandB as WandB
