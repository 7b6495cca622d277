import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from instanter.errors import CheckpointError, InputError
from instanter.robots.groot.pictures import GrootPictures, SquashedPictures
from tests.robots.test_filters import by_opencv, by_pillow, by_torch, noise

EAGLE = {"multiple": 28, "bicubic": "pillow", "least_pixels": 4 * 28**2, "most_pixels": 4096 * 28**2}
QWEN = {"multiple": 32, "bicubic": "torch", "least_pixels": 256**2, "most_pixels": 4096**2}
N16, N17 = (GrootPictures(**each, letterbox=False, short_side=256, crop_fraction=0.95) for each in (EAGLE, QWEN))
FRAMES = [(480, 640), (256, 256), (512, 512), (768, 768), (180, 320), (301, 97), (255, 258), (2, 3)]


def square(frame):
    spare = [max(frame.shape[:2]) - side for side in frame.shape[:2]]
    return np.pad(frame, [*((each // 2, each - each // 2) for each in spare), (0, 0)])


def to_short_side(picture):
    return by_opencv(picture, tuple(round(side * (256 / min(picture.shape[:2]))) for side in picture.shape[:2]))


def scaled(picture):
    return picture.astype(np.float32) / 255 * 2 - 1


@pytest.mark.parametrize("letterbox", [False, True])
@pytest.mark.parametrize(("pictures", "bicubic"), [(N16, by_pillow), (N17, by_torch)], ids=["n16", "n17"])
def test_pictures_are_the_libraries_to_the_bit(pictures, bicubic, letterbox):
    for frame in map(noise, FRAMES):
        picture = to_short_side(square(frame) if letterbox else frame)
        height, width = (int(side * 0.95) for side in picture.shape[:2])
        top, left = (picture.shape[0] - height) // 2, (picture.shape[1] - width) // 2
        picture = to_short_side(picture[top : top + height, left : left + width])
        size = tuple(round(side / pictures.multiple) * pictures.multiple for side in picture.shape[:2])
        found = replace(pictures, letterbox=letterbox).apply(frame)
        np.testing.assert_array_equal(found, scaled(bicubic(picture, size)), str(frame.shape))


@pytest.mark.parametrize("letterbox", [False, True])
@pytest.mark.parametrize(
    ("filter", "resize", "top"),
    [("bilinear", partial(by_torch, curve="bilinear"), 4), ("bicubic", by_torch, 3)],
)
def test_squashed_pictures_are_the_libraries_to_the_bit(filter, resize, top, letterbox):
    sizes = {"squashed": (64, 60), "crop": (57, 55), "size": (50, 80)}
    pictures = SquashedPictures(**EAGLE, **sizes, filter=filter, letterbox=letterbox)
    for frame in map(noise, [(120, 161), (33, 20), (4, 90)]):
        picture = resize(square(frame) if letterbox else frame, (64, 60))[top : top + 57, 2 : 2 + 55]
        np.testing.assert_array_equal(pictures.apply(frame), scaled(by_pillow(resize(picture, (50, 80)), (56, 84))))
        assert pictures.canvases == (pictures.shape(*frame.shape[:2]),) == ((56, 84),)


def test_usual_frames_fill_their_canvas():
    assert N17.canvases == ((256, 256), (256, 352), (256, 448), (256, 640), (256, 928))
    for pictures in (N16, N17):
        assert [pictures.shape(*size) for size in [(224, 224), (480, 640), (720, 1280)]] == list(pictures.canvases[:3])
    assert N16.shape(640, 480) == (336, 252)
    assert replace(N16, letterbox=True).canvases == ((252, 252),)


def test_the_bounds_on_the_area_hold():
    assert replace(N17, short_side=128).shape(480, 640) == (224, 320)
    assert replace(N17, least_pixels=1, most_pixels=200**2).shape(480, 640) == (160, 224)


@pytest.mark.parametrize("pictures", [N16, replace(N17, short_side=100), replace(N16, most_pixels=230**2)])
def test_every_picture_fits_the_room_made_for_it(pictures):
    areas = [math.prod(each) for each in pictures.canvases]
    assert areas == sorted(set(areas))
    assert max(math.prod(pictures.shape(height, 500)) for height in range(139, 1801)) == areas[-1]
    for size in [(500, 1800), (36, 10), (100, 100)]:
        *early, last = pictures.passes(*size)
        assert last.shape == pictures.shape(*size)
        assert all(math.prod(each.shape) <= room for each, room in zip(early, pictures.intermediates, strict=True))


def test_a_narrow_frame_needs_the_letterbox():
    with pytest.raises(InputError, match=r"370x100 pixels is too narrow.*3\.6 times"):
        N17.shape(370, 100)
    assert replace(N17, letterbox=True).apply(noise((370, 100))).shape == (256, 256, 3)


def test_impossible_crops_are_refused():
    with pytest.raises(CheckpointError, match=r"256 and 1\.5"):
        replace(N17, crop_fraction=1.5)
    with pytest.raises(CheckpointError, match=r"crop within \[64, 64\]"):
        SquashedPictures(**QWEN, letterbox=False, filter="bicubic", squashed=(64, 64), crop=(65, 60), size=(64, 64))
