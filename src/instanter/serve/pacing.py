"""Whether the next batch should wait a moment for the robots that were in the last.

A batch has a fixed cost, about half the time of a lone request. Robots that ask again as soon as they are answered
split into two groups that take turns, and pay it twice a round. As one group they pay it once, but the GPU idles while
they all come back, so that is better only if they are quick about it. Times are in seconds.
"""

import math
from collections import deque
from collections.abc import Sequence

_HABIT = 3
"""How many of its latest absences a robot is judged by."""
_LONGEST_WAIT = 0.010

# These are in multiples of a lone request's time.
_QUICK = 0.35
"""An absence that is worth waiting out."""
_PATIENCE = 0.5
"""When to give up on a robot that is usually that quick."""
_STRAIGHT_BACK = 1.5
"""A robot that is away for longer is busy with something else, and is part of no group."""
_WAITED_ENOUGH = 2.4
"""A request that has sat out a large batch must not also sit in a larger one."""


class Robot:
    """One connection's habits."""

    def __init__(self) -> None:
        self.answered: float | None = None
        """When its last batch ended, until it asks again."""
        self._absences = deque([math.inf], maxlen=_HABIT)

    @property
    def absence(self) -> float:
        """The longest that it has lately taken to ask again."""
        return max(self._absences)

    def came_back(self, now: float) -> None:
        if self.answered is not None:
            self._absences.append(now - self.answered)
        self.answered = None

    def left(self) -> None:
        self._absences.append(math.inf)


class Pacing:
    def __init__(self) -> None:
        self._last: Sequence[Robot] = ()
        self._ended, self._lone = -math.inf, math.inf
        self._took: dict[int, float] = {}

    def ran(self, robots: Sequence[Robot], took: float, now: float) -> None:
        self._last, self._ended, self._lone = robots, now, min(self._lone, took)
        self._took[len(robots)] = took
        for robot in robots:
            robot.answered = now

    def start_by(self, waiting: Sequence[Robot], room: int, received: float, deadline: float) -> float:
        """The latest start of a batch of `waiting`, which has `room` for more. Ask again after each arrival.

        `received` and `deadline` are the earliest among their requests.
        """
        lone = self._lone
        away = [robot for robot in self._last if robot.answered is not None]
        expected = [robot for robot in away if robot.absence < _STRAIGHT_BACK * lone]
        if not room or not expected or self._ended - received > _WAITED_ENOUGH * lone:
            return -math.inf
        # All or none: to wait, and still leave one behind, would pay for the wait and for the second batch.
        if any(_QUICK * lone < robot.absence < _STRAIGHT_BACK * lone for robot in (*waiting, *expected)):
            return -math.inf
        size = len(waiting) + min(len(expected), room)
        return min(self._ended + min(_PATIENCE * lone, _LONGEST_WAIT), deadline - self._took.get(size, size * lone))
