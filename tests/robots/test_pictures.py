"""A picture file gives one frame, whichever way it comes in."""

import base64

import numpy as np
import pytest
from PIL import ExifTags, Image

from instanter.cli.files import read_picture
from instanter.errors import InputError
from instanter.robots.datasets import files as dataset_files
from instanter.robots.frames import Cameras
from instanter.serve.json_body import read_frame

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


def in_python(picture):
    return Cameras(("top",)).frames({"top": picture})[0]


def opened(path):
    with Image.open(path) as picture:
        return in_python(picture)


WAYS = {
    "Python": opened,
    "command": lambda path: read_picture(str(path)),
    "HTTP": lambda path: read_frame(base64.b64encode(path.read_bytes()).decode(), "top"),
    "data set": lambda path: dataset_files.read_picture({"bytes": path.read_bytes()}, "top"),
}
each_way = pytest.mark.parametrize("read", WAYS.values(), ids=WAYS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "caméra du haut.png"


def turned_right():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return exif


@each_way
def test_alpha_grey_and_palette_become_rgb(path, read):
    Image.fromarray(np.dstack([PIXELS, PIXELS[..., 0]])).save(path)
    np.testing.assert_array_equal(read(path), PIXELS)
    Image.fromarray(PIXELS[..., 0]).save(path)
    np.testing.assert_array_equal(read(path), PIXELS[..., [0, 0, 0]])
    indexed = Image.frombytes("P", (8, 6), bytes(range(48)))
    indexed.putpalette(PIXELS.tobytes())
    indexed.save(path, transparency=bytes(range(48)))
    np.testing.assert_array_equal(read(path), PIXELS)


@each_way
def test_a_photograph_is_turned_upright(path, read):
    Image.fromarray(PIXELS).save(path, "JPEG")
    lying = read(path)
    Image.fromarray(PIXELS).save(path, "JPEG", exif=turned_right())
    np.testing.assert_array_equal(read(path), np.rot90(lying, -1))


@each_way
def test_what_would_be_misread_is_refused(path, read):
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 200).save(path)
    with pytest.raises(InputError, match="depth map"):
        read(path)
    Image.fromarray(PIXELS).save(path, save_all=True, append_images=[Image.fromarray(~PIXELS)])
    with pytest.raises(InputError, match="2 frames"):
        read(path)


def test_a_copy_that_may_have_been_turned_is_refused(path):
    Image.fromarray(PIXELS).save(path, exif=turned_right())
    with Image.open(path) as picture, pytest.raises(InputError, match="may have been turned already"):
        in_python(picture.convert("RGB"))
