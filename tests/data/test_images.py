import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from siglip_jax.data.crops import Crop, load_training_pixels
from siglip_jax.data.images import (
    BadImage,
    ImageSpec,
    load_image,
    load_pixels,
)
from tests.data.corpus import encode

pytestmark = pytest.mark.filterwarnings("error")

NOISE = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
# How a camera stores the upright picture, for each EXIF orientation.
STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a, 1),
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def oriented(upright, orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = Image.fromarray(STORED[orientation](upright))
    return encode(stored, kind, exif=exif, lossless=True, quality=98)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_gives_the_upright_picture(orientation, kind):
    np.testing.assert_array_equal(load_image(oriented(NOISE, orientation, kind)), NOISE)


@pytest.mark.parametrize("orientation", STORED)
def test_a_training_crop_is_of_the_upright_picture(orientation):
    y, x = np.mgrid[:200, :240]
    upright = np.stack([x, y, x // 2], axis=-1).astype(np.uint8)
    jpeg = oriented(upright, orientation, "JPEG")
    pixels = load_training_pixels(jpeg, ImageSpec(20), Crop(0.25, 0.5, 0.5, 0.4))
    expected = upright[100:180, 60:180].reshape(20, 4, 20, 6, 3).mean(axis=(1, 3))
    np.testing.assert_allclose(pixels, expected, atol=5)


@pytest.mark.parametrize(
    ("mode", "kind", "stored", "expected"),
    [
        ("CMYK", "JPEG", (0, 255, 255, 0), (255, 0, 0)),
        ("CMYK", "TIFF", (255, 0, 0, 0), (0, 255, 255)),
        ("L", "JPEG", 90, (90, 90, 90)),
        ("1", "PNG", 1, (255, 255, 255)),
        ("P", "GIF", (10, 20, 30), (10, 20, 30)),
        ("RGBA", "PNG", (0, 0, 0, 0), (255, 255, 255)),
        ("RGBA", "PNG", (255, 0, 0, 128), (255, 127, 127)),
        ("LA", "PNG", (0, 0), (255, 255, 255)),
    ],
)
def test_colour_modes(mode, kind, stored, expected):
    pixels = load_pixels(encode(Image.new(mode, (9, 7), stored), kind), ImageSpec(4))
    np.testing.assert_allclose(pixels, np.broadcast_to(expected, (4, 4, 3)), atol=1)


@pytest.mark.parametrize(("mode", "key"), [("P", 0), ("L", 0), ("I;16", 0), ("RGB", (0, 0, 0))])
def test_a_transparent_colour_is_white(mode, key):
    assert np.asarray(load_image(encode(Image.new(mode, (3, 3)), transparency=key))).min() == 255


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_a_16_bit_ramp_keeps_256_levels(kind):
    ramp = Image.fromarray((np.arange(256, dtype=np.uint16) * 257)[None])
    assert np.asarray(load_image(encode(ramp, kind)))[0, :, 1].tolist() == list(range(256))


@pytest.mark.parametrize("resample", ["bilinear", "bicubic"])
def test_evaluation_decodes_in_full_whatever_the_input(tmp_path, resample):
    jpeg = encode(Image.fromarray(np.tile(NOISE, (30, 20, 1))), "JPEG")
    (tmp_path / "a.JPG").write_bytes(jpeg)
    expected = Image.open(io.BytesIO(jpeg)).resize((16, 16), Image.Resampling[resample.upper()])
    for image in (jpeg, tmp_path / "a.JPG", str(tmp_path / "a.JPG"), Image.open(io.BytesIO(jpeg))):
        np.testing.assert_array_equal(load_pixels(image, ImageSpec(16, resample)), expected)


def test_a_reduced_jpeg_is_never_smaller_than_asked():
    jpeg = encode(Image.new("RGB", (1000, 750)), "JPEG")
    assert load_image(jpeg, min_side=224).size == (500, 375)
    assert load_image(jpeg, min_side=180).size == (250, 188)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_truncated_images_are_refused(kind):
    whole = encode(
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), "u1")), kind
    )
    with pytest.raises(BadImage, match="truncated"):
        load_training_pixels(whole[: len(whole) * 3 // 4], ImageSpec(8), Crop())


@pytest.mark.parametrize("side", [15_812, 100_000])
def test_an_enormous_image_is_refused_from_its_header(side):
    png = bytearray(encode(Image.new("L", (1, 1))))  # decoding it would report damage instead
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    with pytest.raises(BadImage, match="above 250,000,000 pixels"):
        load_image(bytes(png))


@pytest.mark.parametrize(
    ("content", "reason"), [(None, "missing"), (b"", "empty"), (b"%!PS-Adobe-3.0", "not an image")]
)
def test_errors_name_the_file(tmp_path, content, reason):
    if content is not None:
        (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(BadImage, match=rf"a\.jpg: {reason}"):
        load_image(tmp_path / "a.jpg")
