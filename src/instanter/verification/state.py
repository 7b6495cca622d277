"""Whether a robot's state looks like the one that the checkpoint was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from instanter.models.pipeline import Processor

_ROUNDING = 1e-4
_FAR, _FAR_SHARE = 0.5, 0.25
"""Far is half a range past either end. An entry fails if more than a quarter of its values are."""
_STILL = 0.05
"""Radians in place of degrees span a 57th of the range."""


@dataclass(frozen=True)
class StateEntry:
    name: str
    outside: float
    """The share of observations in which it lies outside its training range."""
    spread: float
    """From its least to its greatest value, as a share of that range."""
    near_constant: bool
    fault: str | None
    """`far outside` or `near zero`, if its units look wrong."""


def check_state(processor: Processor, states: Sequence[Any]) -> tuple[StateEntry, ...]:
    """Empty if the policy uses no state, or has no statistics for it."""
    names = processor.spec.state_names
    zero = processor.state_places(np.zeros(len(names))) if processor.spec.uses_state else None
    if zero is None:
        return ()
    places = np.array([processor.state_places(state) for state in states])
    beyond, spread = np.abs(places - 0.5) - 0.5, np.ptp(places, axis=0)
    outside, far = (beyond > _ROUNDING).mean(0), (beyond > _FAR).mean(0) > _FAR_SHARE
    # Units that are too small stay inside a range that spans zero. So does an idle arm, but not most of a robot.
    shrunk = (spread > 0) & (spread < _STILL) & (np.abs(places - zero).max(0) < _STILL)
    shrunk &= shrunk.mean() > 0.5
    return tuple(
        StateEntry(
            name,
            float(outside[column]),
            float(spread[column]),
            near_constant=bool(spread[column] < _STILL),
            fault="far outside" if far[column] else "near zero" if shrunk[column] else None,
        )
        for column, name in enumerate(names)
    )
