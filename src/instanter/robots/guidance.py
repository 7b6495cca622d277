"""Real-time chunking: steering a new chunk to agree with the actions that the robot is still executing.

The method is Black, Galliker and Levine's, "Real-Time Execution of Action Chunking Flow Policies" (2025). The
schedules and defaults are LeRobot's.
"""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, get_args

import numpy as np

from instanter.errors import InputError
from instanter.robots.arrays import as_array

Schedule = Literal["linear", "exp", "ones", "zeros"]


@dataclass(frozen=True, eq=False)
class Guidance:
    """`previous` [steps, joints] is what remains of the last chunk, in robot units, from the step of the observation.

    Its first `delay` steps will have run by the time the new chunk arrives, and get full weight. The weight falls to
    zero by step `horizon` or by the end of `previous`, whichever comes first. `max_weight` caps the strength.
    """

    previous: Any
    delay: int = 0
    horizon: int = 10
    schedule: Schedule = "linear"
    max_weight: float = 10.0

    def __post_init__(self) -> None:
        previous = as_array(self.previous, "guidance: previous")
        if previous.ndim != 2 or previous.dtype.kind == "b":
            raise InputError(f"guidance: expected previous actions [steps, joints], found {list(previous.shape)}")
        if not np.isfinite(previous).all():
            raise InputError("guidance: the previous actions hold NaN or infinity")
        object.__setattr__(self, "previous", previous)
        for name, value in {"delay": self.delay, "horizon": self.horizon}.items():
            if isinstance(value, bool) or not isinstance(value, Integral) or value < 0:
                raise InputError(f"guidance: {name} must be a whole number of steps from 0 up, found {value!r:.40}")
        if self.delay > self.horizon:
            raise InputError(
                f"guidance: a delay of {self.delay} steps needs a horizon of at least that, not {self.horizon}"
            )
        if not isinstance(self.schedule, str) or self.schedule not in get_args(Schedule):
            raise InputError(f"guidance: schedule must be one of {get_args(Schedule)}, found {self.schedule!r:.40}")
        if not isinstance(self.max_weight, Real) or not 0 < self.max_weight < 1e6:
            raise InputError(f"guidance: max_weight must be above 0 and below 1e6, found {self.max_weight!r:.40}")

    def step_weights(self, steps: int) -> np.ndarray:
        """How much each of a chunk's `steps` is held to `previous`, from 0 to 1."""
        end = min(self.horizon, len(self.previous), steps)
        start, index = min(self.delay, end), np.arange(steps)
        if self.schedule in ("ones", "zeros"):
            return (index < (end if self.schedule == "ones" else start)).astype(np.float32)
        ramp = np.clip((end - index) / (end - start + 1), 0, 1)
        return (ramp * np.expm1(ramp) / (math.e - 1) if self.schedule == "exp" else ramp).astype(np.float32)

    def strengths(self, times: np.ndarray) -> np.ndarray:
        """The strength at each flow time, where 1 is pure noise."""
        with np.errstate(divide="ignore"):
            strengths = np.minimum((times**2 + (1 - times) ** 2) / (times * (1 - times)), self.max_weight)
        # No later step corrects an overshoot of the last. This binds only with one step, where LeRobot's would lunge.
        strengths[-1] = min(strengths[-1], len(times))
        return strengths
