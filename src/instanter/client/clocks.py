"""Time, real or simulated, and what running a call in the background means in each."""

import math
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from instanter.errors import InputError


class Outcome(NamedTuple):
    finished: float
    value: Any = None
    error: BaseException | None = None


Poll = Callable[[], Outcome | None]
"""A call's outcome, or `None` while it runs."""


class Clock(Protocol):
    def now(self) -> float: ...
    def sleep(self, seconds: float) -> None: ...
    def _start(self, call: Callable[[], Any]) -> Poll: ...
    def _stop(self, seconds: float) -> None: ...


class WallClock:
    """Calls run on one thread, since a GPU library sets itself up anew on each thread that it meets."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], list[Outcome]] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def _start(self, call: Callable[[], Any]) -> Poll:
        if self._thread is None:
            # A daemon, so that a policy that hangs cannot keep the process alive.
            self._thread = threading.Thread(target=self._work, name="instanter-inference", daemon=True)
            self._thread.start()
        box: list[Outcome] = []
        self._calls.put((call, box))
        return lambda: box[0] if box else None

    def _stop(self, seconds: float) -> None:
        if self._thread is not None:
            self._calls.put(None)
            self._thread.join(seconds)

    def _work(self) -> None:
        for call, box in iter(self._calls.get, None):
            try:
                value = call()
                box.append(Outcome(self.now(), value))
            except BaseException as error:
                box.append(Outcome(self.now(), error=error))


class SimulatedClock:
    """Time that passes only in `sleep`, so that a simulator runs as fast as it can and the same on every run.

    Inference runs on the caller's thread, and seems to take `delay` seconds: a number, or a function called for each.
    """

    def __init__(self, delay: float | Callable[[], float] = 0.0) -> None:
        self._delay, self._now = delay, 0.0

    def now(self) -> float:
        return self._now

    def sleep(self, seconds: float) -> None:
        self._now += seconds

    def _start(self, call: Callable[[], Any]) -> Poll:
        delay = self._delay() if callable(self._delay) else self._delay
        if not 0 <= delay < math.inf:
            raise InputError(f"delay: expected seconds from 0 up, found {delay!r}")
        try:
            outcome = Outcome(self._now + delay, call())
        except Exception as error:
            outcome = Outcome(self._now + delay, error=error)
        # The slack keeps rounding from adding a tick to a delay of whole ticks.
        return lambda: outcome if self._now >= outcome.finished - 1e-9 else None

    def _stop(self, seconds: float) -> None:
        """Nothing runs in the background."""
