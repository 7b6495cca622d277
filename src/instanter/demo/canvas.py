"""Anti-aliased drawing, which Pillow lacks: shapes are drawn large and then shrunk."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, int, int]

PAPER, GRID, FAINT, INK = (27, 33, 47), (52, 61, 82), (146, 157, 181), (240, 243, 250)

_SCALE = 3


class Box(NamedTuple):
    left: float
    top: float
    width: float
    height: float


class Canvas:
    def __init__(self, width: int, height: int) -> None:
        self._image = Image.new("RGB", (width * _SCALE, height * _SCALE), PAPER)
        self._draw = ImageDraw.Draw(self._image)

    def line(self, points: Sequence[tuple[float, float]], colour: Colour, width: float = 1) -> None:
        if points:
            self._draw.line([(x * _SCALE, y * _SCALE) for x, y in points], colour, round(width * _SCALE), "curve")

    def dot(self, x: float, y: float, radius: float, colour: Colour) -> None:
        self._draw.ellipse([_SCALE * each for each in (x - radius, y - radius, x + radius, y + radius)], colour)

    def fill(self, box: Box, colour: Colour) -> None:
        corners = box.left, box.top, box.left + box.width, box.top + box.height
        self._draw.rounded_rectangle([_SCALE * each for each in corners], 4 * _SCALE, colour)

    def text(self, x: float, y: float, words: str, size: int, colour: Colour = FAINT, anchor: str = "lm") -> float:
        """Returns the width of the words. `anchor` is Pillow's."""
        self._draw.text((x * _SCALE, y * _SCALE), words, colour, _font(size), anchor)
        return _font(size).getlength(words) / _SCALE

    def finished(self) -> Image.Image:
        return self._image.reduce(_SCALE)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size * _SCALE)
