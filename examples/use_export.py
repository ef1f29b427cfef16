"""Match pictures against texts with an ONNX or StableHLO export, without siglip_jax.

    python examples/use_export.py EXPORT --images cat.jpg --texts "a cat" "a dog"

It needs numpy, pillow and tokenizers; and onnxruntime, or else jax, flatbuffers and safetensors.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from tokenizers import Tokenizer


def read_pixels(folder, paths):
    settings = json.loads((folder / "model.json").read_text())["image"]
    size, resample = settings["size"], Image.Resampling[settings["resample"].upper()]

    def read(path):
        upright = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
        on_white = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright)
        return on_white.convert("RGB").resize((size, size), resample)

    return np.stack([read(path) for path in paths])


def tokenize(folder, texts):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.encode_special_tokens = True  # "</s>" in a text is text
    return np.array([encoding.ids for encoding in tokenizer.encode_batch(texts)], np.int32)


def run_onnx(folder, tower, inputs):
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / f"{tower}.onnx")
    return session.run(None, {session.get_inputs()[0].name: inputs})[0]


def run_stablehlo(folder, tower, inputs):
    import jax
    import safetensors.numpy

    program = jax.export.deserialize(bytearray((folder / f"{tower}.stablehlo").read_bytes()))
    return program.call(safetensors.numpy.load_file(folder / f"{tower}.safetensors"), inputs)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("export", type=Path)
    parser.add_argument("--images", nargs="+", required=True)
    parser.add_argument("--texts", nargs="+", required=True)
    args = parser.parse_args()

    manifest = json.loads((args.export / "export.json").read_text())
    run = {"onnx": run_onnx, "stablehlo": run_stablehlo}[manifest["format"]]
    images = np.asarray(run(args.export, "image", read_pixels(args.export, args.images)))
    texts = np.asarray(run(args.export, "text", tokenize(args.export, args.texts)))
    logits = manifest["scale"] * (images @ texts.T) + manifest["bias"]
    results = {"logits": logits, "images": images, "texts": texts}
    print(json.dumps({name: array.tolist() for name, array in results.items()}))


if __name__ == "__main__":
    main()
