"""A kind of tower that is defined here, and nowhere else."""

import dataclasses

import jax
import numpy as np
import pytest

from siglip_jax import Model, load
from siglip_jax.deploy.export import export_model
from siglip_jax.errors import UserError
from siglip_jax.models.config import IMAGE_KINDS, PLAIN, ImageConfig, ModelConfig, VitConfig
from siglip_jax.models.flops import image_flops, input_flops
from siglip_jax.models.layers import Linear
from siglip_jax.models.pixels import signed
from siglip_jax.models.towers.base import Features, Tower, tower_for
from siglip_jax.models.weights import resize_positions, weight_shapes
from tests.checkpoints.small import small_model
from tests.models.reference import ODD, linear, random_inputs, random_weights


@dataclasses.dataclass(frozen=True)
class RowsConfig(ImageConfig):
    kind = "rows"
    hidden: int
    projection: int


class RowsTower(Tower):
    """Each row of pixels is a patch."""

    def __init__(self, weights, config, compute, width):
        super().__init__(weights, config, compute, width)
        self.rows = Linear(weights / "rows", 3 * config.size, config.hidden)
        self.head = Linear(weights / "head", config.hidden, width)

    def features(self, pixels, keys=None):
        rows = jax.nn.relu(self.rows(jax.lax.collapse(signed(pixels), 2)))
        return Features(self.head(rows.mean(1)), rows)


CONFIG = ModelConfig(RowsConfig(14, 5, 24), ODD.text)


@pytest.fixture
def model():
    tower_for(RowsConfig)(RowsTower)
    yield Model(dataclasses.replace(small_model()[0], config=CONFIG), random_weights(CONFIG))
    IMAGE_KINDS.pop("rows", None)


def test_its_shapes_and_flops_follow_from_its_layers(model):
    shapes = {n: w.shape for n, w in weight_shapes(CONFIG).items() if n.startswith("image/")}
    assert shapes == {
        "image/rows/kernel": (42, 5),
        "image/rows/bias": (5,),
        "image/head/kernel": (5, 24),
        "image/head/bias": (24,),
    }
    assert input_flops(CONFIG.image, PLAIN, adapters=False) == 2 * 14 * 42 * 5
    assert image_flops(CONFIG) == 2 * 14 * 42 * 5 + 2 * 5 * 24
    with pytest.raises(UserError, match="a rows tower cannot be adapted"):
        resize_positions(CONFIG, model.weights, 28)


def test_it_saves_loads_and_embeds(model, tmp_path):
    model.save(tmp_path)
    loaded, (pixels, _) = load(tmp_path), random_inputs(CONFIG, 3)
    assert (loaded.spec.config, loaded.fingerprint) == (CONFIG, model.fingerprint)
    rows = linear(model.weights, "image/rows", pixels.reshape(3, 14, 42) / 127.5 - 1).clip(0)
    pooled = linear(model.weights, "image/head", rows.mean(1))
    np.testing.assert_allclose(loaded.patch_features(pixels), rows, atol=1e-5)
    unit = pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
    np.testing.assert_allclose(loaded.embed_images(pixels), unit, atol=1e-5)
    del IMAGE_KINDS["rows"]
    with pytest.raises(UserError, match="unknown kind 'rows'; import the module"):
        load(tmp_path)


@pytest.mark.parametrize(("format", "message"), [("onnx", "tower 'rows'"), ("hf", "no rows tower")])
def test_exporters_that_do_not_know_it_refuse_it_by_name(model, format, message, tmp_path):
    with pytest.raises(UserError, match=message):
        export_model(model, format, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_kind_that_is_taken_is_refused():
    class Forgetful(VitConfig):
        pass

    with pytest.raises(UserError, match="VitConfig already has the kind 'vit'"):
        tower_for(Forgetful)(RowsTower)
