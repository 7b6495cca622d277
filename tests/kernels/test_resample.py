import numpy as np
import pytest
import torch

from instanter.kernels.resample import FRAME_FIELDS
from instanter.robots.letterbox import Letterbox
from instanter.runtime import frames as frames_module
from instanter.runtime.frames import FrameUploader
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


def resized(uploader, frames):
    table = np.zeros((len(frames), FRAME_FIELDS), np.int64)
    uploader.upload(frames, table)
    out = torch.full((len(frames), SIZE, SIZE, 3), float("nan"), device=DEVICE)
    uploader.resize(target(), torch.from_numpy(table).to(DEVICE), out)
    return out.cpu().numpy()


def noise_frame(shape):
    return np.random.default_rng(shape).integers(0, 256, (*shape, 3), np.uint8)


@pytest.mark.parametrize("letterbox", [Letterbox(SIZE), Letterbox(SIZE, "bilinear", -3.0)], ids=lambda box: box.filter)
def test_frames_of_mixed_sizes_match_the_host(letterbox, monkeypatch):
    monkeypatch.setattr(frames_module, "FRAME_BYTES", 100)  # The buffers must grow.
    frames = [noise_frame(shape) for shape in SHAPES]
    result = resized(FrameUploader(letterbox, len(frames), torch.device(DEVICE)), frames)
    np.testing.assert_allclose(result, [letterbox.apply(frame) for frame in frames], atol=1e-6)


def test_any_memory_layout():
    letterbox = Letterbox(SIZE)
    frames = [view(noise_frame(SHAPES[1])) for view in LAYOUTS.values()]
    result = resized(FrameUploader(letterbox, len(frames), torch.device(DEVICE)), frames)
    np.testing.assert_allclose(result, [letterbox.apply(frame.copy()) for frame in frames], atol=1e-6)
