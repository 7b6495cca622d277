"""A policy whose right answers are known, and a robot that goes where it is told."""

import numpy as np

from instanter import PolicySpec
from instanter.client import Controller, SimulatedClock

RATE = 50
TICK = 1 / RATE


class Ramp:
    """Each step goes one further than the last, from the state; the other way if the prompt is "down".

    So a robot that is run properly moves by exactly one on every tick, and any row skipped or repeated shows.
    """

    def __init__(self, horizon=30):
        self.spec = PolicySpec(("top",), ("x", "y"), horizon, ("x", "y"))
        self.calls, self.faults = [], {}

    def predict(self, images, prompt=None, state=None, *, guidance=None):
        self.calls.append({"images": images, "prompt": prompt, "state": state, "guidance": guidance})
        if fault := self.faults.get(len(self.calls) - 1):
            raise fault
        return state + np.arange(1, self.spec.horizon + 1, dtype=np.float32)[:, None] * (-1 if prompt == "down" else 1)


class Rig:
    """`delay` is in ticks: one for all calls, or a list whose last entry goes on for ever."""

    def __init__(self, delay=3, policy=None, **options):
        delays = list(np.atleast_1d(delay))
        self.clock = SimulatedClock(lambda: TICK * (delays.pop(0) if len(delays) > 1 else delays[0]))
        self.policy, self.state, self.frame = policy or Ramp(), np.zeros(2), np.zeros((4, 4, 3), np.uint8)
        self.ticks, self.on_observe = [], lambda: None
        options = {"rate": RATE, "hold": "repeat", "clock": self.clock, **options}
        self.controller = Controller(self.policy, self.observe, **options)

    def observe(self):
        self.on_observe()
        return {"top": self.frame}, self.state

    def run(self, ticks):
        """The actions, [ticks, joints]."""
        actions = []
        for _ in range(ticks):
            actions.append(self.controller.next_action())
            self.state[:] = actions[-1]
            self.ticks.append(self.controller.tick)
        return np.array(actions)

    def until_asked(self):
        """Runs up to the tick on which the next call starts."""
        calls = len(self.policy.calls)
        while len(self.policy.calls) == calls:
            self.run(1)

    def column(self, name):
        return np.array([getattr(tick, name) for tick in self.ticks])
