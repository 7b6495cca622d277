"""The state and actions of a LeRobot N1.7 folder, from its saved steps and their statistics."""

from typing import Any

import numpy as np

from instanter.checkpoints.files import read_arrays
from instanter.errors import CheckpointError
from instanter.models.groot.lerobot_steps import DecodeFlat, DecodeGroups, GrootSteps, Pack
from instanter.robots.groot.joints import ActionGroup, GroupedJoints, StateGroup
from instanter.robots.groot.modalities import ActionConfig
from instanter.robots.groot.scales import Scale, read_statistics
from instanter.robots.lerobot.robot import ACTION, STATE
from instanter.robots.lerobot.steps import Absolute, Relative
from instanter.robots.scaling import Mode, read_pair


def read_joints(
    before: GrootSteps, after: GrootSteps, widths: tuple[int, int], horizon: int, *, libero: bool
) -> GroupedJoints:
    """`widths` are the state's and the action's in `config.json`. With `libero`, the gripper becomes a switch."""
    folder, state = before.path.parent, _state(before, widths[0])
    grouped = after.find(DecodeGroups)
    if grouped and after.find(DecodeFlat):
        raise CheckpointError(f"{after.path}: expected one step that restores the actions, found {after.names}")
    actions = _grouped_actions(grouped, horizon, str(after.path)) if grouped else [_flat_actions(after, widths[1])]
    found, kept = sum(group.scale.width for group in actions), (grouped or after.need(DecodeFlat)).env_action_dim
    if found != widths[1] or kept not in (0, found):
        raise CheckpointError(
            f"{folder}: config.json has an action of {widths[1]} values, "
            f"but {after.path.name} has statistics for {found} and an env_action_dim of {kept}"
        )

    relative = before.find(Relative)
    if bool(relative) != bool(after.find(Absolute)):
        raise CheckpointError(f"{folder}: of the relative and the absolute step, only one is on")
    offsets = relative.columns(widths[1]) if relative else ()
    if offsets and (offsets[-1] >= widths[0] or any(group.anchor for group in actions)):
        raise CheckpointError(
            f"{folder}: the relative step needs a state as wide as the action, and no relative groups besides"
        )
    switches = _gripper(actions, bool(grouped), str(folder)) if libero else []
    if set(switches) & set(offsets):
        raise CheckpointError(f"{folder}: LIBERO's gripper as a relative action is not implemented")
    return GroupedJoints(state, actions, horizon, offsets=offsets, switches=switches)


def _saved_range(steps: GrootSteps, key: str) -> tuple[np.ndarray, np.ndarray]:
    arrays = read_arrays(steps.statistics) if steps.statistics else {}
    found = {name: arrays[f"{key}.{name}"] for name in ("min", "max") if f"{key}.{name}" in arrays}
    if not found:  # LeRobot would pass the values through as they are.
        raise CheckpointError(
            f"{steps.path} normalises {key}, but {steps.statistics or 'the folder'} has no statistics"
        )
    return read_pair(found, "min_max", f"{steps.statistics}: {key}")


def _state(before: GrootSteps, width: int) -> list[StateGroup]:
    pack, scale = before.need(Pack), Scale.identity(width)
    sizes = {}
    if pack.modality_config and pack.modality_config.state and pack.raw_stats:
        for key in pack.modality_config.state.modality_keys:
            sizes[key] = len(read_statistics(pack.raw_stats.state.get(key), "min_max", f"{before.path}: {key}")[0])
    if pack.normalize_min_max:
        low, high = _saved_range(before, STATE)
        # Groups that LeRobot infers from the action cover only that much of the state. It trains on the rest as 0 to 1.
        if len(low) == sum(sizes.values()) < width:
            low, high = np.pad(low, (0, width - len(low))), np.pad(high, (0, width - len(low)), constant_values=1)
        scale = Scale.of("min_max", low, high, clip=pack.clip_outliers, flat="equal")
    if (found := max(scale.width, sum(sizes.values()))) != width:
        raise CheckpointError(
            f"{before.path.parent}: config.json has a state of {width} values, but its statistics have {found}"
        )
    if rest := width - sum(sizes.values()):
        sizes["rest_of_state" if sizes else "state"] = rest
    ends = np.cumsum(list(sizes.values())).tolist()
    return [
        StateGroup(key, scale.columns(end - size, end)) for (key, size), end in zip(sizes.items(), ends, strict=True)
    ]


def _flat_actions(after: GrootSteps, width: int) -> ActionGroup:
    step = after.need(DecodeFlat)
    if not step.normalize_min_max:
        return ActionGroup("joint", Scale.identity(width))
    scale = Scale.of("min_max", *_saved_range(after, ACTION), clip=step.clip_normalized_action, flat="equal")
    return ActionGroup("joint", scale)


def _grouped_actions(step: DecodeGroups, horizon: int, where: str) -> list[ActionGroup]:
    if (action := step.modality_config.action) is None:
        raise CheckpointError(f"{where}: modality_config has no action")
    if action.relative() and not step.use_relative_action:
        raise CheckpointError(
            f"{where}: LeRobot trains {list(action.relative())} as relative actions, "
            "but without use_relative_action it would run them as absolute ones"
        )

    def scale(kind: str, key: str, mode: Mode) -> Scale:
        statistics = _first_steps(getattr(step.raw_stats, kind).get(key), horizon)
        pair = read_statistics(statistics, mode, f"{where}: {kind} > {key}", horizon)
        return Scale.of(mode, *pair, clip=True, flat="equal")

    def group(key: str, config: ActionConfig | None) -> ActionGroup:
        if config is None:
            return ActionGroup(key, scale("action", key, "quantiles" if step.use_percentiles else "min_max"))
        relative = scale("relative_action", key, "min_max")
        return ActionGroup(key, relative, config.state_key or key, config.pose(f"{where}: {key}"))

    return [group(key, action.relative().get(key)) for key in action.modality_keys]


def _first_steps(statistics: Any, steps: int) -> Any:
    """LeRobot computes statistics for all of the network's steps, and may run fewer."""
    if not isinstance(statistics, dict):
        return statistics
    return {
        name: rows[:steps] if isinstance(rows, list) and rows and isinstance(rows[0], list) else rows
        for name, rows in statistics.items()
    }


def _gripper(actions: list[ActionGroup], named: bool, where: str) -> list[int]:
    names = [group.name for group in actions for _ in range(group.scale.width)]
    if not named:  # LeRobot takes the last of at least seven columns, and otherwise none.
        return [len(names) - 1] if len(names) >= 7 else []
    if names.count("gripper") != 1:
        raise CheckpointError(f"{where}: the LIBERO transform needs an action group 'gripper' of one value")
    return [names.index("gripper")]
