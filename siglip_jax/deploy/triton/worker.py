"""The process behind one of Triton's instances. `relay.Worker` starts it."""

import contextlib
import json
import os
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from siglip_jax.checkpoints.exports import Manifest
from siglip_jax.checkpoints.files import check_version
from siglip_jax.deploy.triton import orphans, relay
from siglip_jax.deploy.triton.service import COUNTERS, Service
from siglip_jax.deploy.triton.settings import Settings
from siglip_jax.errors import UserError, require
from siglip_jax.inference import load
from siglip_jax.storage import Path
from siglip_jax.workers.cores import core_count


def serve(pipe: Connection) -> None:
    with pipe, contextlib.suppress(EOFError, ConnectionError):  # Triton has gone
        try:
            service = _start(relay.receive(pipe))
        except UserError as error:
            relay.send(pipe, {"error": str(error)})
            return
        relay.send(pipe, {"counters": COUNTERS})
        while True:
            relay.send_answers(pipe, *service.answer(relay.receive_requests(pipe)))


def _start(handshake: dict[str, Any]) -> Service:
    folder = Path(handshake["folder"])
    check_version(folder, handshake, relay.FORMAT_VERSION)
    args, export = handshake["args"], folder / "export"
    config = json.loads(args["model_config"])
    settings = Settings.of(config)
    threads = settings.threads or threads_each(config, core_count())
    is_onnx = Manifest.load(export).format == "onnx"
    on_gpu = args["model_instance_kind"] == "GPU"
    require(not (is_onnx and on_gpu), "this repository runs on the CPU; export it again with --gpu")
    os.environ["RAYON_NUM_THREADS"] = str(threads)  # the tokenizer's
    if on_gpu:
        os.environ.update(gpu_environment(int(args["model_instance_device_id"])))
    model = load(export, threads=threads if is_onnx else None)
    # Both towers are open, and known to work, before Triton says that it is ready.
    model.embed_pixels(model.spec.config.image.example()[np.newaxis])
    model.embed_texts([""])
    return Service(model, settings, threads)


def threads_each(config: dict[str, Any], cores: int) -> int:
    """A group's count is for each of its GPUs."""
    groups = config["instance_group"]
    return max(1, cores // sum(group["count"] * max(1, len(group["gpus"])) for group in groups))


def gpu_environment(device: int) -> dict[str, str]:
    """For JAX to use that one of Triton's GPUs, beside other instances, and never the CPU."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {
        "CUDA_VISIBLE_DEVICES": visible.split(",")[device] if visible else str(device),
        "JAX_PLATFORMS": "cuda",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


if __name__ == "__main__":
    if server := os.environ.get(orphans.SERVER_PID):
        threading.Thread(target=orphans.end_with, args=[int(server)], daemon=True).start()
    serve(Connection(int(sys.argv[1])))
