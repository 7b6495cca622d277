"""Where in a dataset each part of an observation lies, with GR00T's `meta/modality.json` and earlier moments."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from instanter.errors import InputError
from instanter.robots.datasets.keys import Features, camera_features, state_features
from instanter.robots.groot.joints import at_moment
from instanter.robots.spec import PolicySpec

MODALITY = "meta/modality.json"


class Column(NamedTuple):
    feature: str
    moment: int = 0
    """In frames from the observation's own."""
    entries: slice = slice(None)


class Columns(NamedTuple):
    cameras: dict[str, Column]
    state: list[Column]
    task: str
    """The feature that holds the prompt's number."""


def find_columns(features: Features, spec: PolicySpec, modality: Mapping[str, Any]) -> Columns:
    """`modality` is the dataset's `MODALITY`, if it has one."""
    if not spec.modalities:
        cameras = {name: Column(key) for name, key in camera_features(features, spec).items()}
        return Columns(cameras, list(map(Column, state_features(features, spec))), "task_index")
    # A policy with keys of its own is LeRobot's, which reads no `MODALITY` and trains on the current frame alone.
    video, lerobot = spec.modalities["video"], bool(spec.camera_keys)
    modality = {} if lerobot else modality
    keys = {key: entry["original_key"] for key, entry in modality.get("video", {}).items() if "original_key" in entry}
    current = PolicySpec(tuple(video["modality_keys"]), (), 1, (), camera_keys=spec.camera_keys or keys)
    cameras = {
        at_moment(name, moment): Column(key, 0 if lerobot else moment)
        for name, key in camera_features(features, current, advice="").items()
        for moment in video["delta_indices"]
    }
    parts = _state_parts(features, spec, modality) if spec.uses_state else []
    state = [part._replace(moment=moment) for moment in spec.modalities["state"]["delta_indices"] for part in parts]
    language = spec.modalities["language"]["modality_keys"][0]
    annotation = modality.get("annotation", {}).get(language.removeprefix("annotation."))
    return Columns(cameras, state, "task_index" if annotation is None else annotation.get("original_key", language))


def _state_parts(features: Features, spec: PolicySpec, modality: Mapping[str, Any]) -> list[Column]:
    """Of one moment."""
    if "state" not in modality:
        names = spec.state_names[-sum(spec.state_groups.values()) :]
        return list(map(Column, state_features(features, PolicySpec((), (), 1, names, state_keys=spec.state_keys))))
    parts = []
    for name, width in spec.state_groups.items():
        if (entry := modality["state"].get(name)) is None:
            raise InputError(f"expected the state's group {name!r} in {MODALITY}, found {list(modality['state'])}")
        key, entries = entry.get("original_key", "observation.state"), slice(entry["start"], entry["end"])
        if (found := len(range(math.prod(features[key]["shape"]))[entries])) != width:
            raise InputError(f"expected {width} values in the state's group {name!r}, but {MODALITY} gives it {found}")
        parts.append(Column(key, entries=entries))
    return parts
