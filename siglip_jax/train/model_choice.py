"""Which model a run trains: sizes, preprocessing, and the weights that it starts with."""

import dataclasses
from typing import Any

from siglip_jax.checkpoints.backbones import Backbone, open_image_backbone, open_text_backbone
from siglip_jax.checkpoints.formats import read_model, read_spec
from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.data.images import ImageSpec
from siglip_jax.data.sources import Source, sample_texts
from siglip_jax.data.tokenizer import train_tokenizer
from siglip_jax.errors import UserError
from siglip_jax.models.config import PRESETS, ModelConfig
from siglip_jax.models.weights import resize_positions
from siglip_jax.train.config import TowerSizes, TrainConfig

TOKENIZER_SAMPLE = 200_000  # captions


def model_config(config: TrainConfig, init: ModelConfig | None = None) -> ModelConfig:
    """The sizes that `config` asks for, given those of its `init` model."""
    choice = config.model
    if choice.preset not in PRESETS:
        raise UserError(f"model.preset is {choice.preset!r}; choose from {', '.join(PRESETS)}")
    preset, (image_backbone, text_backbone) = PRESETS[choice.preset], _backbones(config)
    text = text_backbone.config if text_backbone else _changed(preset.text, choice.text)
    image = image_backbone.config if image_backbone else _changed(preset.image, choice.image)
    if init:
        image = dataclasses.replace(init.image, size=choice.image.size or init.image.size)
        if config.init_text:
            text = init.text
        elif not text_backbone:  # A new tower reads the model's own tokens.
            text = dataclasses.replace(
                text, length=init.text.length, vocab_size=init.text.vocab_size
            )
    _check_applied("image", choice.image, image)
    _check_applied("text", choice.text, text)
    return ModelConfig(image, text)


def starting_model(config: TrainConfig, source: Source) -> tuple[ModelSpec, dict[str, Any]]:
    """The model's description, and those of its weights that are not to be drawn at random."""
    init, weights = read_model(config.init) if config.init else (None, {})
    model = model_config(config, init.config if init else None)
    if init and model.image != init.config.image:
        _, weights = resize_positions(init.config, weights, model.image.size)
    if not config.init_text:
        weights = {name: array for name, array in weights.items() if name.startswith("image/")}
    backbones = _backbones(config)
    for backbone in filter(None, backbones):
        weights |= backbone.read_weights()
    starts = {"log_scale": config.loss.scale, "bias": config.loss.bias}
    if taught := [name for name, start in starts.items() if start == "teacher"]:
        _, teacher = read_model(str(config.loss.teacher))
        weights |= {name: teacher[name] for name in taught}

    if backbones[1] and backbones[1].tokenizer:
        tokenizer = backbones[1].tokenizer
    elif init:
        tokenizer = init.tokenizer
    else:
        if config.model.tokenizer:
            tokenizer = read_spec(config.model.tokenizer).tokenizer
        else:
            captions = sample_texts(source, TOKENIZER_SAMPLE)
            tokenizer = train_tokenizer(captions, model.text.vocab_size, model.text.length)
        tokens = {"length": tokenizer.length, "vocab_size": tokenizer.vocab_size}
        model = ModelConfig(model.image, dataclasses.replace(model.text, **tokens))
    image = ImageSpec(model.image.size, init.image.resample if init else "bilinear")
    return ModelSpec(model, image, tokenizer), weights


def _backbones(config: TrainConfig) -> tuple[Backbone | None, Backbone | None]:
    choice = config.model
    size, projection = choice.image.size or 224, choice.image.projection or 256
    return (
        open_image_backbone(choice.image_tower, size, projection) if choice.image_tower else None,
        open_text_backbone(choice.text_tower, choice.text.length or 64)
        if choice.text_tower
        else None,
    )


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
