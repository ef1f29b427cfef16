"""Training from a config, as `siglip train` does it."""

from siglip_jax.storage import PathLike
from siglip_jax.train.config.schema import TrainConfig
from siglip_jax.train.fit import Outcome, fit


def train(config: TrainConfig, workdir: PathLike, *, accept_changes: bool = False) -> Outcome:
    """`fit`, with each of the config's keys as the argument of the same name."""
    return fit(workdir=workdir, accept_changes=accept_changes, **vars(config))
