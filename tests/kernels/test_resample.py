from dataclasses import replace

import numpy as np
import pytest
import torch

from instanter.errors import HardwareError
from instanter.robots.groot.pictures import GrootPictures, SquashedPictures
from instanter.robots.letterbox import Letterbox
from instanter.robots.resizing import Resizing
from instanter.runtime import frames as frames_module
from instanter.runtime.frames import FrameUploader
from instanter.runtime.gpu_frames import TensorFrame
from tests.device import DEVICE, GPU, target

SIZE = 224 if GPU else 28
SHAPES = [(224, 224), (480, 640), (1080, 1920), (301, 97), (50, 61)] if GPU else [(28, 28), (60, 80), (71, 23), (9, 11)]
LAYOUTS = {
    "packed": lambda frame: frame,
    "channels first": lambda frame: frame.transpose(2, 0, 1).copy().transpose(1, 2, 0),
    "flipped": lambda frame: frame[::-1, :, ::-1],
    "rotated": np.rot90,
    "cropped": lambda frame: frame[1:, 2::2],
    "grey": lambda frame: np.broadcast_to(frame[..., :1], frame.shape),
}
SIDE = 256 if GPU else 16
ANY_AREA = {"least_pixels": 1, "most_pixels": 1 << 24}
GROOT = GrootPictures(
    **ANY_AREA, multiple=28 if GPU else 3, letterbox=False, short_side=SIDE, crop_fraction=0.95, bicubic="pillow"
)
SQUASHED = SquashedPictures(
    **ANY_AREA,
    multiple=4,
    letterbox=True,
    bicubic="torch",
    filter="bicubic",
    squashed=(16, 20),
    crop=(13, 17),
    size=(9, 14),
)


def check(resizing, frames, uploader=None, given=None):
    """The GPU's pictures must be the host's to the bit. Gives the shapes that came with them."""
    uploader = uploader or FrameUploader(resizing, len(frames), torch.device(DEVICE))
    pixels, shapes = resizing.packed(frames)
    uploader.upload(given or frames)
    out = torch.full((1, *pixels.shape), float("nan"), device=DEVICE)
    found = uploader.resize(target(), out)
    np.testing.assert_array_equal(out[0].cpu(), pixels)
    assert found is None or found.tolist() == [shapes.tolist()]
    return found


def noise_frame(shape):
    return np.random.default_rng(shape).integers(0, 256, (*shape, 3), np.uint8)


@pytest.mark.parametrize("letterbox", [Letterbox(SIZE), Letterbox(SIZE, "bilinear", -3.0)], ids=lambda box: box.filter)
def test_frames_of_mixed_sizes_match_the_host(letterbox, monkeypatch):
    monkeypatch.setattr(frames_module, "FRAME_BYTES", 100)  # The buffers must grow.
    assert check(letterbox, [noise_frame(shape) for shape in SHAPES]) is None


def test_any_memory_layout():
    check(Letterbox(SIZE), [view(noise_frame(SHAPES[1])) for view in LAYOUTS.values()])


def test_groot_pictures_match_the_host_in_each_of_opencvs_algorithms():
    ratios = [(1.875, 2.5), (2, 2), (4, 4), (0.75, 0.625)]
    frames = [noise_frame((int(SIDE * down), int(SIDE * across))) for down, across in ratios]
    uploader = FrameUploader(GROOT, len(frames), torch.device(DEVICE))
    assert check(GROOT, [noise_frame((36, 10))], uploader) is not None
    assert check(GROOT, frames, uploader) is not None


@pytest.mark.parametrize(
    "resizing", [replace(GROOT, letterbox=True, bicubic="torch"), SQUASHED], ids=["boxed", "squashed"]
)
def test_pictures_of_one_shape_match_the_host(resizing):
    assert check(resizing, [noise_frame((SIDE * 5 // 4, SIDE * 3 // 2 + 1)), noise_frame((9, 2))]) is None


def test_frames_on_the_device_are_read_where_they_lie():
    whole = torch.from_numpy(noise_frame(SHAPES[1])).to(DEVICE)
    planes = whole.permute(2, 0, 1).contiguous().permute(1, 2, 0)
    tensors = [planes[1:, 2::2], whole[..., :1].expand_as(whole)]
    stream = torch.cuda.current_stream() if GPU else None
    frames = [each.cpu().numpy() for each in (*tensors, whole)]
    check(Letterbox(SIZE), frames, given=[*(TensorFrame(each, stream) for each in tensors), frames[-1]])


def test_a_resizing_without_tables_is_refused():
    class Corner(Resizing):
        canvases, shape, apply = ((2, 2),), None, None

    with pytest.raises(HardwareError, match="Corner is not a TabledResizing"):
        FrameUploader(Corner(), 1, torch.device(DEVICE))
