"""openpi's statistics files: `assets/<asset id>/norm_stats.json`."""

import os
from pathlib import Path

import numpy as np

from instanter.checkpoints.files import read_object, typed_path
from instanter.errors import CheckpointError
from instanter.robots.scaling import Mode, Scaling, read_pair

FILE = "norm_stats.json"


def asset_files(checkpoint: Path) -> dict[str, Path]:
    """The checkpoint's statistics by asset id, which may contain slashes."""
    assets = checkpoint / "assets"
    folders = (Path(folder) for folder, _, files in os.walk(assets, followlinks=True) if FILE in files)
    return {folder.relative_to(assets).as_posix(): folder / FILE for folder in sorted(folders)}


def find_statistics(checkpoint: Path, asset_id: str | None, given: str | os.PathLike[str] | None) -> Path:
    """The file to use. `given`, the user's choice, is one of the checkpoint's asset ids, a file, or its folder."""
    files = asset_files(checkpoint)
    held = f"statistics for the asset ids {list(files)}" if files else "no statistics"
    if given is not None:
        path = files.get(str(given), typed_path(given))
        path = path / FILE if path.is_dir() else path
        if not path.is_file():
            raise CheckpointError(f"there is no statistics file {path}; {checkpoint} holds {held}")
        return path
    if asset_id in files:
        return files[asset_id]
    if asset_id is None and len(files) == 1:
        return next(iter(files.values()))
    wanted = "names no asset_id" if asset_id is None else f"needs assets/{asset_id}/{FILE}"
    choices = "one of those ids or " if files else ""
    raise CheckpointError(
        f"the recipe {wanted}, but {checkpoint} holds {held}. "
        f"Pass statistics= with {choices}the path of the {FILE} that the model was trained with"
    )


def read_scaling(path: Path, key: str, mode: Mode, width: int, padded_width: int) -> Scaling:
    """The scaling of `key`, "state" or "actions", for a vector of `width` values.

    Statistics may run on past the vector, over padding. Those at the network's full `padded_width` may also cover other
    robots of a mixed data set. Any other extra column is a joint that the recipe has left out.
    """
    first, second = _read(path, key, mode)
    used = used_columns(path, key, mode)
    if len(first) < width or (used > width and len(first) != padded_width):
        raise CheckpointError(
            f"the recipe has {width} columns of {key}, but {path} has statistics for {len(first)}. "
            "Use the recipe and the statistics that the model was trained with"
        )
    if key == "actions" and not used:
        raise CheckpointError(f"{path}: the statistics of the actions are all zero")
    return Scaling.openpi(mode, first[:width], second[:width])


def used_columns(path: Path, key: str, mode: Mode) -> int:
    """The width of the statistics without their trailing zeros."""
    first, second = _read(path, key, mode)
    return int(np.flatnonzero((first != 0) | (second != 0)).max(initial=-1)) + 1


def _read(path: Path, key: str, mode: Mode) -> tuple[np.ndarray, np.ndarray]:
    groups = read_object(path).get("norm_stats")
    if not isinstance(groups, dict):
        raise CheckpointError(f"{path} is not an openpi statistics file: it has no 'norm_stats' section")
    if not isinstance(groups.get(key), dict):
        raise CheckpointError(f"{path} has no statistics for {key!r}, only for {list(groups)}")
    return read_pair(groups[key], mode, f"{path}: {key}")
