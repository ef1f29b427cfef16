"""export.json, which marks a folder of ONNX or StableHLO towers and says what they are."""

from dataclasses import asdict, dataclass
from typing import Self

from siglip_jax.checkpoints.files import parsing, read_versioned, write_json
from siglip_jax.errors import require
from siglip_jax.storage import Path, PathLike

FILE_NAME = "export.json"
FORMAT_VERSION = 1
FORMATS = ("onnx", "stablehlo")


@dataclass(frozen=True)
class Manifest:
    format: str
    precision: str  # float32 or int8
    scale: float
    bias: float
    fingerprint: str

    def save(self, folder: Path) -> None:
        write_json(folder / FILE_NAME, {"format_version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / FILE_NAME
        stored = read_versioned(path, FORMAT_VERSION)
        del stored["format_version"]
        with parsing(path):
            manifest = cls(**stored)
        require(manifest.format in FORMATS, f"{path} has the unknown format {manifest.format!r}")
        return manifest


def is_export(name: PathLike) -> bool:
    return (Path(name) / FILE_NAME).exists()
