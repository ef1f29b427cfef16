"""What a MODEL, if it is a run, is known to have trained on."""

import os
from collections.abc import Sequence

from siglip_jax.checkpoints.files import read_json
from siglip_jax.data.config import DataConfig
from siglip_jax.data.division import Division, divide_as_formerly
from siglip_jax.data.overlap import Search
from siglip_jax.data.sources import Source, fingerprint
from siglip_jax.data.splits import RunSources
from siglip_jax.storage import Path, absolute
from siglip_jax.train.folder.split_file import read_split_file


def division_of(model: str, sources: Sequence[Source] = ()) -> Division:
    """A run from before format version 3 kept none. It is worked out, for its own `sources`."""
    if stored := read_split_file(model):
        return stored.division
    own = [source for source in sources if is_own_source(model, source)]
    if not own:
        return Division()
    data = _data_config(model)
    search = Search(own, (), data.checked_records, looking=False, former=True)
    if len(data.weights) == len(own) and isinstance(data.holdout, float):
        division = divide_as_formerly(search, data.holdout)
        train = RunSources(data, own, [None] * len(own), None).split(division).train
        if fingerprint(train) == read_json(Path(model, "run.json"))["data"]:
            return division
    return divide_as_formerly(search, 0)


def is_own_source(model: str, source: Source) -> bool:
    """A fingerprint alone would not do: `Train/` and `Test/` may name their files alike."""
    identity, config = Path(model, "run.json"), Path(model, "config.yaml")
    if stored := read_split_file(model):
        return source.name in stored.trained_names and fingerprint(source) in stored.training
    if not (identity.exists() and config.exists()):
        return False
    name = source.name.removesuffix(":train").removesuffix("/train")
    specs = [spec.removesuffix(":train").rstrip("/") for spec in _data_config(model).weights]
    if name in map(absolute, specs):
        return True
    may_have_moved = os.path.basename(name) in map(os.path.basename, specs) or source.test_split
    return bool(may_have_moved) and fingerprint(source) == read_json(identity)["data"]


def _data_config(model: str) -> DataConfig:
    from siglip_jax.train.config_file import load_config  # Scoring an export needs no Flax.

    return load_config(Path(model, "config.yaml")).data
