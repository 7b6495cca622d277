"""Checking what callers pass, before any of it can reach a robot."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from PIL import Image

from instanter.errors import InputError
from instanter.robots.arrays import as_array


def positive(value: Any, what: str, *, finite: bool = True) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0 or (finite and value == np.inf):
        raise InputError(f"{what}: expected a number above 0, found {value!r:.40}")
    return float(value)


def per_joint(value: Any, what: str, joints: Sequence[str], *, absent: float | None = None) -> np.ndarray:
    """float32 [joints], from a list in the policy's order or a mapping by name.

    With `absent`, one number may stand for all joints, and a mapping may leave some out.
    """
    if isinstance(value, Mapping):
        if set(value) - set(joints) or (absent is None and len(value) < len(joints)):
            raise InputError(f"{what}: expected the joints {list(joints)}, found {list(value)}")
        value = [value.get(name, absent) for name in joints]
    array = as_array(value, what)
    if array.dtype.kind not in "iuf" or (array.shape != (len(joints),) and (array.ndim or absent is None)):
        raise InputError(f"{what}: expected a number for each of {list(joints)}, found {value!r:.80}")
    array = np.broadcast_to(array, len(joints)).astype(np.float32)
    if np.isnan(array).any() or (absent is None and np.isinf(array).any()):
        raise InputError(f"{what}: expected finite numbers, found {array.tolist()}")
    return array


def frames_of(images: Any) -> dict[str, np.ndarray]:
    """Views where possible. The policy checks the names, shapes and types."""
    if not isinstance(images, Mapping):
        raise InputError(f"images must map camera names to frames, got {type(images).__name__}")
    for name, frame in images.items():
        # As an array, a YCbCr or HSV picture would pass for RGB.
        if isinstance(frame, Image.Image) and frame.mode != "RGB":
            raise InputError(f"camera {name!r}: expected an RGB picture, got mode {frame.mode}; use .convert('RGB')")
    return {name: as_array(frame, f"camera {name!r}") for name, frame in images.items()}
