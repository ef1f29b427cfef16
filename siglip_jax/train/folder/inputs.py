"""The data and the models that a run starts from, and how to tell that they are still the same."""

import dataclasses
import functools

from siglip_jax.checkpoints.digest import model_digest
from siglip_jax.data.arrays import Batches, Ready, ReadySources
from siglip_jax.data.batches import require_usable_pair
from siglip_jax.data.division import Division
from siglip_jax.data.mixture import mix
from siglip_jax.data.sources import Source, fingerprint, open_run_sources
from siglip_jax.data.splits import RunSources, Splits
from siglip_jax.errors import UserError, require
from siglip_jax.evaluation.config import read_eval_config
from siglip_jax.train.config.schema import TrainConfig
from siglip_jax.train.folder.own_data import division_of
from siglip_jax.train.folder.split_file import SplitFile


class Inputs:
    def __init__(
        self,
        config: TrainConfig,
        dataset: Source | None = None,
        evaluation: Source | None = None,
        origin: str | None = None,
    ):
        """The others stand for the config's `data.source`, `data.eval_source` and `init`."""
        self.sources = _open_sources(config, dataset, evaluation)
        self.whole = mix(self.sources.train, list(config.data.weights.values()))
        self._init, self._model_names = origin or config.init, model_names(config)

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
    for number, entry in enumerate(config.objective):
        if isinstance(entry, dict):
            names[f"objective.{number}.teacher"] = entry.get("teacher")
    return {key: name for key, name in names.items() if name}


def _open_sources(
    config: TrainConfig, dataset: Source | None, evaluation: Source | None
) -> RunSources:
    """A benchmark brings its own classes and prompts; `data.eval_source` may say where it is."""
    data = config.data
    if config.eval_config:
        require(not evaluation, "eval_config needs data.eval_source as a path, or unset")
        benchmark = read_eval_config(config.eval_config)
        source, tfds_dir = data.eval_source or benchmark.source, benchmark.tfds_dir or data.tfds_dir
        evaluation = dataclasses.replace(benchmark, source=source, tfds_dir=tfds_dir).open()
    sources = open_run_sources(data, evaluation, config.eval_limit, dataset=dataset)
    for scored in sources.evaluated:
        require(not isinstance(scored, Batches), "data.eval_source needs len() and indexing")
        if not isinstance(scored, Ready):
            require_usable_pair(scored)  # now, rather than after the last step
        elif not isinstance(dataset, Ready):
            raise UserError("data.eval_source has arrays, but the source has not")
    kind = ReadySources if isinstance(dataset, Ready) else RunSources
    return kind(sources.config, sources.train, sources.tests, sources.evaluation, sources.limit)
