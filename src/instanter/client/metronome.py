"""Ticks at a fixed rate, which neither drift nor bunch up."""

import math

from instanter.client.clocks import Clock


class Metronome:
    """A tick is `wait`, some work, then `release`."""

    def __init__(self, clock: Clock, rate: float) -> None:
        self._clock, self._period = clock, 1 / rate
        self.restart()

    def restart(self) -> None:
        """The next tick is due whenever it is asked for."""
        self._due: float | None = None
        self._released = -math.inf

    def wait(self) -> float:
        """Sleeps until the tick is due, and returns the seconds by which it is late."""
        if self._due is None:
            self._due = self._clock.now()
        self._sleep_until(self._due)
        return self._clock.now() - self._due

    def release(self) -> float:
        """Returns the seconds by which the tick is late. A period or more is given up: catching up would be a lunge."""
        assert self._due is not None
        self._sleep_until(self._released + self._period / 2)
        self._released = self._clock.now()
        late = self._released - self._due
        self._due = (self._released if late >= self._period else self._due) + self._period
        return late

    def _sleep_until(self, moment: float) -> None:
        if (seconds := moment - self._clock.now()) > 0:
            self._clock.sleep(seconds)
