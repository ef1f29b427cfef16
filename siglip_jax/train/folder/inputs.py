"""The data and the models that a run starts from, and how to tell that they are still the same."""

import dataclasses
import functools

from siglip_jax.checkpoints.digest import model_digest
from siglip_jax.data.division import Division
from siglip_jax.data.mixture import mix
from siglip_jax.data.sources import fingerprint, open_run_sources
from siglip_jax.data.splits import RunSources, Splits
from siglip_jax.evaluation.config import read_eval_config
from siglip_jax.train.config.schema import TrainConfig
from siglip_jax.train.folder.own_data import division_of
from siglip_jax.train.folder.split_file import SplitFile


class Inputs:
    def __init__(self, config: TrainConfig):
        self.sources = _open_sources(config)
        self.whole = mix(self.sources.train, list(config.data.weights.values()))
        self._init, self._model_names = config.init, model_names(config)

    @functools.cached_property
    def data(self) -> str:
        """A fingerprint of the training sources, before anything is held out."""
        return fingerprint(self.whole)

    @functools.cached_property
    def models(self) -> dict[str, str]:
        """For each key that names a model at a path, a hash of its files."""
        digests = {key: model_digest(name) for key, name in self._model_names.items()}
        return {key: digest for key, digest in digests.items() if digest}

    def first_splits(self) -> Splits:
        """A holdout avoids the pictures that the `init` model, if it is a run, has trained on."""
        parent = division_of(self._init, self.sources.train) if self._init else None
        return self.sources.split(self.sources.divide(parent))

    def later_splits(self, stored: SplitFile | None, *, mended: bool = False) -> Splits:
        """Of a run that has begun. The pictures are read again only if a source has changed."""
        if stored is None:
            return self.sources.split(self.sources.former_division)
        if mended or self.split_file(stored.division) != stored:
            return self.sources.split(self.sources.divide_again(stored.division))
        return self.sources.split(stored.division)

    def are_as_in(self, stored: SplitFile) -> bool:
        return (stored.training, stored.evaluation) == self._fingerprints

    def split_file(self, division: Division) -> SplitFile:
        trained = [source.name for source in self.sources.train]
        evaluated = [source.name for source in self.sources.evaluated]
        return SplitFile(*self._fingerprints, trained, evaluated, division)

    @functools.cached_property
    def _fingerprints(self) -> tuple[list[str], list[str]]:
        train, evaluated = self.sources.train, self.sources.evaluated
        training = [self.data] if len(train) == 1 else list(map(fingerprint, train))
        return training, [f"{fingerprint(source)}:{self.sources.limit}" for source in evaluated]


def model_names(config: TrainConfig) -> dict[str, str]:
    names = {
        "init": config.init,
        "model.image_tower": config.model.image_tower,
        "model.text_tower": config.model.text_tower,
        "model.tokenizer": config.model.tokenizer,
        "loss.teacher": config.loss.teacher,
    }
    return {key: name for key, name in names.items() if name}


def _open_sources(config: TrainConfig) -> RunSources:
    """A benchmark brings its own classes and prompts; `data.eval_source` may say where it is."""
    data = config.data
    if not config.eval_config:
        return open_run_sources(data, limit=config.eval_limit)
    benchmark = read_eval_config(config.eval_config)
    benchmark = dataclasses.replace(
        benchmark,
        source=data.eval_source or benchmark.source,
        tfds_dir=benchmark.tfds_dir or data.tfds_dir,
    )
    return open_run_sources(data, benchmark.open(), config.eval_limit)
