"""Training's quick decoding and resizing, against Pillow's at full size."""

import io

import numpy as np
import pytest
import skimage.data
from PIL import ExifTags, Image

from siglip_jax.data import crops
from siglip_jax.data.crops import Crop, load_training_pixels, random_crops
from siglip_jax.data.images import FILTERS, ImageSpec, load_image, load_pixels
from siglip_jax.data.pictures.jpeg import decode_plain_jpeg
from tests.data.corpus import encode, train, write_csv

PHOTO = Image.fromarray(skimage.data.chelsea())


@pytest.mark.parametrize("has_simd", [True, False])
@pytest.mark.parametrize("resample", FILTERS)
def test_a_crop_is_pillows_to_within_rounding(monkeypatch, resample, has_simd):
    if not has_simd:
        monkeypatch.setattr(crops, "simd", None)
    encoded = encode(PHOTO, "JPEG")
    decoded = Image.open(io.BytesIO(encoded))
    for numbers in random_crops(0.2, *np.random.default_rng(0).random((4, 8))).tolist():
        crop = Crop(*numbers)
        expected = decoded.resize((96, 96), FILTERS[resample], crop.box(*decoded.size))
        difference = load_training_pixels(encoded, ImageSpec(96, resample), crop) - np.int16(
            expected
        )
        assert np.abs(difference).max() <= 2
        assert abs(difference.mean()) < 0.1


def test_crops_that_touch_the_edge_and_pictures_of_one_pixel():
    rng = np.random.default_rng(0)
    for width, height in [(1, 1), (1, 37), (8, 8), (49, 3), (101, 77)]:
        encoded = encode(Image.new("RGB", (width, height), (9, 99, 199)))
        boxes = random_crops(0.01, *rng.random((2, 100)), *rng.integers(0, 2, (2, 100)))
        for crop in [Crop(), *(Crop(*box) for box in boxes.tolist())]:
            assert (load_training_pixels(encoded, ImageSpec(8), crop) == (9, 99, 199)).all()


@pytest.mark.parametrize("side", [256, 500, 1000, 2000])
def test_stripes_finer_than_the_result_turn_grey(side):
    """Sampling without a filter would leave a standard deviation of up to 90."""
    for period in (1, 1.15, 1.33):  # in pixels of the result
        if (stored_period := period * side / 112) >= 2:
            row = 127.5 + 127 * np.sin(2 * np.pi * np.arange(side) / stored_period)
            encoded = encode(
                Image.fromarray(np.uint8(row[None].repeat(side, 0))), "JPEG", quality=95
            )
            assert load_training_pixels(encoded, ImageSpec(112), Crop())[:, 2:-2].std() < 9


@pytest.mark.parametrize("min_side", [30, 70, 150, 151])
@pytest.mark.parametrize(
    ("mode", "options"),
    [("RGB", {}), ("L", {}), ("RGB", {"progressive": True}), ("RGB", {"keep_rgb": True})],
)
def test_the_short_way_through_a_jpeg_gives_the_same_pixels(mode, options, min_side):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 1
    encoded = encode(PHOTO.convert(mode), "JPEG", exif=exif, **options)
    expected = load_image(encoded, min_side=min_side)
    np.testing.assert_allclose(decode_plain_jpeg(encoded, min_side), np.int16(expected), atol=1)


def test_a_jpeg_that_needs_care_gets_it():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for encoded in (
        encode(PHOTO, "JPEG", exif=exif),
        b"\xff\xd8\xff\xe2\0\4\xff\xda"
        + encode(PHOTO, "JPEG", exif=exif)[2:],  # a thumbnail's scan
        b"\xff\xd8\xff" + encode(PHOTO, "JPEG", exif=exif)[2:],  # a fill byte
        encode(PHOTO, "JPEG", xmp=b'<x tiff:Orientation="3"/>'),
        encode(PHOTO.convert("CMYK"), "JPEG"),
        encode(PHOTO, "JPEG")[:-2],
    ):
        expected = np.int16(load_pixels(encoded, spec := ImageSpec(128)))
        np.testing.assert_allclose(load_training_pixels(encoded, spec, Crop()), expected, atol=1)


def test_a_run_from_before_format_version_4_keeps_its_pixels(tmp_path):
    encoded = encode(PHOTO, "JPEG")
    spec = write_csv(tmp_path, [(encoded, "a cat")] * 4)
    reduced = Image.open(io.BytesIO(encoded))
    reduced.draft(None, (8, 8))
    former = np.asarray(reduced.resize((8, 8), Image.Resampling.BILINEAR))
    (first,) = train(spec, 1, positions=[{"format_version": 1, "examples": 4, "streams": []}])
    (second,) = train(spec, 1, positions=[first.position])
    assert (first.pixels == former).all()
    assert (second.pixels == former).all()
    assert (train(spec, 1)[0].pixels != former).any()
