"""The robot that a LeRobot folder describes: its cameras and joints, from the saved features, steps and statistics."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from pydantic import BaseModel, NonNegativeInt

from instanter.checkpoints.files import read_arrays, read_object, typed_path
from instanter.errors import CheckpointError, InputError
from instanter.robots.frames import Cameras
from instanter.robots.joints import Joints, numbered
from instanter.robots.lerobot.steps import Absolute, Feature, Normalizer, Relative, Rename, SavedSteps
from instanter.robots.scaling import Mode, Scaling, read_pair

STATE, ACTION = "observation.state", "action"
_EMPTY_CAMERA = "observation.images.empty_camera_"


class RobotConfig(BaseModel):
    """The part of `config.json` that describes the robot."""

    input_features: dict[str, Feature]
    output_features: dict[str, Feature]
    normalization_mapping: dict[str, str] = {}
    action_feature_names: list[str] | list[list[str]] | None = None
    use_relative_actions: bool = False
    empty_cameras: NonNegativeInt = 0


def camera_keys(config: RobotConfig, before: SavedSteps) -> tuple[dict[str, str], dict[str, str]]:
    """The robot's observation keys by short name: those that the network reads, in its order, and those it ignores."""
    slots = [key for key, feature in config.input_features.items() if feature.type == "VISUAL"]
    slots += [key for index in range(config.empty_cameras) if (key := f"{_EMPTY_CAMERA}{index}") not in slots]
    renames = (before.find(Rename) or Rename()).rename_map
    used = []
    for slot in slots:
        sources = [source for source, target in renames.items() if target == slot]
        if len(sources) > 1:
            raise CheckpointError(f"{before.path}: rename_map sends all of {sources} to {slot}; expected one")
        # A slot that nothing fills is masked, which is the same as leaving it out.
        if sources or not (slot in renames or slot.startswith(_EMPTY_CAMERA)):
            used.append(sources[0] if sources else slot)
    if not used:
        raise CheckpointError(f"{before.path.parent}: config.json has no camera among {list(config.input_features)}")
    unused = [key for key in renames if key not in used and key.startswith("observation.image")]
    names = {key: key.removeprefix("observation.").removeprefix("images.") for key in used + unused}
    if len(set(names.values())) < len(names):
        names = {key: key for key in names}
    return {names[key]: key for key in used}, {names[key]: key for key in unused}


def read_cameras(config: RobotConfig, before: SavedSteps) -> Cameras:
    mode = before.need(Normalizer).norm_map.get("VISUAL", "IDENTITY")
    if mode != "IDENTITY":
        raise CheckpointError(f"{before.path}: normalising VISUAL features by {mode} is not implemented, only IDENTITY")
    used, unused = camera_keys(config, before)
    return Cameras(tuple(used), tuple(unused))


def find_statistics(given: str | os.PathLike[str]) -> Path:
    """A data set's `meta/stats.json`, by its path or that of a folder above it, or a step's saved safetensors file."""
    path = typed_path(given)
    for candidate in (path, path / "stats.json", path / "meta" / "stats.json"):
        if candidate.is_file():
            return candidate
    raise CheckpointError(f"statistics: expected a data set's stats.json or a saved step's safetensors file at {path}")


def read_joints(
    config: RobotConfig, before: SavedSteps, after: SavedSteps, statistics: Path | None, padded_width: int
) -> Joints:
    """`statistics`, if given, replaces the files that the steps name."""
    folder = before.path.parent
    if STATE not in config.input_features or ACTION not in config.output_features:
        found = [*config.input_features, *config.output_features]
        raise CheckpointError(f"{folder}: config.json must have the features {STATE} and {ACTION}, found {found}")
    # A data set's statistics go by its own names, and a saved step's by the model's.
    stored = before.source_of if statistics and statistics.suffix == ".json" else str
    state = _scaling(config, before, statistics, STATE, stored(STATE))
    action = _scaling(config, after, statistics, ACTION, stored(ACTION))
    if statistics and state.mode == action.mode == "identity":
        raise InputError(f"statistics does not apply to {folder}, whose saved steps normalise nothing")
    # A fine-tune inherits the state feature of its base model; its own saved statistics have the robot's width.
    declared = config.input_features[STATE].shape, config.output_features[ACTION].shape
    if (statistics and declared[0] not in ([state.width], [padded_width])) or declared[1] != [action.width]:
        raise CheckpointError(
            f"{folder}: config.json gives the state and the action the shapes {declared[0]} and {declared[1]}, "
            f"but their statistics have {state.width} and {action.width} columns"
        )

    if state.mode == "identity" and state.width == padded_width != action.width and not _saved_width(before):
        raise CheckpointError(
            f"{folder}: the state has no statistics, and its shape in config.json, [{padded_width}], is the base "
            f"model's padding. Set input_features > {STATE} > shape to the robot's own width"
        )

    relative = before.find(Relative)
    # Steps that are on need no word from config.json: a fine-tune inherits them whatever it says.
    if bool(relative) != bool(after.find(Absolute)) or (config.use_relative_actions and not relative):
        raise CheckpointError(
            f"{folder}: the files disagree on relative actions: use_relative_actions is {config.use_relative_actions} "
            f"in config.json, the relative step is {'on' if relative else 'off'} "
            f"and the absolute step is {'on' if after.find(Absolute) else 'off'}"
        )
    columns = relative.columns(action.width) if relative else ()
    if columns and columns[-1] >= state.width:
        raise CheckpointError(f"{folder}: action column {columns[-1]} is relative, but the state has {state.width}")

    listed = config.action_feature_names or (relative.action_names if relative else None) or []
    names = tuple(name for entry in listed for name in ([entry] if isinstance(entry, str) else entry))
    if len(names) != action.width:
        names = numbered("joint", action.width)
    # LeRobot's arms report the motor positions that they are commanded by, in the same order.
    mirrored = state.width == action.width and all(name.endswith(".pos") for name in names)
    return Joints(names if mirrored else numbered("state", state.width), names, state, action, columns)


def _scaling(config: RobotConfig, steps: SavedSteps, given: Path | None, key: str, stored: str) -> Scaling:
    step, kind = steps.need(Normalizer), "STATE" if key == STATE else "ACTION"
    feature = (config.input_features if key == STATE else config.output_features)[key]
    if kind not in step.norm_map and (trained := config.normalization_mapping.get(kind, "IDENTITY")) != "IDENTITY":
        raise CheckpointError(f"{steps.path}: norm_map has no entry for {kind}, but config.json gives it {trained}")
    mode = cast(Mode, step.norm_map.get(kind, "IDENTITY").lower())
    chosen = step.normalize_observation_keys
    if mode == "identity" or (key == STATE and chosen is not None and key not in chosen):
        return Scaling.identity((key == STATE and _saved_width(steps)) or (feature.shape[-1] if feature.shape else 1))
    path = given or steps.statistics
    statistics = _statistics_of(stored, path) if path else {}
    # LeRobot would pass the values through as they are in either case.
    if not statistics or not (given or key == ACTION or key in step.features):
        raise CheckpointError(
            f"{steps.path} normalises by {mode}, but {path or 'the folder'} gives it no statistics for {stored}. "
            "Base models are saved without any: pass statistics= with the training data set's meta/stats.json"
        )
    return Scaling.lerobot(mode, *read_pair(statistics, mode, f"{path}: {stored}"), step.eps)


def _saved_width(steps: SavedSteps) -> int:
    """The state's width by the statistics that training saves even when it normalises nothing; 0 without them."""
    saved = _statistics_of(STATE, steps.statistics) if steps.statistics and steps.statistics.exists() else {}
    return max((values.size for values in saved.values()), default=0)


def _statistics_of(key: str, path: Path) -> Mapping[str, Any]:
    if path.suffix == ".json":
        found = read_object(path).get(key)
        return found if isinstance(found, dict) else {}
    parts = ((name.rpartition("."), values) for name, values in read_arrays(path).items())
    return {statistic: values for (owner, _, statistic), values in parts if owner == key}
