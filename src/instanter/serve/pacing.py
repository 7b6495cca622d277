"""Whether the next batch should wait a moment for the robots that were in the last.

A batch has a fixed cost, about half the time of a lone request. Robots that ask again as soon as they are answered
would otherwise split into groups that take turns, and pay it once for each group. Times are in seconds.
"""

import math
from collections import deque
from collections.abc import Sequence

_FIXED_SHARE = 0.45
_LONGEST_WAIT = 0.010
_HABIT = 3
"""How many times running a robot must come straight back before anyone waits for it."""
_STRAIGHT_BACK = 3
"""What counts as that, in multiples of the wait that is worth making."""


class Robot:
    """One connection's habits."""

    def __init__(self) -> None:
        self.answered: float | None = None
        """When its last batch ended, until it asks again or leaves."""
        self.absences: deque[float] = deque(maxlen=_HABIT)

    def came_back(self, now: float) -> None:
        if self.answered is not None:
            self.absences.append(now - self.answered)
        self.answered = None


class Pacing:
    def __init__(self) -> None:
        self._last: Sequence[Robot] = ()
        self._took: dict[int, float] = {}
        self._quickest = math.inf

    def ran(self, robots: Sequence[Robot], took: float, now: float) -> None:
        self._last, self._took[len(robots)], self._quickest = robots, took, min(self._quickest, took)
        for robot in robots:
            robot.answered = now

    def start_by(self, free: float, waiting: int, room: int, deadline: float) -> float:
        """The latest start of a batch that could have begun at `free` with `waiting` requests, and has `room` for more.

        `deadline` is the earliest of theirs. Ask again after each arrival.
        """
        worth = min(_FIXED_SHARE * self._quickest, _LONGEST_WAIT)
        soon = _STRAIGHT_BACK * worth
        expected = sorted(
            robot.answered + robot.absences[-1]
            for robot in self._last
            if robot.answered is not None
            and free - robot.answered < soon
            and len(robot.absences) == _HABIT
            and max(robot.absences) < soon
        )[:room]
        # All or none: to wait, and still leave one behind, would pay for the wait and for the second batch.
        if not expected or expected[-1] > free + worth:
            return free
        size = waiting + len(expected)
        return min(max(expected[-1], free) + worth, deadline - self._took.get(size, size * self._quickest))
