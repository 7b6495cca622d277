"""End-effector poses as flat vectors, and as the 4x4 transforms in which they compose."""

from typing import Literal

import numpy as np

Form = Literal["xyz+rot6d", "xyz+rotvec", "matrix"]
"""`rot6d` is a rotation's first two rows. `matrix` is the whole transform, row after row."""

WIDTHS: dict[Form, int] = {"xyz+rot6d": 9, "xyz+rotvec": 6, "matrix": 16}

_NEXT, _LAST = np.array([1, 2, 0]), np.array([2, 0, 1])
_SHORTEST = 1e-9
"""A row that is shorter than this has no direction."""


def transforms_of(poses: np.ndarray, form: Form) -> np.ndarray:
    """[poses, width] to [poses, 4, 4]. Each rotation is made proper, and is NaN if the numbers describe none."""
    transforms = np.zeros((len(poses), 4, 4))
    if form == "matrix":
        given = poses.reshape(-1, 4, 4)
        rotations, transforms[:, :3, 3] = _nearest_rotations(given[:, :3, :3]), given[:, :3, 3]
    else:
        rotations = (_from_rows if form == "xyz+rot6d" else _from_vectors)(poses[:, 3:])
        transforms[:, :3, 3] = poses[:, :3]
    transforms[:, :3, :3], transforms[:, 3, 3] = rotations, 1
    return transforms


def poses_of(transforms: np.ndarray, form: Form) -> np.ndarray:
    """The inverse of `transforms_of`. A rotation vector turns by at most half a circle."""
    if form == "matrix":
        return transforms.reshape(-1, 16)
    rotations = transforms[:, :2, :3].reshape(-1, 6) if form == "xyz+rot6d" else _to_vectors(transforms[:, :3, :3])
    return np.concatenate([transforms[:, :3, 3], rotations], 1)


def _lengths(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt((vectors * vectors).sum(1, keepdims=True))


def _unit(vectors: np.ndarray) -> np.ndarray:
    lengths = _lengths(vectors)
    return vectors / np.where(lengths > _SHORTEST, lengths, np.nan)


def _from_rows(rows: np.ndarray) -> np.ndarray:
    """Gram-Schmidt."""
    first = _unit(rows[:, :3])
    second = _unit(rows[:, 3:] - (first * rows[:, 3:]).sum(1, keepdims=True) * first)
    third = first[:, _NEXT] * second[:, _LAST] - first[:, _LAST] * second[:, _NEXT]
    return np.concatenate([first, second, third], 1).reshape(-1, 3, 3)


def _from_vectors(vectors: np.ndarray) -> np.ndarray:
    """Rodrigues' formula, with `sinc` so that it holds at zero."""
    cross = np.zeros((len(vectors), 3, 3))
    cross[:, _LAST, _NEXT], cross[:, _NEXT, _LAST] = vectors, -vectors
    turns = _lengths(vectors)[..., None] / np.pi
    return np.eye(3) + np.sinc(turns) * cross + np.sinc(turns / 2) ** 2 / 2 * (cross @ cross)


def _to_vectors(rotations: np.ndarray) -> np.ndarray:
    # Each row of `outer` is a multiple of the quaternion (x, y, z, w). The largest multiple is the most exact.
    outer, trace = np.empty((len(rotations), 4, 4)), np.einsum("nii->n", rotations)
    outer[:, :3, :3] = rotations + rotations.swapaxes(1, 2) + (1 - trace)[:, None, None] * np.eye(3)
    outer[:, 3, :3] = outer[:, :3, 3] = rotations[:, _LAST, _NEXT] - rotations[:, _NEXT, _LAST]
    outer[:, 3, 3] = 1 + trace
    quaternions = _unit(outer[np.arange(len(outer)), np.einsum("nii->ni", outer).argmax(1)])
    axes, cosines = quaternions[:, :3], quaternions[:, 3:]
    halves = np.arctan2(_lengths(axes), np.abs(cosines))
    return axes * np.where(cosines < 0, -2, 2) / np.sinc(halves / np.pi)


def _nearest_rotations(matrices: np.ndarray) -> np.ndarray:
    matrices = np.where(np.isfinite(matrices).all((1, 2), keepdims=True), matrices, 0)
    left, _, right = np.linalg.svd(matrices)
    return np.where(np.linalg.det(matrices)[:, None, None] > 0, left @ right, np.nan)
