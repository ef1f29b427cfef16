import collections

import numpy as np
import onnx
import onnxruntime
import pytest

from siglip_jax.data.sources import open_source
from siglip_jax.deploy.calibration import split_samples
from siglip_jax.deploy.int8 import round_columns
from siglip_jax.deploy.onnx_int8 import Int8Graph, write_int8_tower
from siglip_jax.errors import UserError
from tests.checkpoints.small import small_model
from tests.inference.samples import write_pictures
from tests.models.reference import random_inputs

SPEC, WEIGHTS = small_model()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def optimised(path):
    """A session, and how often it runs each kind of operator."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_suffix(".optimised.onnx"))
    session = onnxruntime.InferenceSession(path, options)
    nodes = onnx.load(options.optimized_model_filepath, load_external_data=False).graph.node
    return session, collections.Counter(node.op_type for node in nodes)


def layer_error(folder, sample, kernel, rows):
    """The relative error on `rows` of a layer calibrated on `sample`, and if it is in integers."""
    sample, kernel, rows = map(np.float32, (sample, kernel, rows))
    with open(folder / "weights", "wb") as file:
        graph = Int8Graph(file, "weights", {"layer": sample[None]})
        graph.output("y", graph.linear("layer", "x", kernel, np.ones_like(kernel[0])))
    (folder / "layer.onnx").write_bytes(graph.serialise("x", rows[0]))
    session, kinds = optimised(folder / "layer.onnx")
    exact, (found,) = rows @ kernel + 1, session.run(None, {"x": rows})
    errors = np.linalg.norm(found - exact, axis=1) / np.linalg.norm(exact, axis=1)
    return errors.max(), "MatMulIntegerToFloat" in kinds


def test_no_two_neighbouring_products_overflow_16_bits(rng):
    kernel = rng.normal(size=(65, 500))
    levels, steps = round_columns(kernel, for_integer_product=True)
    assert np.abs(levels[:64].reshape(32, 2, 500).sum(1, dtype=int)).max() * 255 < 2**15
    assert np.abs(levels).max() > 64
    assert (np.abs(levels * steps - kernel) <= steps * 0.5001).all()


def test_the_largest_products_are_right_on_this_processor(rng, tmp_path):
    rows, kernel = rng.uniform(0.9, 1, (32, 64)), rng.uniform(0.9, 1, (64, 32))
    assert layer_error(tmp_path, rows, kernel, rows) == (pytest.approx(0, abs=0.005), True)


def test_outlier_channels_and_rows_unlike_the_sample(rng, tmp_path):
    sizes = np.where(np.arange(64) < 2, 100, 1)
    sample, rows = rng.normal(size=(2, 200, 64)) * sizes
    rows *= np.geomspace(1e-3, 1e3, 200)[:, None]
    rows[0] = 0
    kernel = rng.normal(size=(64, 32)) / sizes[:, None]
    assert layer_error(tmp_path, sample, kernel, rows) == (pytest.approx(0, abs=0.04), True)


def test_a_sensitive_layer_stays_in_float(rng, tmp_path):
    rows, kernel = rng.normal(50, 1, (200, 64)), rng.normal(size=(64, 32))
    kernel -= kernel.mean(0)  # the rows' large common part cancels, but its rounding would not
    assert layer_error(tmp_path, rows, kernel, rows) == (pytest.approx(0, abs=1e-4), False)


def test_a_tower_runs_on_fused_integer_kernels(tmp_path):
    write_int8_tower(tmp_path, SPEC.config, WEIGHTS, "image", random_inputs(SPEC.config, 8)[0])
    _, kinds = optimised(tmp_path / "image.onnx")
    assert kinds["MatMulIntegerToFloat"] == 1 + 4 * SPEC.config.image.depth
    assert kinds["DequantizeLinear"] == 0


def test_nothing_that_calibrates_is_used_to_check():
    calibration, held_out = split_samples(open_source("scenes"), SPEC)
    for inputs in (lambda part: part.pixels, lambda part: SPEC.tokenizer(part.texts)):
        first, second = ({row.tobytes() for row in inputs(p)} for p in (calibration, held_out))
        assert 0 < len(first) <= len(second)
        assert first.isdisjoint(second)


def test_copies_do_not_count_as_samples(tmp_path):
    picture, _ = write_pictures(tmp_path)
    rows = "".join(f"{picture},a {'red ' * (index % 3)}cat\n" for index in range(20))
    (tmp_path / "pairs.csv").write_text(f"image,caption\n{rows}")
    with pytest.raises(UserError, match=r"needs 8 different pictures .* has 1 and 3"):
        split_samples(open_source(str(tmp_path / "pairs.csv")), SPEC)
