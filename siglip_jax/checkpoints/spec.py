"""All that a model needs besides its weights."""

import dataclasses
import importlib
from dataclasses import dataclass
from typing import Any, Self

import tokenizers

from siglip_jax.checkpoints.files import parsing, read_tokenizer_json, read_versioned, write_json
from siglip_jax.data.images import ImageSpec
from siglip_jax.data.tokenizer import Tokenizer
from siglip_jax.errors import UserError
from siglip_jax.models.config import IMAGE_KINDS, TEXT_KINDS, ModelConfig
from siglip_jax.storage import Path, PathLike
from siglip_jax.storage.writing import replace_file

FORMAT_VERSION = 1


@dataclass(frozen=True)
class ModelSpec:
    """The towers' sizes, and the preprocessing that their weights were trained with."""

    config: ModelConfig
    image: ImageSpec
    tokenizer: Tokenizer

    def __post_init__(self) -> None:
        image, text = self.config.image, self.config.text
        if self.image.size != image.size:
            raise UserError(
                f"images are resized to {self.image.size} px, but the model takes {image.size}"
            )
        if self.tokenizer.length != text.length or self.tokenizer.vocab_size > text.vocab_size:
            raise UserError(
                f"the tokenizer gives {self.tokenizer.length} of {self.tokenizer.vocab_size} "
                f"tokens, but the model takes {text.length} of {text.vocab_size}"
            )

    def describe(self) -> dict[str, Any]:
        """The content of model.json."""
        return {
            "format_version": FORMAT_VERSION,
            "config": {name: {"kind": t.kind, **vars(t)} for name, t in vars(self.config).items()},
            "image": dataclasses.asdict(self.image),
            "tokenizer": {"strips_prompts": self.tokenizer.strips_prompts},
        }

    def save(self, folder: PathLike) -> None:
        """Write tokenizer.json and then model.json, whose presence says that both are whole."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        replace_file(folder / "tokenizer.json", self.tokenizer.backend.to_str().encode())
        write_json(folder / "model.json", self.describe())

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        path = Path(folder) / "model.json"
        stored = read_versioned(path, FORMAT_VERSION)
        backend = read_tokenizer_json(path.with_name("tokenizer.json"))
        return cls.from_description(stored, backend, path)

    @classmethod
    def from_description(
        cls, stored: dict[str, Any], backend: tokenizers.Tokenizer, path: Path
    ) -> Self:
        """The inverse of `describe`. Errors name `path`."""
        with parsing(path):
            image = _tower_config(IMAGE_KINDS, path, **stored["config"]["image"])
            text = _tower_config(TEXT_KINDS, path, **stored["config"]["text"])
            tokenizer = Tokenizer(backend, **stored["tokenizer"])
            return cls(ModelConfig(image, text), ImageSpec(**stored["image"]), tokenizer)


def _tower_config(kinds: dict[str, Any], path: Path, /, kind: str, **sizes: Any) -> Any:
    if kind not in kinds:
        importlib.import_module("siglip_jax.models.towers")  # only now, since they import JAX
    if kind not in kinds:
        raise UserError(
            f"{path} has a tower of the unknown kind {kind!r}; "
            "import the module that defines it, or upgrade siglip_jax"
        )
    return kinds[kind](**sizes)
