"""How GR00T normalises one named group of a state's or an action's columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from instanter.errors import CheckpointError
from instanter.robots.scaling import STATISTICS, Mode, read_pair

_DEVIATIONS = 2.326
"""From a normal distribution's mean to its 99th percentile."""


class GroupStatistics(BaseModel):
    """One embodiment's, by group and then by statistic."""

    state: dict[str, Any] = {}
    action: dict[str, Any] = {}
    relative_action: dict[str, Any] = {}


@dataclass(frozen=True, eq=False)
class Scale:
    """Each array is [width], or [steps, width] where every step of a chunk has its own statistics."""

    modes: tuple[Mode, ...]
    """Of each column."""
    centre: np.ndarray
    spread: np.ndarray
    """What a normalised value of 1 adds to the centre."""
    gain: np.ndarray
    """The inverse of `spread`, or 0 in a column that never moved in training."""
    limit: np.ndarray
    """Normalised values are clipped to this."""

    @classmethod
    def identity(cls, width: int) -> "Scale":
        mode: Mode = "identity"
        return cls((mode,) * width, np.zeros(width), np.ones(width), np.ones(width), np.full(width, np.inf))

    @classmethod
    def of(
        cls, mode: Mode, first: np.ndarray, second: np.ndarray, *, clip: bool, flat: Literal["close", "equal"]
    ) -> "Scale":
        """From the two `STATISTICS` of `mode`. `flat` says when the ends of a range count as one."""
        modes, unlimited = (mode,) * first.shape[-1], np.full(first.shape, np.inf)
        if mode == "mean_std":
            # Upstream trains on a column of no deviation as it is.
            spread = np.where(second == 0, 1, second)
            return cls(modes, np.where(second == 0, 0, first), spread, 1 / spread, unlimited)
        still = np.isclose(second, first) if flat == "close" else np.float32(second) == np.float32(first)
        spread = (second - first) / 2
        gain = 1 / np.where(still, np.inf, spread)
        return cls(modes, first + spread, spread, gain, np.ones(first.shape) if clip else unlimited)

    @classmethod
    def joined(cls, scales: Sequence["Scale"], rows: tuple[int, ...] = ()) -> "Scale":
        """Side by side, each repeated to `rows`."""
        arrays = (
            np.concatenate([np.broadcast_to(getattr(scale, name), (*rows, scale.width)) for scale in scales], -1)
            for name in ("centre", "spread", "gain", "limit")
        )
        return cls(tuple(mode for scale in scales for mode in scale.modes), *arrays)

    def columns(self, start: int, end: int) -> "Scale":
        arrays = (array[..., start:end] for array in (self.centre, self.spread, self.gain, self.limit))
        return Scale(self.modes[start:end], *arrays)

    @property
    def width(self) -> int:
        return len(self.modes)

    @property
    def reach(self) -> np.ndarray:
        """From the centre to either end of the training range."""
        return self.spread * [_DEVIATIONS if mode == "mean_std" else 1 for mode in self.modes]

    def normalise(self, values: np.ndarray) -> np.ndarray:
        return self._clipped((values - self.centre) * self.gain)

    def restore(self, values: np.ndarray) -> np.ndarray:
        return self._clipped(values) * self.spread + self.centre

    def describe(self) -> dict[str, Any]:
        """Each column's range over all steps."""
        low, high = np.atleast_2d(self.centre - self.reach).min(0), np.atleast_2d(self.centre + self.reach).max(0)
        return {"mode": list(self.modes), "low": low.round(5).tolist(), "high": high.round(5).tolist()}

    def _clipped(self, values: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(values, -self.limit), self.limit)


def read_statistics(statistics: Any, mode: Mode, where: str, steps: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The two statistics of `mode`, checked. Given `steps`, they may have a row for each step."""
    if not isinstance(statistics, dict) or not statistics:
        raise CheckpointError(f"{where}: expected statistics, found {statistics or 'none'!r:.60}")
    tables = {name: statistics.get(name) for name in STATISTICS[mode]}
    if not steps or not all(isinstance(rows, list) and rows and isinstance(rows[0], list) for rows in tables.values()):
        return read_pair(statistics, mode, where)
    if (counts := {len(statistics[name]) for name in tables}) != {steps}:
        raise CheckpointError(
            f"{where}: expected statistics for each of the chunk's {steps} steps, found {min(counts - {steps})}. "
            "They were computed for another horizon"
        )
    pairs = [
        read_pair({name: statistics[name][step] for name in tables}, mode, f"{where}, step {step}")
        for step in range(steps)
    ]
    if len(widths := {len(first) for first, _ in pairs}) > 1:
        raise CheckpointError(f"{where}: the steps' statistics differ in width: {sorted(widths)}")
    first, second = np.stack(pairs, 1)
    return first, second
