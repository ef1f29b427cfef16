"""Open a SOURCE, or the training and evaluation sources of a config."""

import dataclasses
import itertools
import logging
import os
import re
from collections.abc import Iterator

import xxhash

from siglip_jax.data.config import DataConfig, SourceOptions
from siglip_jax.data.formats.detect import open_path
from siglip_jax.data.formats.memory import Dataset, InMemory
from siglip_jax.data.formats.scenes import Scenes
from siglip_jax.data.formats.split_names import role
from siglip_jax.data.mixture import mix
from siglip_jax.data.negatives import require_negatives
from siglip_jax.data.records import Source, Unreadable
from siglip_jax.data.splits import RunSources
from siglip_jax.errors import UserError
from siglip_jax.storage import Path

DEFAULT_OPTIONS = SourceOptions()

SourceSpec = str | os.PathLike | Source | Dataset

logger = logging.getLogger(__name__)


def open_source(
    spec: SourceSpec,
    options: SourceOptions = DEFAULT_OPTIONS,
    *,
    partial: bool = False,
    texts: bool = False,
) -> Source:
    """`spec` is `scenes`, `tfds:NAME`, a path or a pattern, and may end in `:SPLIT`.

    It may also be a dataset in memory: anything with `len` and indexing whose items have an image
    and a text. A `Source` is returned as it is.

    A `partial` source is one to be indexed. Some of its folders may be unreadable and, unless its
    `texts` are wanted, a folder whose layout is in doubt gives all its pictures and no error.
    """
    source = open_quietly(spec, options, partial=partial, texts=texts)
    return source if source is spec else announced(source)


def announced(source: Source) -> Source:
    logger.info("Reading %s", source.describe())
    return source


def open_quietly(
    spec: SourceSpec, options: SourceOptions, *, partial: bool = False, texts: bool = False
) -> Source:
    if isinstance(spec, Source):
        return spec
    if isinstance(spec, str | os.PathLike):
        source = _open(os.fspath(spec), options, needs_texts=texts or not partial)
    else:
        source = InMemory(spec, options)
    if source.unreadable and not partial:
        raise UserError(f"{Unreadable(source.unreadable[0])}, or move it out of {source.name}")
    if not isinstance(options, DataConfig):  # A run needs them in only one of its sources.
        require_negatives([source], options.negative_column)
    return source


def _open(spec: str, options: SourceOptions, needs_texts: bool) -> Source:
    if not spec:
        raise UserError("the source is empty: give a table, a folder, shards or tfds:NAME")
    by_name = spec.startswith("tfds:")
    name, split = spec.removeprefix("tfds:"), None
    match = re.fullmatch(r"(.+):([\w-]+(?:\[.*\])?)", name)
    if match and (by_name or not Path(spec).exists()):
        name, split = match.groups()
    if by_name:
        from siglip_jax.data.formats.tfds import open_by_name

        return open_by_name(name, split, options)
    if name == "scenes":
        return Scenes(split or "train", options)
    return open_path(name, split, options, needs_texts)


def open_run_sources(
    config: DataConfig,
    evaluation: Source | None = None,
    limit: int | None = None,
    *,
    dataset: Source | None = None,
) -> RunSources:
    """For evaluation: `eval_source`, else a fraction as `holdout`, else a source's own split.

    A `dataset` stands for `config.source`, which is then only its name.
    """
    if dataset and not config.source:
        config = dataclasses.replace(config, source=dataset.name)
    if not config.weights:
        raise UserError("there is nothing to train on: set data.source")
    train = [
        dataset
        if dataset and spec == config.source
        else announced(_open_for_training(spec, config))
        for spec in config.weights
    ]
    require_negatives(train, config.negative_column)
    if config.eval_source and not evaluation:
        evaluation = open_source(config.eval_source, config)
    takes_own = not evaluation and config.holdout in (0, "auto")
    tests = [
        open_source(source.test_split, source.options if source is dataset else config)
        if takes_own and source.test_split
        else None
        for source in train
    ]
    return RunSources(config, train, tests, evaluation, limit)


def _open_for_training(spec: str, config: DataConfig) -> Source:
    """A table with a column of splits opens whole, but an automatic holdout respects them."""
    source = open_quietly(spec, config)
    if config.holdout == "auto" and not source.split and "train" in map(role, source.splits):
        return open_quietly(f"{spec}:train", config)
    return source


def open_splits(config: DataConfig) -> tuple[Source, Source | None]:
    """What a new run would train on, and all that it would hold out."""
    sources = open_run_sources(config)
    train, scored, _ = sources.split(sources.divide())
    held_out = [part.source for part in scored.values() if part.held_out]
    return train, mix(held_out, [1.0] * len(held_out)) if held_out else None


def sample_texts(train: Source, limit: int) -> Iterator[str]:
    """Up to `limit` captions and hard negatives, the same on every host."""
    records = train.sample(min(limit, train.text_sample))
    return itertools.islice((text for r in records for text in r.texts + r.negatives), limit)


def fingerprint(train: Source) -> str:
    """Changes when the pairs do. It covers whole tables, and a sample of other sources."""
    digest = xxhash.xxh3_128()
    for content in train.signature():
        digest.update(content)
    return digest.hexdigest()
