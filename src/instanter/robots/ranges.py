"""The range of values that a checkpoint's statistics describe."""

from typing import Any

import numpy as np

from instanter.robots.joints import Joints
from instanter.robots.scaling import Scaling

_DEVIATIONS = 2.326
"""From a normal distribution's mean to its 99th percentile, so that mean and deviation compare with q01 and q99."""


def action_ranges(joints: Joints) -> np.ndarray | None:
    """The width of each joint's range in robot units. A relative joint's is that of its offsets from the state."""
    scaling = joints.action_scaling
    if scaling.mode == "identity":
        return None
    ends = np.outer([-_edge(scaling), _edge(scaling)], np.ones(scaling.width))
    low, high = joints.adapter.actions_to_robot(scaling.restore(ends))
    return np.abs(high - low)


def state_places(joints: Joints, state: Any) -> np.ndarray | None:
    """0 at the low end of each entry's range and 1 at the high end, in the convention that the model was trained in."""
    scaling = joints.state_scaling
    if scaling.mode == "identity":
        return None
    return (joints.encode(state)[0].astype(np.float64) / _edge(scaling) + 1) / 2


def _edge(scaling: Scaling) -> float:
    """The normalised value of the range's high end."""
    return _DEVIATIONS if scaling.mode == "mean_std" else 1.0
