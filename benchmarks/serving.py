"""Triton with 16 concurrent clients, beside one call of the library on the same export.

    python benchmarks/serving.py [--repository DIR | --model NAME] [--images 160] [--rounds 3]

Both sides get the same JPEGs as bytes, and take turns. The clients run on the server's cores, and
send a bad request before every fourth good one. Only good images count, and the clock runs until
the last is answered. Every answer is compared with the library's.
"""

import argparse
import contextlib
import functools
import io
import queue
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image
from tables import figure, header, row, spread, targets
from timing import PAUSE, run_quietly, speed_up, times_in_turn
from tritonclient.grpc import InferenceServerClient, InferInput, InferRequestedOutput
from tritonclient.utils import InferenceServerException

import siglip_jax
from siglip_jax.deploy.triton.background import running_server

CLIENTS = 16
REQUEST_SIZES = (1, 4)


def photos(count):
    """Smooth 640 × 480 JPEGs, the usual size in COCO."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        coarse = Image.fromarray(rng.integers(256, size=(48, 64, 3), dtype=np.uint8))
        photo = coarse.resize((640, 480), Image.Resampling.BICUBIC)
        photo.save(file := io.BytesIO(), "JPEG", quality=90)
        yield file.getvalue()


def embed(client, images):
    tensor = InferInput("images", [1, len(images)], "BYTES")
    tensor.set_data_from_numpy(np.array([images], object))
    result = client.infer("siglip", [tensor], outputs=[InferRequestedOutput("image_embeddings")])
    return result.as_numpy("image_embeddings")[0]


def is_refused(client, images):
    try:
        embed(client, images)
    except InferenceServerException as error:
        return error.status() == "StatusCode.INVALID_ARGUMENT"
    return False


def embed_concurrently(clients, images, size):
    """Each client has one request of `size` images open at a time."""
    idle = queue.SimpleQueue()
    for client in clients:
        idle.put(client)

    def call(start):
        client = idle.get()
        try:
            if start // size % 4 == 0 and not is_refused(client, [images[start][:1000]]):
                sys.exit("a truncated image was not refused")
            return embed(client, images[start : start + size])
        finally:
            idle.put(client)

    with ThreadPoolExecutor(len(clients)) as pool:
        return np.concatenate(list(pool.map(call, range(0, len(images), size))))


def benchmark(repository, clients, images, rounds):
    model = siglip_jax.load(Path(repository, "siglip/1/export"))
    sides = [model.embed_images]
    sides += [functools.partial(embed_concurrently, clients, size=n) for n in REQUEST_SIZES]
    for side in sides:
        side(images[:CLIENTS])
    results = []
    calls = [lambda side=side: results.append(side(images)) for side in sides]
    library, *served = times_in_turn(calls, rounds, PAUSE)

    def rate(times):
        return spread([len(images) / seconds for seconds in times])

    print(f"{model.manifest.precision}; {len(images)} images; median (range) of {rounds} rounds")
    header("Caller", "Images/s", "Of the library's")
    row("the library, in one call", rate(library), "")
    goals = []
    for size, times in zip(REQUEST_SIZES, served, strict=True):
        share = 100 * speed_up(times, library)
        row(f"{CLIENTS} clients, {size} in a request", rate(times), f"{figure(share)}%")
        goals.append((f"Triton's throughput at {size} in a request, %", share, "≥", 85))
    difference = np.abs(np.array(results) - results[0]).max()
    return targets(*goals, ("Largest difference from the library", difference, "≤", 1e-4))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="google/siglip-base-patch16-224")
    parser.add_argument("--repository", help="from `siglip export --format triton`, to use instead")
    parser.add_argument("--images", type=int, default=160)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        if (repository := args.repository) is None:
            repository = stack.enter_context(tempfile.TemporaryDirectory())
            export = ["export", args.model, "--format", "triton", "--out", repository]
            run_quietly(sys.executable, "-m", "siglip_jax", *export)
        server = stack.enter_context(running_server(repository))
        clients = [stack.enter_context(InferenceServerClient(server.grpc)) for _ in range(CLIENTS)]
        return benchmark(repository, clients, list(photos(args.images)), args.rounds)


if __name__ == "__main__":
    sys.exit(main())
