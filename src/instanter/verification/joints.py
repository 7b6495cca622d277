"""How far each joint's actions are from the float32 model's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_LEAST_RANGE = 1e-4
"""As a share of a joint's magnitude. One that never moved has no range, and float32's own rounding would exceed it."""


@dataclass(frozen=True)
class JointError:
    """Absolute errors over every step of every chunk, in robot units. An action that is not finite errs infinitely."""

    name: str
    mean: float
    p99: float
    worst: float
    range: float

    @property
    def share(self) -> float:
        """What the budget limits."""
        return self.p99 / self.range


def joint_errors(
    names: Sequence[str], fast: np.ndarray, exact: np.ndarray, ranges: np.ndarray | None
) -> tuple[JointError, ...]:
    """The actions are [observations, steps, joints]. Without `ranges`, each is the span of the exact actions."""
    fast, exact = (actions.reshape(-1, len(names)).astype(np.float64) for actions in (fast, exact))
    errors = np.where(np.isfinite(fast), np.abs(fast - exact), np.inf)
    least = np.maximum(_LEAST_RANGE * np.abs(exact).max(0), np.finfo(np.float32).tiny)
    ranges = np.maximum(np.ptp(exact, axis=0) if ranges is None else ranges, least)
    columns = np.array([errors.mean(0), np.quantile(errors, 0.99, axis=0, method="higher"), errors.max(0), ranges])
    return tuple(JointError(name, *values) for name, values in zip(names, columns.T.tolist(), strict=True))
