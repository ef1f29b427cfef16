"""Record transformers' answers for the ordinary suite: `python -m tests.parity.record`."""

import json
import tempfile

import numpy as np

from tests.checkpoints import backbones
from tests.inference.samples import RECORDED, RECORDED_PART, SIGLIP, SIGLIP2, TEXTS, write_pictures
from tests.parity.peer import ask_about_backbones, ask_about_released

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        pictures = write_pictures(folder)
        answers = {name: ask_about_released(name, pictures, TEXTS) for name in (SIGLIP, SIGLIP2)}
    for answer in answers.values():
        answer["patch_features"] = np.round(answer["patch_features"], 7)[RECORDED_PART].tolist()
    RECORDED.write_text(json.dumps(answers, separators=(",", ":")) + "\n")

    features = {
        name: np.round(values, 7)[:, :: backbones.RECORDED_EVERY].tolist()
        for name, values in ask_about_backbones(backbones.IMAGE_MODELS).items()
    }
    backbones.RECORDED.write_text(json.dumps(features, separators=(",", ":")) + "\n")
