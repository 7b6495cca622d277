"""What calibration saw, and its file. It holds magnitudes and not scales, so that it outlives the FP8 constants."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from instanter.checkpoints.files import read_arrays, read_bytes, read_header, typed_path
from instanter.checkpoints.writing import check_place, whole_file
from instanter.errors import CheckpointError, InputError

VERSION = 1
HOW_TO_CALIBRATE = "instanter calibrate CHECKPOINT --observations PATH --output FILE"

_KEY = "instanter.calibration"


@dataclass(frozen=True)
class Calibration:
    fingerprint: str
    """Of the weights, as `Policy.fingerprint`."""
    observations: int
    steps: int
    cameras: tuple[str, ...]
    magnitudes: dict[str, np.ndarray]
    """For each `Project` by name, the largest magnitude in each channel of its matmul's operand: float32 [inputs]."""


def destination(output: str | os.PathLike[str]) -> Path:
    """Where a calibration may be written. Only another one is replaced, since a slip could name the weights."""
    path = _path("output", output)
    check_place(path)
    if path.exists() and not (path.is_file() and (not path.stat().st_size or _KEY.encode() in read_bytes(path, 256))):
        raise InputError(f"{path} exists and is not a calibration; delete it or name another file")
    return path.resolve()


def write_calibration(calibration: Calibration, path: Path) -> None:
    header = {"version": VERSION, **_facts(calibration), "checksum": _checksum(calibration)}
    try:
        with whole_file(path) as file:
            file.write(save(calibration.magnitudes, {_KEY: json.dumps(header)}))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def read_calibration(source: str | os.PathLike[str]) -> Calibration:
    path = _path("calibration", source)
    read_header(path)
    with safe_open(path, framework="np") as file:
        text = (file.metadata() or {}).get(_KEY)
    if text is None:
        raise CheckpointError(f"{path} is not a calibration. Make one with `{HOW_TO_CALIBRATE}`.")
    damaged = CheckpointError(f"{path} is a damaged calibration. Copy it again, or run `{HOW_TO_CALIBRATE}`.")
    try:
        header = json.loads(text)
        if header["version"] > VERSION:
            raise CheckpointError(
                f"{path} has format version {header['version']}, and this Instanter reads version {VERSION}. "
                "Upgrade Instanter, or calibrate again."
            )
        calibration = Calibration(
            header["fingerprint"], header["observations"], header["steps"], tuple(header["cameras"]), read_arrays(path)
        )
        if header["version"] != VERSION or header["checksum"] != _checksum(calibration):
            raise damaged
    except (ValueError, KeyError, TypeError):
        raise damaged from None
    if not all(np.isfinite(each).all() and (each >= 0).all() for each in calibration.magnitudes.values()):
        raise damaged
    return calibration


def _path(argument: str, given: str | os.PathLike[str]) -> Path:
    if given == "" or not isinstance(given, str | os.PathLike):
        raise InputError(f"{argument}: expected a file's path, found {given!r:.60}")
    return typed_path(given)


def _facts(calibration: Calibration) -> dict[str, object]:
    return {name: getattr(calibration, name) for name in ("fingerprint", "observations", "steps", "cameras")}


def _checksum(calibration: Calibration) -> str:
    """safetensors has none, and a flipped bit in a magnitude would otherwise pass for a measurement."""
    digest = hashlib.sha256(json.dumps(_facts(calibration)).encode())
    for name, values in sorted(calibration.magnitudes.items()):
        digest.update(f"{name} {values.dtype} {values.shape}".encode() + values.tobytes())
    return digest.hexdigest()
