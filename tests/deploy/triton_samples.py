import io

import numpy as np
from PIL import Image


def picture(seed):
    """Encoded noise, whose size and format depend on the seed."""
    rng = np.random.default_rng(seed)
    pixels = rng.integers(256, size=(*rng.integers(20, 40, 2), 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), ("PNG", "JPEG")[seed % 2])
    return file.getvalue()
