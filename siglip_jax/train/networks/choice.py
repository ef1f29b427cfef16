"""Which model a run trains: sizes, preprocessing, and the weights that it starts with."""

import dataclasses
from typing import Any

from siglip_jax.checkpoints.backbones import open_image_backbone, open_text_backbone
from siglip_jax.checkpoints.foreign import Backbone
from siglip_jax.checkpoints.formats import read_model, read_spec
from siglip_jax.checkpoints.released_tokenizers import RELEASED_LENGTH, REPOSITORIES
from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.data.images import ImageSpec
from siglip_jax.data.sources import Source, sample_texts
from siglip_jax.data.tokenizer import Tokenizer, train_tokenizer
from siglip_jax.errors import UserError, require
from siglip_jax.models.config import ModelConfig, TextTowerConfig
from siglip_jax.models.presets import PRESETS
from siglip_jax.models.weights import resize_positions
from siglip_jax.train.config.plugins import imported
from siglip_jax.train.config.schema import TextSizes, TowerSizes, TrainConfig

# Learning a tokenizer takes time in proportion to its sample, and a small one needs little text.
CAPTIONS_PER_TOKEN, MAX_TOKENIZER_SAMPLE = 20, 200_000


def find_preset(name: str) -> ModelConfig:
    """One of ours, or the import path of a `ModelConfig`, which may have new kinds of tower."""
    preset = imported(name) if ":" in name else PRESETS.get(name)
    if not isinstance(preset, ModelConfig):
        raise UserError(f"model.preset is {name!r}; choose from {', '.join(PRESETS)}, or FILE:NAME")
    return preset


def model_config(config: TrainConfig, init: ModelConfig | None = None) -> ModelConfig:
    """The sizes that `config` asks for, given those of its `init` model."""
    choice = config.model
    preset, (image_backbone, text_backbone) = find_preset(choice.preset), _backbones(config)
    text = text_backbone.config if text_backbone else _changed(preset.text, choice.text)
    image = image_backbone.config if image_backbone else _changed(preset.image, choice.image)
    if init:
        image = dataclasses.replace(init.image, size=choice.image.size or init.image.size)
        if config.init_text:
            text = init.text
        elif not text_backbone:  # A new tower reads the model's own tokens.
            text = _fitted(text, choice.text, init.text.length, init.text.vocab_size)
    _check_applied("image", choice.image, image)
    _check_applied("text", choice.text, text)
    if choice.tokenizer and not (init or text_backbone):
        text = _fitted(text, choice.text, *_sizes_of_tokenizer(choice.tokenizer))
    return ModelConfig(image, text)


def starting_model(config: TrainConfig, source: Source) -> tuple[ModelSpec, dict[str, Any]]:
    """The model's description, and those of its weights that are not to be drawn at random."""
    init, weights = read_model(config.init) if config.init else (None, {})
    model = model_config(config, init.config if init else None)
    if init and model.image != init.config.image:
        _, weights = resize_positions(init.config, weights, model.image.size)
    if not config.init_text:
        weights = {name: array for name, array in weights.items() if name.startswith("image/")}
    tokenizer = init.tokenizer if init else None
    image_backbone, text_backbone = _backbones(config)
    for backbone in filter(None, (image_backbone, text_backbone)):
        weights |= backbone.read_weights()
        tokenizer = backbone.tokenizer or tokenizer
    tokenizer = _tokenizer(config, model.text, source, tokenizer).with_length(model.text.length)
    if not (init or config.model.text_tower):
        text = dataclasses.replace(model.text, vocab_size=tokenizer.vocab_size)
        model = ModelConfig(model.image, text)
    trained = init.image if init else image_backbone
    image = ImageSpec(model.image.size, trained.resample if trained else "bilinear")
    return ModelSpec(model, image, tokenizer), weights


def _backbones(config: TrainConfig) -> tuple[Backbone | None, Backbone | None]:
    image, text, choice = None, None, config.model
    if choice.image_tower:
        projection = choice.image.projection or 256
        image = open_image_backbone(choice.image_tower, choice.image.size, projection)
    if choice.text_tower:
        text = open_text_backbone(choice.text_tower, choice.text.length or 64)
    return image, text


def _tokenizer(
    config: TrainConfig, text: TextTowerConfig, source: Source, trained: Tokenizer | None
) -> Tokenizer:
    """The one that came with the `trained` weights, or a borrowed one, or a new one."""
    if name := config.model.tokenizer:
        borrowed = read_spec(name).tokenizer
        require(
            not trained or trained.backend.get_vocab() == borrowed.backend.get_vocab(),
            "model.tokenizer cannot replace a trained model's own: set it to null",
        )
        return trained or borrowed
    if trained:
        return trained
    captions = min(CAPTIONS_PER_TOKEN * text.vocab_size, MAX_TOKENIZER_SAMPLE)
    return train_tokenizer(sample_texts(source, captions), text.vocab_size, text.length)


def _sizes_of_tokenizer(name: str) -> tuple[int, int]:
    """Its length and vocabulary. The released ones' are known, so a dry run needs no network."""
    for vocab_size, repository in REPOSITORIES.items():
        if name == repository:
            return RELEASED_LENGTH, vocab_size
    tokenizer = read_spec(name).tokenizer
    return tokenizer.length, tokenizer.vocab_size


def _fitted(
    text: TextTowerConfig, wanted: TextSizes, length: int, vocab_size: int
) -> TextTowerConfig:
    """A new tower for an existing tokenizer, whose length alone can be changed."""
    return dataclasses.replace(text, length=wanted.length or length, vocab_size=vocab_size)


def _changed(tower: Any, sizes: TowerSizes) -> Any:
    changes = {
        key: size for key, size in vars(sizes).items() if size is not None and key in vars(tower)
    }
    return dataclasses.replace(tower, **changes)


def _check_applied(name: str, sizes: TowerSizes, tower: Any) -> None:
    for key, wanted in vars(sizes).items():
        actual = getattr(tower, key, None)
        is_upper_bound = key == "vocab_size" and wanted and wanted > tower.vocab_size
        if wanted not in (None, actual) and not is_upper_bound:
            has = f"has {actual}" if actual else "has no such size"
            raise UserError(
                f"model.{name}.{key} is {wanted}, but the tower that this run starts from {has}"
            )
