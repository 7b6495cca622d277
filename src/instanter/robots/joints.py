"""From a robot's state to the network's, and from the network's actions to the robot's."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from instanter.errors import InputError
from instanter.robots.adapters import ADAPTERS, Adapter
from instanter.robots.arrays import as_array
from instanter.robots.scaling import Scaling

_LARGEST = float(np.finfo(np.float32).max)


def numbered(stem: str, count: int) -> tuple[str, ...]:
    """Names for columns that have none."""
    return tuple(f"{stem}_{index}" for index in range(count))


@dataclass(frozen=True)
class Joints:
    """In: the adapter, then normalisation. Out: the reverse of normalisation, the anchor added, then the adapter."""

    state_names: tuple[str, ...]
    action_names: tuple[str, ...]
    state_scaling: Scaling
    action_scaling: Scaling
    relative: tuple[int, ...] = ()
    """The action columns that are offsets from the state's column of the same number."""
    anchored_to: Literal["measured", "restored"] = "measured"
    """LeRobot adds the state as measured. openpi adds what comes back from the network's float32 copy."""
    adapter: Adapter = ADAPTERS["none"]

    def checked(self, state: Any) -> np.ndarray:
        """What the caller gave, as a finite float64 vector of the right width."""
        if state is None:
            raise InputError(f"this policy needs a state of {self._expected}, got none")
        values = as_array(state, "state")
        if values.dtype.kind not in "iuf":
            raise InputError(f"expected a state of {self._expected}, got values of type {values.dtype}")
        if values.shape != (len(self.state_names),):
            found = f"{len(values)} values" if values.ndim == 1 else f"the shape {list(values.shape)}"
            raise InputError(f"expected a flat state of {self._expected}, got {found}")
        values = values.astype(np.float64)
        if not np.abs(values).max() <= _LARGEST:
            raise InputError(f"the state must be finite, got {self._beyond(values, values)}")
        return values

    def encode(self, state: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """The normalised state, unpadded and in the stack's precision, and the anchor [joints] of relative actions."""
        measured = self.checked(state)
        with np.errstate(over="ignore", divide="ignore"):
            adapted = self.adapter.state_to_model(measured)
            normalised = self.state_scaling.normalise(adapted)
        if not np.abs(normalised).max() <= _LARGEST:
            raise InputError(f"the state is too large to normalise: {self._beyond(normalised, measured)}")
        if not self.relative:
            return normalised, None
        base = adapted if self.anchored_to == "measured" else self.state_scaling.restore(normalised.astype(np.float32))
        anchor, columns = np.zeros(len(self.action_names), normalised.dtype), np.array(self.relative)
        anchor[columns] = base[columns]
        return normalised, anchor

    def decode(self, actions: np.ndarray, anchor: np.ndarray | None) -> np.ndarray:
        """The network's padded [steps, width] to a new float32 [steps, joints] in robot units."""
        restored = self.action_scaling.restore(actions[:, : len(self.action_names)])
        if anchor is not None:
            restored += anchor
        return self.adapter.actions_to_robot(restored).astype(np.float32, order="C")

    def encode_actions(self, actions: np.ndarray, anchor: np.ndarray | None) -> np.ndarray:
        """The inverse of `decode`, unpadded. Given a newer anchor, it re-anchors relative actions."""
        adapted = self.adapter.actions_to_model(actions.astype(np.float64))
        return self.action_scaling.unrestore(adapted if anchor is None else adapted - anchor)

    @property
    def _expected(self) -> str:
        return f"{len(self.state_names)} values ({', '.join(self.state_names)})"

    def _beyond(self, tested: np.ndarray, shown: np.ndarray) -> str:
        columns = np.flatnonzero(~(np.abs(tested) <= _LARGEST))
        return ", ".join(f"{self.state_names[column]} = {shown[column]:g}" for column in columns)
