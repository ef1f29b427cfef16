"""Asking transformers, which lives in an interpreter of its own."""

import json
import subprocess
from pathlib import Path

from tests.checkpoints.backbones import BERT, pixels
from tests.inference.samples import TEXTS

PEER_PYTHON = Path(__file__).parents[2] / ".venv-peers/bin/python"


def ask_transformers(model, images, texts, **options):
    request = {
        "model": str(model),
        "images": [str(image) for image in images],
        "texts": texts,
        "options": options,
    }
    return _ask("run_transformers.py", request)


def ask_about_backbones(image_models):
    request = {"images": image_models, "pixels": pixels().tolist(), "bert": BERT, "texts": TEXTS}
    return _ask("run_backbones.py", request)


def _ask(script, request):
    command = [PEER_PYTHON, Path(__file__).with_name(script)]
    reply = subprocess.run(
        command, input=json.dumps(request), stdout=subprocess.PIPE, text=True, check=True
    )
    return json.loads(reply.stdout)


def ask_about_released(model, images, texts, length=64):
    """With what transformers leaves to its caller: lower-casing, padding and truncation."""
    lowered = [text.lower() for text in texts]
    options = {"padding": "max_length", "max_length": length, "truncation": True}
    return ask_transformers(model, images, lowered, **options)
