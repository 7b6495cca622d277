"""Fitting a camera frame into the network's square, exactly as each training stack does."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from instanter.errors import InputError

FIXED_POINT_BITS = 22
"""Pillow resamples 8-bit pictures with integer weights of this many fractional bits."""


class Taps(NamedTuple):
    """Output `i` along one axis is the sum over `j` of `weights[i, j] * input[first[i] + j]`.

    `first` is -1 in the bars. Weights past the input's end are zero.
    """

    first: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class Letterbox:
    """Scale the longer side to `size`, centre the picture between bars of value `bars`, and map 0..255 to -1..1.

    `antialiased` is Pillow's bilinear filter, which rounds to 8 bits after each axis (openpi). `bilinear` is torch's
    without antialiasing, on floats (LeRobot).
    """

    size: int = 224
    filter: Literal["antialiased", "bilinear"] = "antialiased"
    bars: float = -1.0

    def fitted(self, height: int, width: int) -> tuple[int, int]:
        """The height and width of the picture between the bars."""
        ratio = max(width / self.size, height / self.size)
        fitted = int(height / ratio), int(width / ratio)
        if 0 in fitted:
            raise InputError(f"a frame of {height}x{width} pixels is too narrow to fit into {self.size}x{self.size}")
        return fitted

    def taps(self, height: int, width: int) -> tuple[Taps, Taps]:
        """The resize as a table for the rows and one for the columns."""
        fitted_height, fitted_width = self.fitted(height, width)
        return self._axis(height, fitted_height), self._axis(width, fitted_width)

    def apply(self, frame: np.ndarray) -> np.ndarray:
        """uint8 [height, width, 3] to float32 [size, size, 3]."""
        height, width = self.fitted(*frame.shape[:2])
        if (height, width) == frame.shape[:2]:
            picture = frame
        elif self.filter == "antialiased":
            # Width first, as in the Pillow 11 that openpi pins. In one call, Pillow 13 begins a tall frame with its
            # height, and the rounding between the passes then differs by a level.
            narrowed = Image.fromarray(frame).resize((width, len(frame)), Image.Resampling.BILINEAR)
            picture = np.asarray(narrowed.resize((width, height), Image.Resampling.BILINEAR))
        else:
            picture = _blend(
                _blend(frame, _two_taps(frame.shape[0], height)).swapaxes(0, 1), _two_taps(frame.shape[1], width)
            )
            picture = picture.swapaxes(0, 1)
        top, left = (self.size - height) // 2, (self.size - width) // 2
        pixels = np.full((self.size, self.size, 3), self.bars, np.float32)
        pixels[top : top + height, left : left + width] = picture.astype(np.float32) / 255 * 2 - 1
        return pixels

    def _axis(self, source: int, target: int) -> Taps:
        first, weights = (_triangle_taps if self.filter == "antialiased" else _two_taps)(source, target)
        before = (self.size - target) // 2
        bars = (before, self.size - target - before)
        return Taps(np.pad(first, bars, constant_values=-1).astype(np.int32), np.pad(weights, (bars, (0, 0))))


def _triangle_taps(source: int, target: int) -> Taps:
    """A triangle as wide as the reduction, with int32 fixed-point weights."""
    scale = source / target
    radius = max(scale, 1.0)
    centres = (np.arange(target) + 0.5) * scale
    first = np.maximum((centres - radius + 0.5).astype(np.int64), 0)
    end = np.minimum((centres + radius + 0.5).astype(np.int64), source)
    index = first[:, None] + np.arange((end - first).max())
    weights = np.maximum(1 - np.abs((index - centres[:, None] + 0.5) * (1 / radius)), 0) * (index < end[:, None])
    weights /= weights.cumsum(1)[:, -1:]
    return Taps(first, (weights * (1 << FIXED_POINT_BITS) + 0.5).astype(np.int32))


def _two_taps(source: int, target: int) -> Taps:
    """The two nearest pixels, with float32 weights. Positions are float32, as in torch."""
    scale = np.float32(source) / np.float32(target)
    positions = np.maximum(float(scale) * (np.arange(target) + 0.5) - 0.5, 0).astype(np.float32)
    first = np.minimum(positions.astype(np.int64), source - 1)
    second = np.where(first < source - 1, positions - first, 0).astype(np.float32)
    return Taps(first, np.stack([1 - second, second], 1))


def _blend(picture: np.ndarray, taps: Taps) -> np.ndarray:
    near, far = picture[taps.first], picture[np.minimum(taps.first + 1, len(picture) - 1)]
    return near * taps.weights[:, 0, None, None] + far * taps.weights[:, 1, None, None]
