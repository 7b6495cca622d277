"""From a robot's state to GR00T's, and from GR00T's actions to the robot's. Both are made of named groups."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from instanter.errors import CheckpointError, InputError
from instanter.robots.groot.poses import WIDTHS, Form, poses_of, transforms_of
from instanter.robots.groot.scales import Scale
from instanter.robots.joints import Joints, numbered
from instanter.robots.scaling import Scaling

_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class StateGroup:
    name: str
    scale: Scale
    angles: bool = False
    """Whether the network takes its sines and then its cosines, in place of its normalised values."""


@dataclass(frozen=True)
class ActionGroup:
    name: str
    scale: Scale
    anchor: str | None = None
    """The state's group that it is relative to."""
    pose: Form | None = None
    """If set, it is a pose in the anchor's frame. Otherwise it is added to the anchor."""


def at_moment(name: str, moment: int) -> str:
    """The name of a frame or a state's entry from `moment` steps on; the past is negative."""
    return f"{name}@{moment}" if moment else name


class GroupedJoints:
    """The flat state is each of `moments` in turn, and relative actions start from the last.

    `offsets` are further action columns that are added to the state's column of the same number. `switches` are action
    columns from 0 to 1 that become 1 below a half and -1 above, as LIBERO's gripper takes them.
    """

    def __init__(
        self,
        state: Sequence[StateGroup],
        actions: Sequence[ActionGroup],
        horizon: int,
        *,
        moments: Sequence[int] = (0,),
        offsets: Sequence[int] = (),
        switches: Sequence[int] = (),
    ) -> None:
        self.horizon, self.moments, self._switches = horizon, tuple(moments), list(switches)
        self.state_groups, self.action_groups = _widths(state), _widths(actions)
        self.state_names = tuple(at_moment(name, moment) for moment in moments for name in _names(self.state_groups))
        self.action_names = tuple(_names(self.action_groups))
        self._state = Scale.joined([group.scale for group in state])
        self._actions = Scale.joined([group.scale for group in actions], (horizon,))
        self._checked = Joints(self.state_names, (), Scaling.identity(0), Scaling.identity(0)).checked

        # The network's entries are picked from the normalised values, the sines and the cosines, laid end to end.
        sources, targets, width = _columns(self.state_groups), _columns(self.action_groups), self._state.width
        self._picks = np.concatenate(
            [sources[group.name] + part * width for group in state for part in ((1, 2) if group.angles else (0,))]
        )
        self._angles = np.repeat([group.angles for group in state], list(self.state_groups.values()))
        self._added = np.zeros((len(self.action_names), width))
        self._added[list(offsets), list(offsets)] = 1
        self._poses: list[tuple[np.ndarray, np.ndarray, Form]] = []
        for group in actions:
            if group.anchor is not None:
                _check_anchor(group, self.state_groups)
                if group.pose:
                    self._poses.append((targets[group.name], sources[group.anchor], group.pose))
                else:
                    self._added[targets[group.name], sources[group.anchor]] = 1

    @property
    def encoded_width(self) -> int:
        """The network's entries for one moment, before padding."""
        return len(self._picks)

    @property
    def relative(self) -> list[int]:
        """The action columns that depend on the state."""
        posed = (int(column) for columns, _, _ in self._poses for column in columns)
        return sorted([*np.flatnonzero(self._added.any(1)).tolist(), *posed])

    def encode(self, state: Any) -> tuple[np.ndarray, np.ndarray]:
        """[moments, encoded width], and the anchor: each joint's offset, then each relative pose's transform."""
        values = self._checked(state).reshape(len(self.moments), -1)
        encoded = np.concatenate([self._state.normalise(values), np.sin(values), np.cos(values)], 1)[:, self._picks]
        if not np.abs(encoded).max() <= _LARGEST:
            raise InputError(f"the state is too large to normalise: it reaches {np.abs(values).max():g}")
        anchor = [self._added @ values[-1]]
        for _, columns, form in self._poses:
            anchor.append(transforms_of(values[-1:, columns], form).ravel())
            if np.isnan(anchor[-1]).any():
                first, last = (self.state_names[column - values.shape[1]] for column in columns[[0, -1]])
                raise InputError(
                    f"the state's {first} to {last} must be a pose as {form}, "
                    f"but {values[-1, columns].tolist()} holds no rotation"
                )
        return encoded, np.concatenate(anchor)

    def decode(self, chunk: np.ndarray, anchor: np.ndarray) -> np.ndarray:
        """The network's padded chunk to a new float32 [horizon, joints] in robot units."""
        joints = len(self.action_names)
        chunk = chunk[: self.horizon, :joints]
        # Times zero, so that the clip does not turn an infinity into a plausible action.
        actions = self._actions.restore(chunk) + anchor[:joints] + 0 * chunk
        for (columns, _, form), frame in zip(self._poses, anchor[joints:].reshape(-1, 4, 4), strict=True):
            actions[:, columns] = poses_of(frame @ transforms_of(actions[:, columns], form), form)
        if self._switches:
            actions[:, self._switches] = -np.sign(2 * actions[:, self._switches] - 1)
        return actions.astype(np.float32, order="C")

    def encode_actions(self, actions: np.ndarray, anchor: np.ndarray) -> np.ndarray:
        """The inverse of `decode`, or the nearest that it can give. NaN where there is none, as past the horizon."""
        joints, steps = len(self.action_names), min(len(actions), self.horizon)
        padded = np.full((max(len(actions), self.horizon), joints), np.nan)
        chunk = padded[: self.horizon]
        chunk[:steps] = actions[:steps] - anchor[:joints]
        for (columns, _, form), frame in zip(self._poses, anchor[joints:].reshape(-1, 4, 4), strict=True):
            chunk[:, columns] = poses_of(np.linalg.inv(frame) @ transforms_of(chunk[:, columns], form), form)
        chunk[:] = np.where(self._actions.gain > 0, self._actions.normalise(chunk), np.nan)
        chunk[:, self._switches] = np.nan
        return padded[: len(actions)]

    def action_ranges(self) -> np.ndarray | None:
        """The width of each joint's widest range in a chunk."""
        if "identity" in self._actions.modes:
            return None
        ranges = 2 * self._actions.reach.max(0)
        for columns, _, form in self._poses:
            # The anchor's rotation mixes a pose's axes.
            position = columns[3:12:4] if form == "matrix" else columns[:3]
            for part in (position, np.setdiff1d(columns, position)):
                ranges[part] = ranges[part].max()
        ranges[self._switches] = 2
        return ranges

    def state_places(self, state: Any) -> np.ndarray | None:
        """0 at the low end of each entry's range and 1 at the high end. An entry that never moved is at a half."""
        scale = self._state
        if "identity" in scale.modes:
            return None
        values = self._checked(state).reshape(len(self.moments), -1)
        return ((values - scale.centre) / np.where(scale.gain > 0, 2 * scale.reach, np.inf) + 0.5).ravel()

    def describe(self) -> dict[str, Any]:
        state = self._state.describe()
        state["mode"] = np.where(self._angles, "sin_cos", state["mode"]).tolist()
        return {
            "state": {key: values * len(self.moments) for key, values in state.items()},
            "actions": self._actions.describe(),
        }


def _widths(groups: Iterable[StateGroup | ActionGroup]) -> dict[str, int]:
    return {group.name: group.scale.width for group in groups}


def _names(widths: dict[str, int]) -> list[str]:
    return [each for name, width in widths.items() for each in (numbered(name, width) if width > 1 else (name,))]


def _columns(widths: dict[str, int]) -> dict[str, np.ndarray]:
    ends = accumulate(widths.values())
    return {name: np.arange(end - width, end) for (name, width), end in zip(widths.items(), ends, strict=True)}


def _check_anchor(group: ActionGroup, state: dict[str, int]) -> None:
    what, width = f"the action group {group.name!r}", group.scale.width
    if group.anchor not in state:
        raise CheckpointError(f"{what} is relative to {group.anchor!r}, but the state's groups are {list(state)}")
    if state[group.anchor] != width:
        raise CheckpointError(
            f"{what} has {width} values, but the state's {group.anchor!r}, which it is relative to, "
            f"has {state[group.anchor]}"
        )
    if group.pose and WIDTHS[group.pose] != width:
        raise CheckpointError(f"{what} is a pose as {group.pose}, of {WIDTHS[group.pose]} values, but has {width}")
