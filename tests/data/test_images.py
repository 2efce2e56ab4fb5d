"""Decoding, resizing and masks."""

from pathlib import Path

import numpy as np
import pytest
import torch
from data_fixtures import make_noise, open_spec, save_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sparsegan.data import ImageDecodeError, ImageSet, Preprocess, open_source
from sparsegan.data.masks import Masks
from sparsegan.utils.errors import DataError


@pytest.mark.parametrize(
    ("image", "suffix", "expected"),
    [
        (Image.new("L", (2, 2), 7), "png", [7, 7, 7]),
        (Image.new("RGB", (2, 2), (255, 0, 0)).convert("P"), "gif", [255, 0, 0]),
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), "png", [255, 255, 255]),
        (Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "tiff", [0, 255, 255]),
        (Image.new("I;16", (2, 2), 257 * 100), "png", [100, 100, 100]),
    ],
)
def test_decode_color_modes(image, suffix, expected):
    image.save(f"x.{suffix}")
    assert Preprocess(channels=3)(Path(f"x.{suffix}"))[:, 0, 0].tolist() == expected


def test_apply_exif_rotation_and_reject_truncation():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.effect_noise((40, 20), 50).save("x.jpg", exif=exif)
    assert Preprocess()(Path("x.jpg")).shape == (1, 40, 20)
    with pytest.raises(ImageDecodeError):
        Preprocess()(Path("x.jpg").read_bytes()[:-200])


def test_check_pixel_limit_before_decoding():
    with pytest.raises(ImageDecodeError, match="limit"):
        Preprocess()(b"P5 12000 12000 255 ")


@pytest.mark.parametrize("bits", [10, 12, 14])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_scale_declared_bit_depth(bits, suffix):
    intensities = make_noise(4, 4)
    Image.fromarray(np.rint(intensities / 255 * (2**bits - 1)).astype(np.uint16)).save(
        f"x.{suffix}"
    )
    with pytest.raises(DataError, match="--bits 12"):
        open_spec(".")
    image = ImageSet(open_spec(".", bits=bits), [0], Preprocess())[0][1]
    assert np.array_equal(image[0], intensities)
    with pytest.raises(ImageDecodeError, match="9 bits"):
        ImageSet(open_spec(".", bits=9), [0], Preprocess())[0]


def test_accept_one_dark_16_bit_image():
    Image.new("I;16", (2, 2), 257 * 3).save("a.png")
    Image.new("I;16", (2, 2), 65535).save("b.png")
    assert ImageSet(open_spec("."), [0], Preprocess())[0][1].max() == 3


def test_require_alpha_tag_on_fourth_tiff_band():
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save("alpha.tif")
    Image.new("RGBX", (2, 2), (9, 9, 9, 0)).save("infrared.tif")
    assert Preprocess()(Path("alpha.tif")).min() == 255
    with pytest.raises(ImageDecodeError, match="4 bands"):
        Preprocess()(Path("infrared.tif"))


@given(st.integers(1, 90), st.integers(1, 90), st.sampled_from([None, 0.875, 1.0]))
def test_preprocess_is_idempotent(height, width, crop):
    preprocess = Preprocess((16, 24), crop)
    resized = preprocess(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    assert resized.shape == (3, 16, 24)
    assert preprocess(resized.permute(1, 2, 0).numpy()).equal(resized)


def test_crop_masks_like_their_images():
    save_image("d/a/x.jpg", size=(16, 8))
    Path("m").mkdir()
    Image.fromarray(np.uint8([[0] * 6 + [1] * 10] * 8)).save("m/x.png")
    images = ImageSet(open_source("d"), [0], Preprocess((4, 4)))
    mask = Masks(Path("m"), images).read_mask(0, torch.Size([3, 4, 4]))
    assert mask[0].tolist() == [False, True, True, True]
    save_image("d/b/x.jpg")
    with pytest.raises(DataError, match=r"a/x\.jpg.*b/x\.jpg"):
        Masks(Path("m"), ImageSet(open_source("d"), [0, 1], Preprocess()))
