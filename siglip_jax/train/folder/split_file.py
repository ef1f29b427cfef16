"""A run folder's record of which pictures it trains on, and which it keeps for evaluation."""

import json
from typing import NamedTuple

from siglip_jax.checkpoints.files import parsing, read_json
from siglip_jax.data.division import Division
from siglip_jax.storage import Path, PathLike
from siglip_jax.storage.writing import replace_file

NAME = "split.json"


class SplitFile(NamedTuple):
    training: list[str]  # the fingerprints of the sources that were divided
    evaluation: list[str]
    trained_names: list[str]  # where those were
    evaluated_names: list[str]
    division: Division

    def write(self, folder: PathLike) -> None:
        content = self._asdict() | {"division": vars(self.division)}
        replace_file(Path(folder, NAME), json.dumps(content, default=sorted).encode())


def read_split_file(folder: PathLike) -> SplitFile | None:
    """None if `folder` is no run, or one that has not been launched since format version 3."""
    path = Path(folder, NAME)
    if not (path.exists() and Path(folder, "run.json").exists()):
        return None
    with parsing(path):
        content = read_json(path)
        fields = content.pop("division")
        fields["removed"] = tuple(map(tuple, fields["removed"]))
        sets = {key: frozenset(value) for key, value in fields.items() if isinstance(value, list)}
        return SplitFile(**content, division=Division(**fields | sets))
