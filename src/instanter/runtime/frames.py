"""Moving camera frames to the GPU as they lie in memory, and describing them to the resize kernel."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from instanter.kernels.resample import resample
from instanter.kernels.target import Target
from instanter.robots.letterbox import FIXED_POINT_BITS, Letterbox

FRAME_BYTES = 1080 * 1920 * 3
"""The room made at load for each camera. Larger frames make the buffers grow, once."""


class FrameUploader:
    def __init__(self, letterbox: Letterbox, cameras: int, device: torch.device) -> None:
        self._letterbox, self._device = letterbox, device
        self._taps = lru_cache(maxsize=64)(partial(_upload_taps, letterbox, device))
        self._in_use: list[list[Tensor]] = []
        self._allocate(cameras * FRAME_BYTES)

    def upload(self, frames: Sequence[np.ndarray], table: np.ndarray) -> None:
        """Queue the copies on the current stream, and fill a row of `table` for each frame.

        The GPU must have finished with the previous upload.
        """
        needed = sum(frame.size for frame in frames)
        if needed > len(self._staging):
            self._allocate(needed)
        self._in_use = [self._taps(*frame.shape[:2]) for frame in frames]
        start = 0
        for row, frame, (row_taps, column_taps) in zip(table, frames, self._in_use, strict=False):
            end = start + frame.size
            staged = _copy_in_memory_order(frame, self._staging[start:end])
            self._frames[start:end].copy_(self._pinned[start:end], non_blocking=True)
            address = self._frames.data_ptr() + staged.ctypes.data - self._pinned.data_ptr()
            taps = (row_taps.data_ptr(), row_taps.shape[1] - 1, column_taps.data_ptr(), column_taps.shape[1] - 1)
            row[:] = (address, *staged.strides, *taps)
            start = end

    def resize(self, target: Target, table: Tensor, out: Tensor) -> None:
        """Letterbox the frames that the device's copy of `table` describes into `out` [..., size, size, 3]."""
        bits = FIXED_POINT_BITS if self._letterbox.filter == "antialiased" else 0
        resample(target, table, out, bars=self._letterbox.bars, bits=bits)

    def _allocate(self, size: int) -> None:
        self._pinned = torch.empty(size, dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        self._staging, self._frames = self._pinned.numpy(), torch.empty(size, dtype=torch.uint8, device=self._device)


def _upload_taps(letterbox: Letterbox, device: torch.device, height: int, width: int) -> list[Tensor]:
    tables = [np.column_stack([taps.first, taps.weights.view(np.int32)]) for taps in letterbox.taps(height, width)]
    return [torch.from_numpy(table).to(device) for table in tables]


def _copy_in_memory_order(frame: np.ndarray, room: np.ndarray) -> np.ndarray:
    """A copy of `frame` in `room`. Channels-first and BGR-flipped views stay so, since reordering is slow."""
    if frame.flags.c_contiguous:
        staged = room.reshape(frame.shape)
    else:
        order = np.argsort([-abs(stride) for stride in frame.strides], kind="stable")
        flips = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in frame.strides)
        staged = room.reshape([frame.shape[axis] for axis in order]).transpose(np.argsort(order))[flips]
    np.copyto(staged, frame)
    return staged
