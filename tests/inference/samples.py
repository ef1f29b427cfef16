"""The released models, and the inputs on which they are compared with transformers."""

from pathlib import Path

import numpy as np
from PIL import Image

SIGLIP = "google/siglip-base-patch16-224"
SIGLIP2 = "google/siglip2-base-patch16-224"
RECORDED = Path(__file__).with_name("recorded.json")
RECORDED_PART = np.s_[:, ::13, ::64]  # of the patch features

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


def assert_same_patch_features(ours, theirs):
    """A few are sensitive to float32's rounding: transformers' own are 8e-4 from its float64's."""
    errors = np.abs(ours - np.asarray(theirs))
    print(f"patch features differ by {errors.mean():.1e} on average, at most {errors.max():.1e}")
    assert errors.mean() < 2e-5
    assert np.mean(errors < 1e-4) > 0.99
    assert errors.max() < 2e-3
