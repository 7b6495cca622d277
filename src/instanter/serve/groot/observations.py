"""From a batch of GR00T's observations to calls of the policy, and from its chunks to GR00T's actions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from instanter.errors import InputError
from instanter.robots.groot.joints import at_moment
from instanter.robots.spec import PolicySpec
from instanter.serve.requests import Call, read_deadline

_OPTIONS = ("seed", "noise", "deadline_ms")
_OTHER_TASK_KEY = "annotation.human.coarse_action"
"""In the flat form, NVIDIA's server reads this in preference to `task`."""


class Observations:
    """The data of `get_action`: nested, or in the flat form of NVIDIA's simulator wrapper. Other keys are ignored."""

    def __init__(self, data: Any, most_rows: int) -> None:
        if not isinstance(data, dict) or "observation" not in data or not set(data) <= {"observation", "options"}:
            raise InputError(f"data: expected a map of 'observation' and perhaps 'options', found {_found(data)}")
        self._given, self._options, self._most_rows = data["observation"], _options(data.get("options")), most_rows
        if not isinstance(self._given, dict):
            raise InputError(f"observation: expected a map, found {_found(self._given)}")
        self._flat = not isinstance(self._given.get("video"), dict)

    def calls(self, spec: PolicySpec) -> list[Call]:
        """One for each row of the batch."""
        frames, groups = self._frames(spec), self._state_groups(spec)
        prompts = self._prompts(spec.modalities["language"]["modality_keys"][0])
        sizes = {f"video {name}": len(each) for name, each in frames.items()}
        sizes |= {f"state {key}": len(each) for key, each in groups.items()} | {"language": len(prompts)}
        if (noise := self._options.get("noise")) is not None:
            sizes["noise"] = len(noise)
        if len(set(sizes.values())) > 1:
            raise InputError(f"expected one batch size, found {sizes}")
        if not 1 <= len(prompts) <= self._most_rows:
            raise InputError(f"expected a batch of 1 to {self._most_rows}, the queue's limit, found {len(prompts)}")
        states = np.concatenate(list(groups.values()), axis=2)
        deadline_s, calls = read_deadline(self._options.get("deadline_ms")), []
        for row, prompt in enumerate(prompts):
            arguments = {
                "images": {name: each[row] for name, each in frames.items()},
                "state": states[row].reshape(-1),
                "prompt": prompt,
                "seed": self._options.get("seed"),
                "noise": None if noise is None else noise[row],
            }
            calls.append(Call(arguments, deadline_s, None))
        return calls

    def actions(self, chunks: Sequence[np.ndarray], spec: PolicySpec) -> dict[str, np.ndarray]:
        """float32 [B, horizon, width] for each group, named in the form that the observation had."""
        parts = np.split(np.stack(chunks), np.cumsum(list(spec.action_groups.values()))[:-1], axis=2)
        prefix = "action." if self._flat else ""
        return {prefix + key: part for key, part in zip(spec.action_groups, parts, strict=True)}

    def _frames(self, spec: PolicySpec) -> dict[str, np.ndarray]:
        """[B, height, width, 3] for each of the policy's cameras."""
        deltas = spec.modalities["video"]["delta_indices"]
        frames: dict[str, np.ndarray] = {}
        for key in spec.modalities["video"]["modality_keys"]:
            video = self._value("video", key)
            if not _is_array(video, 5) or video.dtype != np.uint8 or video.shape[1::3] != (len(deltas), 3):
                raise InputError(f"video {key}: expected uint8 [B, {len(deltas)}, H, W, 3], found {_found(video)}")
            frames |= {at_moment(key, delta): video[:, moment] for moment, delta in enumerate(deltas)}
        return frames

    def _state_groups(self, spec: PolicySpec) -> dict[str, np.ndarray]:
        moments, groups = len(spec.modalities["state"]["delta_indices"]), {}
        for key, width in spec.state_groups.items():
            groups[key] = group = self._value("state", key)
            if not _is_array(group, 3) or group.shape[1:] != (moments, width):
                raise InputError(f"state {key}: expected float32 [B, {moments}, {width}], found {_found(group)}")
        return groups

    def _prompts(self, key: str) -> list[str]:
        if self._flat and key == "task" and _OTHER_TASK_KEY in self._given:
            key = _OTHER_TASK_KEY
        given = rows = self._value("language", key)
        if isinstance(given, np.ndarray) and given.dtype.kind == "U":
            rows = _texts(given)
        rows = [rows] if isinstance(rows, str) else rows
        if isinstance(rows, list):
            prompts = [row[0] if isinstance(row, list) and len(row) == 1 else row for row in rows]
            if all(isinstance(prompt, str) for prompt in prompts):
                return prompts
        raise InputError(f"language {key}: expected one string for each row of the batch, found {_found(given)}")

    def _value(self, modality: str, key: str) -> Any:
        if self._flat:
            within, where, key = self._given, "observation", key if modality == "language" else f"{modality}.{key}"
        else:
            within, where = self._given.get(modality), f"observation[{modality!r}]"
        if not isinstance(within, dict) or key not in within:
            raise InputError(f"{where}: expected a map with the key {key!r}, found {_found(within)}")
        return within[key]


def _options(given: Any) -> dict[str, Any]:
    """Some forks take options that change the actions, such as those of real-time chunking. None is passed over."""
    if given is None:
        return {}
    if not isinstance(given, dict) or not all(key in _OPTIONS for key in given):
        raise InputError(f"options: expected a map with any of {list(_OPTIONS)}, found {_found(given)}")
    if given.get("noise") is not None and not _is_array(given["noise"], 3):
        raise InputError(f"noise: expected float32 [B, horizon, width], found {_found(given['noise'])}")
    return given


def _texts(array: np.ndarray) -> Any:
    """`tolist` alone does not check that the code points are valid."""
    try:
        array.tobytes().decode("utf-32-be" if array.dtype.str[0] == ">" else "utf-32-le")
    except UnicodeDecodeError as error:
        raise InputError(f"the prompt is not valid Unicode: {error}") from None
    return array.tolist()


def _is_array(value: Any, axes: int) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == axes and value.dtype.kind in "iuf"


def _found(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype} {list(value.shape)}"
    if isinstance(value, dict):
        return f"the keys {list(value)!s:.1000}"
    return f"a list of {len(value)}" if isinstance(value, list) else type(value).__name__
