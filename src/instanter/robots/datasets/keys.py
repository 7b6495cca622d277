"""Which of a dataset's features are a policy's cameras and state. Names decide, never order."""

import math
from collections.abc import Mapping
from typing import Any

from instanter.errors import InputError
from instanter.robots.spec import PolicySpec

Features = Mapping[str, Mapping[str, Any]]
"""`features` in LeRobot's `meta/info.json`."""

_PICTURES = ("image", "video")
_FEWER_CAMERAS = ". If the robot lacks a camera, name those that it has in cameras="


def camera_features(features: Features, spec: PolicySpec, advice: str = _FEWER_CAMERAS) -> dict[str, str]:
    """The feature for each of the policy's cameras."""
    offered = [key for key, feature in features.items() if feature["dtype"] in _PICTURES]
    wanted = {name: spec.camera_keys.get(name, name) for name in spec.cameras}
    return _match(wanted, offered, "cameras", advice)


def state_features(features: Features, spec: PolicySpec) -> list[str]:
    """The features that make up the state, in its order. Empty for a policy that does not use one."""
    if not spec.uses_state:
        return []
    widths = spec.state_keys or {"state": len(spec.state_names)}
    offered = [key for key, feature in features.items() if feature["dtype"].startswith(("float", "int", "uint"))]
    found = _match({key: key for key in widths}, offered, "state")
    for key, width in widths.items():
        if math.prod(shape := features[found[key]]["shape"]) != width:
            raise InputError(f"expected {width} values of state in the dataset's {found[key]}, found the shape {shape}")
    names = [name for key in found.values() for name in _entry_names(features[key])]
    if sorted(names) == sorted(spec.state_names) and names != list(spec.state_names):
        raise InputError(f"expected the state in the order {list(spec.state_names)}, but the dataset has {names}")
    return list(found.values())


def _match(wanted: Mapping[str, str], offered: list[str], what: str, advice: str = "") -> dict[str, str]:
    found: dict[str, str] = {}
    for name, key in wanted.items():
        matches = [key] if key in offered else [each for each in offered if _short(each) in (name, _short(key))]
        if len(matches) != 1 or matches[0] in found.values():
            raise InputError(
                f"expected the {what} {list(wanted.values())}, but the dataset has {offered}: "
                f"{'no one feature' if matches else 'nothing'} there stands for {name!r}{advice}"
            )
        found[name] = matches[0]
    return found


def _short(key: str) -> str:
    return key.replace("/", ".").removeprefix("observation.").removeprefix("images.").removeprefix("state.")


def _entry_names(feature: Mapping[str, Any]) -> list[str]:
    """Older datasets group the names, as in `{"motors": [...]}` or `[[...]]`."""
    names = feature.get("names") or []
    groups = names.values() if isinstance(names, dict) else names
    return [str(name) for group in groups for name in (group if isinstance(group, list) else [group])]
