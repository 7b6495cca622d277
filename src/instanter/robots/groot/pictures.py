"""GR00T's pictures: perhaps a letterbox, a resize, a centre crop, a second resize, and the language model's own."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal

from instanter.errors import CheckpointError, InputError
from instanter.robots.filters import antialiased, area
from instanter.robots.passes import Pass, TabledResizing
from instanter.robots.resizing import Shape

ASPECTS = (1, 4 / 3, 16 / 9, 5 / 2, 3.6)
"""The frames that have a canvas of their own. The last takes two 16:9 views side by side."""


@dataclass(frozen=True, kw_only=True)
class _ThreePasses(TabledResizing):
    multiple: int
    """The pixels along one side of a token."""
    letterbox: bool
    """Whether a frame is first made square with black bars."""
    bicubic: Literal["pillow", "torch"]
    """The library with which the language model's processor resizes to a `multiple`."""
    least_pixels: int
    most_pixels: int

    def _first(self, resize: Callable[[Shape, Shape], Pass], height: int, width: int, target: Shape) -> Pass:
        if not self.letterbox:
            return resize((height, width), target)
        side = max(height, width)
        rows, columns, arithmetic = resize((side, side), target)
        return Pass(rows.within(height, (side - height) // 2), columns.within(width, (side - width) // 2), arithmetic)

    def _last(self, source: Shape) -> Pass:
        return antialiased(source, self._in_tokens(source), "bicubic", self.bicubic)

    def _in_tokens(self, shape: Shape) -> Shape:
        """The nearest multiples, unless their area is out of bounds."""
        multiple, pixels = self.multiple, math.prod(shape)
        tokens = [max(round(side / multiple), 1) for side in shape]
        if math.prod(tokens) * multiple**2 > self.most_pixels:
            tokens = [max(math.floor(side / math.sqrt(pixels / self.most_pixels) / multiple), 1) for side in shape]
        elif math.prod(tokens) * multiple**2 < self.least_pixels:
            tokens = [math.ceil(side * math.sqrt(self.least_pixels / pixels) / multiple) for side in shape]
        return tokens[0] * multiple, tokens[1] * multiple


@dataclass(frozen=True, kw_only=True)
class GrootPictures(_ThreePasses):
    """The path through albumentations, which keeps a frame's aspect ratio. Both resizes are OpenCV's `INTER_AREA`."""

    short_side: int
    crop_fraction: float
    """The share of each side that the crop keeps, rounded down."""

    def __post_init__(self) -> None:
        if self.short_side < 1 or not 0 < self.crop_fraction <= 1:
            raise CheckpointError(
                "expected a positive shortest edge and a crop fraction above 0 and up to 1, "
                f"got {self.short_side} and {self.crop_fraction}"
            )

    @cached_property
    def canvases(self) -> tuple[Shape, ...]:
        def picture(long_side: int) -> Shape:
            return self._in_tokens(self._scaled(self._cropped((self.short_side, long_side))))

        usual = [picture(min(round(self.short_side * aspect), self._longest)) for aspect in ASPECTS]
        # Where a bound on the area applies, the widest picture need not be the largest.
        largest = max(map(picture, range(self.short_side, self._longest + 1)), key=math.prod)
        by_area = {math.prod(shape): shape for shape in (largest, *reversed(usual))}
        return tuple(by_area[pixels] for pixels in sorted(by_area))

    @property
    def shapes_vary(self) -> bool:
        return not self.letterbox

    @property
    def intermediates(self) -> tuple[int, ...]:
        crop = self._cropped((self.short_side, self._longest))
        return math.prod(crop), math.prod(self._scaled(crop))

    def shape(self, height: int, width: int) -> Shape:
        return self._in_tokens(self._scaled(self._cropped(self._fitted(height, width))))

    def passes(self, height: int, width: int) -> tuple[Pass, ...]:
        fitted = self._fitted(height, width)
        crop = self._cropped(fitted)
        corner, scaled = ((fitted[0] - crop[0]) // 2, (fitted[1] - crop[1]) // 2), self._scaled(crop)
        return self._first(area, height, width, fitted).cropped(corner, crop), area(crop, scaled), self._last(scaled)

    @property
    def _longest(self) -> int:
        return self.short_side if self.letterbox else round(self.short_side * ASPECTS[-1])

    def _fitted(self, height: int, width: int) -> Shape:
        fitted = (self.short_side, self.short_side) if self.letterbox else self._scaled((height, width))
        if max(fitted) > self._longest:
            raise InputError(
                f"a frame of {height}x{width} pixels is too narrow: "
                f"its long side may be at most {ASPECTS[-1]:g} times its short side"
            )
        return fitted

    def _scaled(self, shape: Shape) -> Shape:
        scale = self.short_side / min(shape)
        return round(shape[0] * scale), round(shape[1] * scale)

    def _cropped(self, shape: Shape) -> Shape:
        return max(int(shape[0] * self.crop_fraction), 1), max(int(shape[1] * self.crop_fraction), 1)


@dataclass(frozen=True, kw_only=True)
class SquashedPictures(_ThreePasses):
    """Any frame is resized to `squashed`, cropped to `crop`, and resized to `size`, whatever its aspect ratio.

    With `image_target_size` as `size`:

    | `filter` | Whose | `squashed` | `crop` |
    |---|---|---|---|
    | `bilinear` | NVIDIA's, without albumentations | `size` | `image_crop_size` |
    | `bicubic` | LeRobot's, without albumentations | a square of `shortest_image_edge or size[0]` | its side times the crop fraction, rounded |

    Both are torchvision's, as it computes on a CPU.
    """  # noqa: E501

    filter: Literal["bilinear", "bicubic"]
    squashed: Shape
    crop: Shape
    size: Shape

    def __post_init__(self) -> None:
        if min(*self.crop, *self.size) < 1 or self.crop[0] > self.squashed[0] or self.crop[1] > self.squashed[1]:
            raise CheckpointError(
                f"expected positive picture sizes and a crop within {list(self.squashed)}, "
                f"got the size {list(self.size)} and the crop {list(self.crop)}"
            )

    @property
    def canvases(self) -> tuple[Shape, ...]:
        return (self._in_tokens(self.size),)

    @property
    def intermediates(self) -> tuple[int, ...]:
        return math.prod(self.crop), math.prod(self.size)

    def shape(self, height: int, width: int) -> Shape:
        return self._in_tokens(self.size)

    def passes(self, height: int, width: int) -> tuple[Pass, ...]:
        resize = partial(antialiased, curve=self.filter, library="torch")
        # torchvision's own crop rounds half a pixel to the even one.
        whole: Callable[[float], int] = round if self.filter == "bilinear" else math.floor
        corner = whole((self.squashed[0] - self.crop[0]) / 2), whole((self.squashed[1] - self.crop[1]) / 2)
        first = self._first(resize, height, width, self.squashed).cropped(corner, self.crop)
        return first, resize(self.crop, self.size), self._last(self.size)
