"""Inference in float32 beside transformers, from JPEG files and strings.

    python benchmarks/inference.py [--model NAME] [--peer-python .venv-peers/bin/python]

Both libraries stay loaded, each in its own process, and take turns, so a change in the
machine's speed touches both. `classify` is timed from process start to answer, after one
untimed run of each that fills the page cache and our compilation cache.
"""

import argparse
import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

LABELS = ["a photo of a cat", "a photo of a dog", "a photo of a car", "a photo of a tree"]
PAUSE = 0.3  # seconds, for the other library's threads to stop spinning

Embedders = dict[str, Callable[[list[str]], np.ndarray]]


def load_ours(name: str) -> Embedders:
    import siglip_jax

    model = siglip_jax.load(name)
    return {"images": model.embed_images, "texts": model.embed_texts}


def load_transformers(name: str) -> Embedders:
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).to(device)
    processor = transformers.AutoProcessor.from_pretrained(name)
    length = model.config.text_config.max_position_embeddings

    @torch.inference_mode()
    def embed(tower: torch.nn.Module, **inputs: object) -> np.ndarray:
        pooled = tower(**processor(**inputs, return_tensors="pt").to(device)).pooler_output
        return torch.nn.functional.normalize(pooled).cpu().numpy()

    return {
        "images": lambda paths: embed(model.vision_model, images=[Image.open(p) for p in paths]),
        "texts": lambda texts: embed(
            model.text_model, text=texts, padding="max_length", max_length=length, truncation=True
        ),
    }


LOADERS = {"ours": load_ours, "transformers": load_transformers}


def serve(library: str, name: str) -> None:
    """Answer each request on standard input with its seconds and its first embedding."""
    embedders = LOADERS[library](name)
    for line in sys.stdin:
        kind, items = json.loads(line)
        start = time.perf_counter()
        embeddings = embedders[kind](items)
        print(json.dumps([time.perf_counter() - start, embeddings[0].tolist()]), flush=True)


def classify_with_transformers(name: str, image: str) -> None:
    embedders = load_transformers(name)
    print(embedders["images"]([image]) @ embedders["texts"](LABELS).T)


@contextlib.contextmanager
def worker(python: str, library: str, name: str) -> Iterator[Callable]:
    command = [python, __file__, "--model", name, "--serve", library]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:

        def ask(kind: str, items: list[str]) -> list:
            print(json.dumps([kind, items]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


def write_photos(folder: str, count: int) -> list[str]:
    """Smooth 640 × 480 JPEGs, the usual size in COCO."""
    rng = np.random.default_rng(0)
    paths = [str(Path(folder, f"{index}.jpg")) for index in range(count)]
    for path in paths:
        coarse = Image.fromarray(rng.integers(256, size=(48, 64, 3), dtype=np.uint8))
        coarse.resize((640, 480), Image.Resampling.BICUBIC).save(path, quality=90)
    return paths


def time_process(command: list[str]) -> list[float]:
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return [time.perf_counter() - start]


def compare(task: str, runs: list[Callable[[], list]], repeats: int) -> None:
    """Print a table row. `runs` are ours and theirs; each returns its seconds first."""
    seconds: list[list[float]] = [[], []]
    for _ in range(repeats):
        for run, taken in zip(runs, seconds, strict=True):
            time.sleep(PAUSE)
            taken.append(run()[0])
    ours, theirs = (statistics.median(taken) for taken in seconds)
    cells = [f"{statistics.median(t):.3f} ({min(t):.3f}–{max(t):.3f})" for t in seconds]
    print(f"| {task} | {' | '.join(cells)} | {theirs / ours:.2f}× |", flush=True)


def benchmark(args: argparse.Namespace, photos: list[str]) -> None:
    print(f"{args.model}, float32; seconds, median (range) of {args.repeats}\n")
    print("| task | siglip_jax | transformers | speed-up |\n|---|---|---|---|", flush=True)
    texts = [f"a photo of {index} cats asleep on a sofa" for index in range(len(photos))]
    with (
        worker(sys.executable, "ours", args.model) as ours,
        worker(args.peer_python, "transformers", args.model) as theirs,
    ):
        for kind, items in (("images", photos), ("texts", texts)):
            for size in args.batch_sizes:
                runs = [functools.partial(ask, kind, items[:size]) for ask in (ours, theirs)]
                if (cosine := np.dot(*(run()[1] for run in runs))) < 0.999:  # also the warm-up
                    sys.exit(f"the libraries disagree on {kind}: cosine {cosine:.4f}")
                compare(f"{kind}, batch {size}", runs, args.repeats)

    commands = [
        [
            sys.executable,
            "-m",
            "siglip_jax",
            "classify",
            args.model,
            photos[0],
            "--labels",
            *LABELS,
        ],
        [args.peer_python, __file__, "--model", args.model, "--classify", photos[0]],
    ]
    runs = [functools.partial(time_process, command) for command in commands]
    for run in runs:
        run()
    compare("classify, from process start", runs, args.repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="google/siglip-base-patch16-224")
    parser.add_argument("--peer-python", default=".venv-peers/bin/python")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--serve", choices=LOADERS, help=argparse.SUPPRESS)
    parser.add_argument("--classify", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve(args.serve, args.model)
    elif args.classify:
        classify_with_transformers(args.model, args.classify)
    else:
        from siglip_jax.checkpoints.formats import read_model

        read_model(args.model)  # downloads it, so that neither side has to use the network
        os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        with tempfile.TemporaryDirectory() as folder:
            benchmark(args, write_photos(folder, max(args.batch_sizes)))


if __name__ == "__main__":
    main()
