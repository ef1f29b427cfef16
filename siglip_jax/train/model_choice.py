"""Which model a run trains: sizes, preprocessing, and the weights that it starts with."""

import dataclasses
from typing import Any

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
    preset = PRESETS[choice.preset]
    if init is None:
        return ModelConfig(_changed(preset.image, choice.image), _changed(preset.text, choice.text))
    image = dataclasses.replace(init.image, size=choice.image.size or init.image.size)
    if config.init_text:
        return ModelConfig(image, init.text)
    tokens = {"length": init.text.length, "vocab_size": init.text.vocab_size}
    return ModelConfig(image, dataclasses.replace(_changed(preset.text, choice.text), **tokens))


def starting_model(config: TrainConfig, source: Source) -> tuple[ModelSpec, dict[str, Any]]:
    """The model's description, and those of its weights that are not to be drawn at random."""
    if not config.init:
        return _new_spec(config, source), {}
    spec, weights = read_model(config.init)
    model = model_config(config, spec.config)
    if model.image != spec.config.image:
        _, weights = resize_positions(spec.config, weights, model.image.size)
    if not config.init_text:
        weights = {name: array for name, array in weights.items() if name.startswith("image/")}
    image = dataclasses.replace(spec.image, size=model.image.size)
    return ModelSpec(model, image, spec.tokenizer), dict(weights)


def _new_spec(config: TrainConfig, source: Source) -> ModelSpec:
    model = model_config(config)
    if config.model.tokenizer:
        tokenizer = read_spec(config.model.tokenizer).tokenizer
    else:
        captions = sample_texts(source, TOKENIZER_SAMPLE)
        tokenizer = train_tokenizer(captions, model.text.vocab_size, model.text.length)
    text = dataclasses.replace(model.text, length=tokenizer.length, vocab_size=tokenizer.vocab_size)
    return ModelSpec(ModelConfig(model.image, text), ImageSpec(model.image.size), tokenizer)


def _changed(tower: Any, sizes: TowerSizes) -> Any:
    changes = {name: size for name, size in vars(sizes).items() if size is not None}
    return dataclasses.replace(tower, **changes)
