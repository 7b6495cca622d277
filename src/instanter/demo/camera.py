"""The overhead camera. Edges are anti-aliased, so that a small frame places things to a fraction of a pixel."""

from collections.abc import Callable

import numpy as np

from instanter.demo.world import COLOURS, RADIUS, Array, Spots

NAME, SIZE = "top", 64
"""The camera that the policy was trained with."""
BACKGROUND = (16, 20, 30)

_TAIL_SECONDS = 0.35
_RING_RADIUS, _RING_WIDTH = 0.15, 0.04


class Camera:
    """`convert` brings a float32 NumPy array to the library and device of the arrays that `render` will get."""

    def __init__(self, size: int = SIZE, convert: Callable[[np.ndarray], Array] = np.asarray) -> None:
        centres = ((np.arange(size) + 0.5) * 2 / size - 1).astype(np.float32)
        self._pixel = 2 / size
        self._x, self._y = convert(centres[None, :, None]), convert(-centres[:, None, None])
        self._background = convert(np.array(BACKGROUND, np.float32))
        self._colours = convert(np.array([*COLOURS.values()], np.float32) - np.array(BACKGROUND, np.float32))

    def render(self, spots: Spots, ring: Array) -> Array:
        """`ring` is [..., 2]. The frame is [..., size, size, 3], of floats that hold whole numbers from 0 to 255."""
        x, y = self._from(spots.now)
        # A tail points to where its spot was a moment ago, so that one frame shows the velocity.
        tail = (spots.after(-_TAIL_SECONDS).now - spots.now)[..., None, None, :, :]
        tail_x, tail_y = tail[..., 0], tail[..., 1]
        along = ((x * tail_x + y * tail_y) / (tail_x**2 + tail_y**2 + 1e-9)).clip(0, 1)
        aside = ((x - along * tail_x) ** 2 + (y - along * tail_y) ** 2) ** 0.5
        head = self._cover(RADIUS - (x * x + y * y) ** 0.5)
        light = head + (1 - head) * 0.45 * self._cover(RADIUS * (0.8 - 0.35 * along) - aside)
        frame = self._background + (light / light.sum(-1)[..., None].clip(1, None)) @ self._colours

        x, y = self._from(ring[..., None, :])
        metal = self._cover(_RING_WIDTH / 2 - abs((x * x + y * y) ** 0.5 - _RING_RADIUS))
        return (frame + metal * (255 - frame)).round()

    def _from(self, points: Array) -> tuple[Array, Array]:
        """Each pixel's offsets from `points` [..., points, 2], which broadcast to [..., size, size, points]."""
        return self._x - points[..., None, None, :, 0], self._y - points[..., None, None, :, 1]

    def _cover(self, depth: Array) -> Array:
        """The share of a pixel inside a shape, given how far inside its centre is."""
        return (depth / self._pixel + 0.5).clip(0, 1)
