"""Inference beside transformers' float32, from JPEG files and strings.

    python benchmarks/inference.py [--model NAME] [--exports DIR]

The model, each of its exports and transformers stay loaded in processes of their own, and take
turns, so a change in the machine's speed touches all. `classify` is timed from process start to
answer, after one untimed run of each that fills the page cache and our compilation cache.
"""

import argparse
import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image
from ready_exports import add_export_options, ready_exports
from tables import header, row, spread, targets
from timing import (
    PAUSE,
    PEER_PYTHON,
    run_quietly,
    serve,
    speed_up,
    times_in_turn,
    use_huge_pages,
    worker,
)

LABELS = ["a photo of a cat", "a photo of a dog", "a photo of a car", "a photo of a tree"]
CLASSIFY = "classify, from process start"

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


def serve_embeddings(library: str, name: str) -> None:
    """Answer each request with its first embedding."""
    embedders = LOADERS[library](name)
    serve(lambda kind, items: embedders[kind](items)[0].tolist())


def classify_with_transformers(name: str, image: str) -> None:
    embedders = load_transformers(name)
    print(embedders["images"]([image]) @ embedders["texts"](LABELS).T)


def write_photos(folder: str, count: int) -> list[str]:
    """Smooth 640 × 480 JPEGs, the usual size in COCO."""
    rng = np.random.default_rng(0)
    paths = [str(Path(folder, f"{index}.jpg")) for index in range(count)]
    for path in paths:
        coarse = Image.fromarray(rng.integers(256, size=(48, 64, 3), dtype=np.uint8))
        coarse.resize((640, 480), Image.Resampling.BICUBIC).save(path, quality=90)
    return paths


def compare(task: str, calls: dict[str, Callable], repeats: int) -> dict[str, float]:
    """Prints a table row, and returns the speed-ups over transformers."""
    times = dict(zip(calls, times_in_turn(list(calls.values()), repeats, PAUSE), strict=True))
    theirs = times.pop("transformers")
    gains = {name: speed_up(ours, theirs) for name, ours in times.items()}
    row(task, spread(theirs), *(f"{spread(times[name])}, {gains[name]:.2f}×" for name in times))
    return gains


def time_embedding(args: argparse.Namespace, models: dict, photos: list[str]) -> dict:
    texts = [f"a photo of {index} cats asleep on a sofa" for index in range(len(photos))]
    commands = {
        "transformers": (args.peer_python, __file__, "--serve=transformers", "--model", args.model),
        **{n: (sys.executable, __file__, "--serve=ours", "--model", m) for n, m in models.items()},
    }
    gains = {}
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(worker(*line)) for name, line in commands.items()}
        for kind, items in (("images", photos), ("texts", texts)):
            for size in args.batch_sizes:
                calls = {
                    n: functools.partial(ask, kind, items[:size]) for n, ask in workers.items()
                }
                firsts = {name: call() for name, call in calls.items()}  # also the warm-up
                for name, first in firsts.items():
                    cosine = np.dot(first, firsts["transformers"])
                    if not cosine >= (0.99 if "int8" in name else 0.999):
                        sys.exit(f"{name} and transformers disagree on {kind}: cosine {cosine:.4f}")
                gains[kind, size] = compare(f"{kind}, batch {size}", calls, args.repeats)
    return gains


def time_classify(args: argparse.Namespace, models: dict, photo: str) -> dict[str, float]:
    ours = sys.executable, "-m", "siglip_jax", "classify"
    commands = {
        "transformers": (args.peer_python, __file__, "--model", args.model, "--classify", photo),
        **{name: (*ours, model, photo, "--labels", *LABELS) for name, model in models.items()},
    }
    calls = {name: functools.partial(run_quietly, *command) for name, command in commands.items()}
    for call in calls.values():
        call()
    return compare(CLASSIFY, calls, args.repeats)


def benchmark(args: argparse.Namespace, models: dict, photos: list[str]) -> int:
    print(
        f"`{args.model}`, from 640 × 480 JPEG files and from strings: seconds as the median "
        f"(range) of {args.repeats}, and the speed-up over transformers in float32."
    )
    header("Task", "transformers", *models)
    gains = time_embedding(args, models, photos)
    classify = time_classify(args, models, photos[0])
    largest = max(args.batch_sizes)
    int8 = gains["images", largest]["onnx-int8"]
    return targets(
        *(
            (f"Speed-up of float32 {kind}, batch {size}", gain["siglip_jax"], "≥", 1.1)
            for (kind, size), gain in gains.items()
        ),
        (f"Speed-up of {CLASSIFY}", classify["siglip_jax"], "≥", 1),
        (f"Speed-up of int8 images, batch {largest}", int8, "≥", 2),
    )


def main() -> int | None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_export_options(parser)
    parser.add_argument("--peer-python", default=PEER_PYTHON)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--serve", choices=LOADERS, help=argparse.SUPPRESS)
    parser.add_argument("--classify", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve_embeddings(args.serve, args.model)
    if args.classify:
        return classify_with_transformers(args.model, args.classify)

    from siglip_jax.checkpoints.formats import read_model

    # Each side downloads the files that it needs, so that neither uses the network when timed.
    read_model(args.model)
    run_quietly(args.peer_python, __file__, "--serve=transformers", "--model", args.model)
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    use_huge_pages()
    with ready_exports(args) as exports, tempfile.TemporaryDirectory() as folder:
        photos = write_photos(folder, max(args.batch_sizes))
        return benchmark(args, {"siglip_jax": args.model, **exports}, photos)


if __name__ == "__main__":
    sys.exit(main())
