"""One attempt at the task, and the rule that judges it."""

import numpy as np

from instanter.demo import camera
from instanter.demo.world import COLOURS, RADIUS, RATE, Spots, limited, prompt_for

HOLD_TICKS = RATE // 2
LIMIT_TICKS = 4 * RATE

_TOP_SPEED = 3.0
_CAMERA = camera.Camera()


class Episode:
    """The first spot that stays under the ring's centre for `HOLD_TICKS` in a row is caught, which ends the episode.

    It is a success if that spot is the `target`, so that visiting every spot does not pay. With `misled`, the prompt
    names another spot.
    """

    def __init__(self, seed: int, *, misled: bool = False) -> None:
        generator, names = np.random.default_rng(seed), list(COLOURS)
        self._start = Spots.random(generator)
        self.path: list[np.ndarray] = [generator.uniform(-0.9, 0.9, 2).astype(np.float32)]
        """Where the ring has been, from before the first tick."""
        self.commands: list[np.ndarray] = []
        self.target = names.pop(generator.integers(len(names)))
        self.prompt = prompt_for(names[generator.integers(len(names))] if misled else self.target)
        self.caught: str | None = None
        self._held = np.zeros(len(COLOURS), int)

    @property
    def ticks(self) -> int:
        return len(self.path) - 1

    @property
    def over(self) -> bool:
        return self.caught is not None or self.ticks >= LIMIT_TICKS

    @property
    def success(self) -> bool:
        return self.caught == self.target

    def spots(self, tick: int) -> Spots:
        return self._start.after(tick / RATE)

    def observe(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The camera's frame and the joint state."""
        tick = self.ticks
        ring = self.path[tick]
        return {camera.NAME: _CAMERA.render(self.spots(tick), ring).astype(np.uint8)}, ring.copy()

    def step(self, command: np.ndarray) -> None:
        """One tick, in which the ring moves towards the position `command` as fast as its motors allow."""
        self.commands.append(np.array(command, np.float32))
        ring = (self.path[-1] + limited(self.commands[-1] - self.path[-1], _TOP_SPEED)).clip(-1, 1)
        self.path.append(ring)
        distances = np.linalg.norm(self.spots(self.ticks).now - ring, axis=-1)
        self._held = np.where(distances <= RADIUS, self._held + 1, 0)
        if self.caught is None and (ready := self._held >= HOLD_TICKS).any():
            self.caught = list(COLOURS)[np.where(ready, distances, np.inf).argmin()]
