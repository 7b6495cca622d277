"""A square table, from -1 to 1 on both axes, on which four spots of light run along ellipses.

Only arithmetic that NumPy and torch spell alike is used here, so that training runs the same code on a GPU.
"""

import math
from typing import Any, NamedTuple

import numpy as np

Array = Any
"""A NumPy array or a torch tensor."""

RATE = 50
"""Ticks a second."""
COLOURS = {"red": (255, 70, 70), "green": (60, 220, 100), "blue": (70, 130, 255), "yellow": (255, 215, 60)}
RADIUS = 0.09
"""Of a spot."""
JOINTS = ("x.pos", "y.pos")
"""The axes of the gantry that carries the ring."""

_RADIANS_A_SECOND = 1.3


class Spots(NamedTuple):
    """Where the spots are now, and where they will be in a quarter of a lap. Each is [..., spots, 2]."""

    now: Array
    ahead: Array

    @classmethod
    def random(cls, generator: np.random.Generator, *batch: int) -> "Spots":
        shape = (*batch, len(COLOURS), 2)
        reach = 0.35 + 0.5 * generator.random(shape, np.float32)
        phase = 2 * math.pi * generator.random(shape, np.float32)
        return cls(reach * np.cos(phase), reach * np.sin(phase))

    def after(self, seconds: float) -> "Spots":
        cos, sin = math.cos(_RADIANS_A_SECOND * seconds), math.sin(_RADIANS_A_SECOND * seconds)
        return Spots(self.now * cos + self.ahead * sin, self.ahead * cos - self.now * sin)


def prompt_for(colour: str) -> str:
    return f"follow the {colour} light"


def limited(step: Array, speed: float) -> Array:
    """A tick's `step` [..., 2], shortened if it is faster than `speed`, in table units a second."""
    length = (step * step).sum(-1)[..., None] ** 0.5
    return step / (length * (RATE / speed)).clip(1, None)
