"""Running ONNX towers on the CPU, without JAX."""

import threading

import numpy as np
import onnxruntime
from etils import epath

from siglip_jax.checkpoints.files import parsing
from siglip_jax.data.batches import core_count
from siglip_jax.inference.runtime import Items, Prepare, Tower, rows_that_fit
from siglip_jax.models.config import ModelConfig

INPUT_NAMES = {"image": "pixels", "text": "tokens"}
ACTIVATIONS = 2**21  # elements of a batch's widest activation, which should stay in the caches


class OnnxRuntime:
    """Opens a tower when it is first used, since a search or an index needs only one."""

    def __init__(self, folder: epath.Path, config: ModelConfig, threads: int | None = None):
        self._folder = folder
        self._config = config
        self._threads = threads
        self._sessions: dict[Tower, onnxruntime.InferenceSession] = {}
        self._opening = threading.Lock()

    def embed(self, tower: Tower, items: Items, prepare: Prepare) -> np.ndarray:
        with self._opening:
            if tower not in self._sessions:
                self._sessions[tower] = open_session(self._folder / f"{tower}.onnx", self._threads)
        batch_size = rows_that_fit(self._config, tower, ACTIVATIONS)
        embeddings = np.empty((len(items), self._config.width), np.float32)
        for start in range(0, len(items), batch_size):
            batch = slice(start, start + batch_size)
            inputs = {INPUT_NAMES[tower]: prepare(items[batch])}
            (embeddings[batch],) = self._sessions[tower].run(["embeddings"], inputs)
        return embeddings


def open_session(path: epath.Path, threads: int | None = None) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    # Left to itself, it takes every core of the machine, whichever this process may use.
    options.intra_op_num_threads = threads or core_count()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between calls
    options.log_severity_level = 4  # it would print each error that it raises
    with parsing(path):
        for file in (path, path.with_suffix(".weights")):
            with parsing(file):
                file.stat()
        return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
