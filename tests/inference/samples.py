"""The released models, and the inputs on which they are compared with transformers."""

from pathlib import Path

import numpy as np
from PIL import Image

SIGLIP = "google/siglip-base-patch16-224"
SIGLIP2 = "google/siglip2-base-patch16-224"
RECORDED = Path(__file__).with_name("recorded.json")

TEXTS = [
    "",
    "a red disc on colourful stripes, " * 20,
    "A Photo of TWO Cats",
    "  it's a cup_of/coffee: <B>hot</B> (50% off)!\n",
    "一只猫 и собака",
    "ΟΔΟΣ Straße İzmir",
    "बिल्ली قطة 🚀",
    "a red circle",
]


def write_pictures(folder):
    """A wide and a tall picture, with edges sharp enough to tell the resize filters apart."""
    paths = []
    for height, width in ((150, 333), (401, 260)):
        y, x = np.mgrid[:height, :width]
        pixels = np.stack([x * 5 % 256, y * 255 // height, (x + y) // 9 % 2 * 255], axis=-1)
        pixels[(x - width // 2) ** 2 + (y - height // 2) ** 2 < 60**2] = (220, 20, 20)
        paths.append(Path(folder, f"{width}x{height}.png"))
        Image.fromarray(pixels.astype(np.uint8)).save(paths[-1])
    return paths
