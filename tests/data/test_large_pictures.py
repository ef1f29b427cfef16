"""Pictures of more pixels than can be held once for each decoding thread."""

import io
import subprocess
import sys

import numpy as np
import psutil
import pytest
from PIL import Image

from siglip_jax.data.crops import Crop, load_training_pixels
from siglip_jax.data.images import ImageSpec, load_image, load_pixels
from siglip_jax.data.pictures import decoding
from siglip_jax.workers.job import Job
from tests.data.corpus import encode
from tests.data.test_images import oriented

pytestmark = pytest.mark.filterwarnings("error")

PHONE = 16_320, 12_240
Y, X = np.mgrid[:200, :240]
UPRIGHT = np.stack([X, Y, X // 2], axis=-1).astype(np.uint8)

MEASURE = """
import re, sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from siglip_jax.data.images import ImageSpec, load_pixels

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) // 1024

before = peak()
with ThreadPoolExecutor(8) as pool:
    for pixels in pool.map(lambda path: load_pixels(path, ImageSpec(2)), sys.argv[1:]):
        assert pixels[0].min() > 200 and pixels[1].max() < 55, pixels
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_200_megapixels_in_several_threads(tmp_path):
    photo = Image.new("L", PHONE)
    photo.paste(255, (0, 0, PHONE[0], PHONE[1] // 2))
    photo.save(jpeg := tmp_path / "a.jpg")
    photo.paste(0, (0, 0, PHONE[0], PHONE[1] // 2))  # upside down
    photo.paste(255, (0, PHONE[1] // 2, *PHONE))
    photo.save(tiff := tmp_path / "a.tif", compression="packbits", tiffinfo={274: 3})
    command = [sys.executable, "-W", "error", "-c", MEASURE, jpeg, *[tiff] * 5]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stderr == ""
    assert int(result.stdout) < 750  # MiB. Each takes 191 in grey, and twice that to turn.


@pytest.mark.skipif(sys.platform != "linux", reason="it is about glibc")
def test_a_worker_does_not_keep_the_memory_of_a_large_picture():
    def kept(encoded):
        before = psutil.Process().memory_info().rss
        load_pixels(encoded, ImageSpec(2))
        return psutil.Process().memory_info().rss - before

    with Job(encode(Image.new("1", PHONE), "PNG"), workers=1) as calls:
        assert calls.submit(kept).result() < 100e6  # It takes 200 MB.


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "GIF"])
def test_pillows_limit_holds_for_the_program_but_not_here(kind, monkeypatch):
    encoded = encode(Image.fromarray(UPRIGHT), kind)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert load_image(encoded).size == (240, 200)
    with pytest.raises(Image.DecompressionBombError):
        Image.open(io.BytesIO(encoded))


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(decoding, "LARGE", 10_000)
    monkeypatch.setattr(decoding, "STRIP", 3000)


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_a_large_picture_is_shrunk_and_upright(kind, orientation):
    encoded, spec = oriented(UPRIGHT, orientation, kind), ImageSpec(20)
    assert load_image(encoded).size == (120, 100)
    expected = load_pixels(UPRIGHT, spec)
    np.testing.assert_allclose(load_pixels(encoded, spec), expected, atol=4)
    np.testing.assert_allclose(load_training_pixels(encoded, spec, Crop()), expected, atol=5)


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize(
    ("mode", "kind"),
    [(mode, kind) for mode in ("1", "P", "RGBA", "I;16") for kind in ("PNG", "TIFF")]
    + [("F", "TIFF"), ("P", "GIF"), ("P", "BMP"), ("RGB", "PPM"), ("RGB", "AVIF")],
)
def test_a_large_picture_of_any_mode(mode, kind):
    picture = Image.fromarray((X * 17).astype(np.uint16) if mode in ("I;16", "F") else UPRIGHT)
    picture = picture.convert(mode)
    if mode == "RGBA":
        picture.putalpha(Image.fromarray(Y.astype(np.uint8)))
    encoded = encode(picture, kind)
    whole = load_image(Image.open(io.BytesIO(encoded)))
    np.testing.assert_allclose(load_image(encoded), whole.reduce(2), atol=1)
