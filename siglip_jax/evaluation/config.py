"""A benchmark as a YAML file: its source, its split, and its classes and prompts."""

import dataclasses
import re

import draccus

from siglip_jax.data.config import LISTS, SourceOptions
from siglip_jax.data.formats.split_names import role
from siglip_jax.data.records import Source
from siglip_jax.data.sources import announced, open_quietly, open_source
from siglip_jax.documents import parse_yaml
from siglip_jax.errors import UserError
from siglip_jax.shipped import CONFIGS
from siglip_jax.storage import Path


@dataclasses.dataclass(frozen=True)
class EvalConfig(SourceOptions):
    source: str = ""
    split: str | None = None  # of a source that has splits and names none
    images: int | None = None  # how many the benchmark has, to notice a wrong or partial copy

    def open(self) -> Source:
        """Where there are splits, the training split is evaluated only if `source` names it.

        A table with a column of splits is evaluated whole.
        """
        source = open_quietly(self.source, self)
        ending = re.search(r":([\w-]+)(\[.*\])?$", self.source)
        named = ending and (role(ending[1]) or ending[1] == source.split)
        is_whole = source.split is None and not source.test_split
        if named or is_whole or not (source.test_split or source.splits[1:]):
            return announced(source)
        if spec := f"{self.source}:{self.split}" if self.split else source.test_split:
            return open_source(spec, self)
        raise UserError(
            f"only the training split of {self.source} can be scored: end it in :{source.split}"
        )


def read_eval_config(name: str) -> EvalConfig:
    """A shipped config by its name, or a YAML file."""
    shipped = {path.stem: path for path in sorted(CONFIGS.glob("eval/*.yaml"))}
    path = Path(shipped.get(name, name))
    if not path.exists():
        raise UserError(f"no config {name!r}: give a YAML file or one of {', '.join(shipped)}")
    try:
        values = parse_yaml(path.read_bytes(), name, typed=False)  # a class may be called "no"
        if not isinstance(values, dict):
            raise UserError(f"{name} must hold `key: value` lines")
        for key in values.keys() & LISTS:
            if values[key] and isinstance(values[key], str):  # which draccus would spell out
                values[key] = [values[key]]
            if not isinstance(values[key], list):
                raise UserError(f"{name}: {key} must be a text, or a list of texts")
        return draccus.decode(EvalConfig, values)
    except draccus.utils.DraccusException as error:
        raise UserError(f"{name}: {' '.join(str(error.__cause__ or error).split())}") from None
