"""Runs in the peer interpreter: transformers' tokens, logits and patch features.

Standard input gives `model`, `images` (paths), `texts`, and `options` for the processor.
"""

import json
import sys

import torch
import transformers
from PIL import Image


def answer(request):
    processor = transformers.AutoProcessor.from_pretrained(request["model"])
    # The checkpoints were published with Pillow's resize; torchvision's rounds differently.
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(
        request["model"], backend="pil"
    )
    model, loading = transformers.AutoModel.from_pretrained(
        request["model"], output_loading_info=True
    )
    assert not any(loading.values()), loading
    images = [Image.open(path).convert("RGB") for path in request["images"]]
    inputs = processor(
        images=images, text=request["texts"], return_tensors="pt", **request["options"]
    )
    with torch.inference_mode():
        output = model(**inputs)
    return {
        "transformers": transformers.__version__,
        "tokens": inputs["input_ids"].tolist(),
        "logits": output.logits_per_image.tolist(),
        "patch_features": output.vision_model_output.last_hidden_state.tolist(),
    }


if __name__ == "__main__":
    json.dump(answer(json.load(sys.stdin)), sys.stdout)
