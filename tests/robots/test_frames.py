import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from instanter.errors import InputError
from instanter.robots.frames import Cameras

FRAME = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
RIG = Cameras(("top", "left", "right"), unused=("low",))


def read(value, float_range=None):
    cameras = Cameras(("top",))
    return (cameras.with_floats(float_range) if float_range else cameras).frames({"top": value})[0]


def test_frames_come_in_the_networks_order_and_unused_ones_are_ignored():
    frames = RIG.frames({"right": FRAME + 2, "low": None, "top": FRAME, "left": FRAME + 1})
    np.testing.assert_array_equal(frames, [FRAME, FRAME + 1, FRAME + 2])


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("first", [False, True])
def test_either_layout_is_read_without_a_copy(wrap, first):
    given = np.ascontiguousarray(FRAME.transpose(2, 0, 1)) if first else FRAME
    frame = read(wrap(given))
    np.testing.assert_array_equal(frame, FRAME)
    assert np.shares_memory(frame, given)


def test_pictures_are_read_and_never_ambiguous():
    np.testing.assert_array_equal(read(Image.fromarray(FRAME)), FRAME)
    np.testing.assert_array_equal(read(Image.fromarray(FRAME[:3])), FRAME[:3])


@pytest.mark.gpu
def test_a_tensor_on_the_gpu_is_read():
    np.testing.assert_array_equal(read(torch.from_numpy(FRAME).cuda().permute(2, 0, 1)), FRAME)


@pytest.mark.parametrize("bounds", [(0, 1), (-1, 1), (0, 255)])
def test_floats_of_a_declared_range_give_back_their_levels(bounds):
    floats = FRAME.astype(np.float32) / 255 * (bounds[1] - bounds[0]) + bounds[0]
    np.testing.assert_array_equal(read(floats, bounds), FRAME)
    np.testing.assert_array_equal(read(torch.from_numpy(floats).half().requires_grad_(), bounds), FRAME)
    np.testing.assert_array_equal(read(FRAME, bounds), FRAME)


def test_rounding_past_the_range_does_not_wrap_around():
    assert read(np.tile([-0.0009, 1.0009, 0.5], (4, 4, 1)), (0, 1))[0, 0].tolist() == [0, 255, 128]


@pytest.mark.parametrize("pixel", [1.1, -0.1, np.nan, np.inf])
def test_floats_outside_their_range_are_refused(pixel):
    floats = FRAME / 255
    floats[3, 4, 1] = pixel
    with pytest.raises(InputError, match="from 0 to 1"):
        read(floats, (0, 1))


@pytest.mark.parametrize("bounds", [(1, 0), (0, 1, 2), "unit", 1, (0, np.inf)])
def test_a_bad_range_is_refused(bounds):
    with pytest.raises(InputError, match="float_range"):
        RIG.with_floats(bounds)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (FRAME / 255, "float_range"),
        (FRAME.astype(np.uint16), "uint16"),
        (FRAME > 0, "bool"),
        (FRAME[..., 0], r"\[20, 30\]"),
        (FRAME[None], r"\[1, 20, 30, 3\]"),
        (np.zeros((20, 30, 4), np.uint8), r"\[20, 30, 4\]"),
        (FRAME[:3], "first or last"),
        (FRAME[:0], "empty"),
        (Image.fromarray(FRAME).convert("HSV"), "HSV"),
        (None, "NoneType"),
        ("top.png", "str"),
        ([[1], [2, 3]], "list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_frame_is_refused_by_name(value, message):
    with pytest.raises(InputError, match=f"'top'.*{message}"):
        read(value)


def test_wrong_names_are_listed_beside_the_right_ones():
    with pytest.raises(InputError, match=r"\['top', 'left', 'right'\], got \['top', 'left', 'right', 'wrist'\]"):
        RIG.frames(dict.fromkeys(["top", "left", "right", "wrist"], FRAME))
    with pytest.raises(InputError, match=r"no left, load the model with cameras=\['top', 'right'\]"):
        RIG.frames({"right": FRAME, "top": FRAME})
    with pytest.raises(InputError, match="got list"):
        RIG.frames([FRAME] * 3)


def test_fewer_cameras_keep_the_networks_order():
    fewer = RIG.only(["right", "low", "top"])
    assert fewer.used == ("top", "right")
    with pytest.raises(InputError, match="'left'"):
        fewer.frames(dict.fromkeys(RIG.used, FRAME))


@pytest.mark.parametrize("names", [[], ["low"], ["top", "top"], ["top", "wrist"], "top", [0]])
def test_a_bad_choice_of_cameras_is_refused(names):
    with pytest.raises(InputError, match="cameras"):
        RIG.only(names)


def test_processing_imports_no_torch():
    modules = "instanter.models.pi.from_lerobot, instanter.models.pi.from_recipe"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
