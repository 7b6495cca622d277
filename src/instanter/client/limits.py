"""What a robot may be told to do: its limits, and how it stands still."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from instanter.client.checks import per_joint
from instanter.errors import InputError

Hold = str | Sequence[str] | Mapping[str, str]


@dataclass(frozen=True, eq=False)
class Limits:
    """Bounds on actions, and on their change from one tick to the next, in robot units.

    Each is one number for all joints, a list in the policy's order, or a mapping from some joints' names.
    """

    low: Any = -np.inf
    high: Any = np.inf
    max_step: Any = np.inf


class Guard:
    """`Limits` and a way to hold, checked against a policy's joints."""

    def __init__(self, joints: Sequence[str], hold: Hold, limits: Limits) -> None:
        if not isinstance(limits, Limits):
            raise InputError(f"limits: expected an instanter.client.Limits, found {type(limits).__name__}")
        self._joints, self._repeated = joints, _repeated(hold, joints)
        self._low = per_joint(limits.low, "limits: low", joints, absent=-np.inf)
        self._high = per_joint(limits.high, "limits: high", joints, absent=np.inf)
        self._step = per_joint(limits.max_step, "limits: max_step", joints, absent=np.inf)
        for name, low, high, step, repeated in zip(
            joints, self._low, self._high, self._step, self._repeated, strict=True
        ):
            if low > high or low == np.inf or high == -np.inf or step <= 0:
                raise InputError(
                    f"limits: expected low <= high and max_step > 0, found {low:g}, {high:g} and {step:g} for {name}"
                )
            if not repeated and not low <= 0 <= high:
                raise InputError(f"{name} holds at zero, which is outside its limits, {low:g} to {high:g}")
        self._limits_steps = bool(np.isfinite(self._step).any())

    def starting(self, start: Any) -> np.ndarray | None:
        if start is None and self._limits_steps:
            raise InputError(
                "max_step needs start=, the action that keeps the robot where it is, to limit the first step"
            )
        return None if start is None else per_joint(start, "start", self._joints)

    def holding(self, last: np.ndarray) -> np.ndarray:
        """No limit delays a stop."""
        return np.where(self._repeated, last, np.float32(0))

    def limited(self, actions: np.ndarray, last: np.ndarray | None) -> np.ndarray:
        """`actions` [steps, joints] as they may follow `last`. From outside the bounds, `max_step` rules the way in."""
        actions = np.clip(actions, self._low, self._high)
        if self._limits_steps:
            assert last is not None
            for row in actions:
                last = np.clip(row, last - self._step, last + self._step, out=row)
        return actions


def _repeated(hold: Any, joints: Sequence[str]) -> np.ndarray:
    if isinstance(hold, Mapping):
        ways = [hold[name] for name in joints] if set(hold) == set(joints) else []
    else:
        ways = list(hold) if isinstance(hold, list | tuple) else [hold] * len(joints)
    if len(ways) != len(joints) or not all(isinstance(way, str) and way in ("repeat", "zero") for way in ways):
        raise InputError(
            'hold: expected "repeat" (for positions), "zero" (for velocities and deltas), '
            f"or one of those for each of {list(joints)}; found {hold!r:.200}"
        )
    return np.array([way == "repeat" for way in ways])
