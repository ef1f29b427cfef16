"""Running ONNX towers on the CPU, without JAX."""

import itertools
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime

from siglip_jax.checkpoints.files import parsing
from siglip_jax.errors import require
from siglip_jax.inference.runtime import Items, Prepare, Tower, rows_that_fit
from siglip_jax.models.config import ModelConfig
from siglip_jax.storage import Path
from siglip_jax.workers.cores import core_count

INPUT_NAMES = {"image": "pixels", "text": "tokens"}
ACTIVATIONS = 2**21  # elements of a batch's widest activation, which should stay in a core's caches
ITEMS_PER_WORKER = 4  # with fewer, too many workers would idle while the last one finishes


class OnnxRuntime:
    """Threads share each operator of a short list, but take whole batches of a long one.

    The first answers soonest. The second does more in a second, as only some operators use
    several threads. Each way has its own session, opened when it is first needed.
    """

    def __init__(self, folder: Path, config: ModelConfig, threads: int | None = None):
        self._folder = folder
        self._config = config
        self._threads = threads or core_count()
        self._sessions: dict[tuple[Tower, int], onnxruntime.InferenceSession] = {}
        self._opening = threading.Lock()

    def embed(self, tower: Tower, items: Items, prepare: Prepare) -> np.ndarray:
        if not len(items):
            return np.empty((0, self._config.width), np.float32)
        workers = self._threads if len(items) >= ITEMS_PER_WORKER * self._threads else 1
        threads_each = self._threads // workers
        session = self._session(tower, threads_each)

        def run(batch: slice) -> np.ndarray:
            return session.run(None, {INPUT_NAMES[tower]: prepare(items[batch])})[0]

        rows = rows_that_fit(self._config, tower, ACTIVATIONS * threads_each)
        count = min(len(items), workers * math.ceil(len(items) / (workers * rows)))
        edges = [len(items) * index // count for index in range(count + 1)]
        with ThreadPoolExecutor(workers) as pool:
            batches = itertools.starmap(slice, itertools.pairwise(edges))
            return np.concatenate(list(pool.map(run, batches)))

    def _session(self, tower: Tower, threads: int) -> onnxruntime.InferenceSession:
        with self._opening:
            if (tower, threads) not in self._sessions:
                path = self._folder / f"{tower}.onnx"
                self._sessions[tower, threads] = open_session(path, threads)
            return self._sessions[tower, threads]


def open_session(path: Path, threads: int | None = None) -> onnxruntime.InferenceSession:
    for file in (path, path.with_suffix(".weights")):
        require(file.exists(), f"{file} is missing; the export is incomplete without it")
    options = onnxruntime.SessionOptions()
    # Left to itself, it takes every core of the machine, whichever this process may use.
    options.intra_op_num_threads = threads or core_count()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between calls
    options.log_severity_level = 4  # it would print each error that it raises
    with parsing(path):
        return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
