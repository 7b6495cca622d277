"""From `load_model`'s arguments to an opened checkpoint, with every argument checked before any weight is read."""

import difflib
import inspect
import logging
import os
from pathlib import Path
from typing import Any

import torch

from instanter.checkpoints.locate import locate
from instanter.errors import HardwareError, InputError
from instanter.hardware import GPUS
from instanter.models.pipeline import Pipeline
from instanter.registry import detect_config, resolve_pipeline_class
from instanter.runtime.calibration import HOW_TO_CALIBRATE, Calibration, read_calibration

PRECISIONS = {"float32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.bfloat16}
"""The type that weights are read in. FP8 quantises some of them afterwards."""
_FIRST_WITH_FP8 = (8, 9)
_SPELLINGS = {"fp32": "float32", "f32": "float32", "bfloat16": "bf16"}


def resolve_precision(precision: str, arch: str) -> str:
    if precision == "auto":
        return "float32" if arch == "cpu" else "bf16"
    name = _SPELLINGS.get(str(precision), str(precision))
    if name not in PRECISIONS:
        raise InputError(f"precision: expected auto, float32, bf16 or fp8, found {precision!r}")
    if name == "fp8" and arch != "cpu" and (capability := min(GPUS[arch].capabilities)) < _FIRST_WITH_FP8:
        raise HardwareError(
            f"{arch} has no FP8: its compute capability is {capability[0]}.{capability[1]}, and FP8 needs 8.9 or "
            'later. Use bf16, or simulate FP8 with hardware="cpu" (--hardware cpu)'
        )
    return name


def open_calibration(file: str | os.PathLike[str] | None, precision: str, jacobian: bool) -> Calibration | None:
    """The calibration, if one is named, once the arguments that bear on FP8 are known to agree."""
    if precision == "fp8" and jacobian:
        raise InputError("jacobian does not go with precision fp8, whose rounding has no gradient")
    if file is not None and precision != "fp8":
        raise InputError(f"calibration is for precision fp8, and the precision is {precision}")
    return None if file is None else read_calibration(file)


def require_calibration(precision: str, calibration: Calibration | None) -> None:
    if precision == "fp8" and calibration is None:
        raise InputError(
            f"precision fp8 needs a calibration. Make one from your robot's observations with `{HOW_TO_CALIBRATE}`, "
            "and pass it as calibration=FILE (--calibration FILE)"
        )


def is_tuned(arch: str, precision: str) -> bool:
    """Whether kernels and graphs are used. float32 stays plain PyTorch on a GPU too: it is the reference."""
    return arch != "cpu" and precision != "float32"


def open_pipeline(
    checkpoint: str | os.PathLike[str], config: str | None, framework: str, arch: str, options: dict[str, Any]
) -> tuple[Path, Pipeline]:
    kind = None if config is None else resolve_pipeline_class(config, framework, arch)  # Before any download.
    folder = locate(checkpoint)
    if kind is None:
        config = detect_config(folder)
        kind = resolve_pipeline_class(config, framework, arch)
    parameters = inspect.signature(kind).parameters.values()
    known = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    for name in options:
        if name not in known:
            hint = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(name, known, 1))
            raise InputError(f"{config} has no option {name!r}; it has: {', '.join(known) or 'none'}.{hint}")
    return folder, kind(folder, **options)


def prepare(pipeline: Pipeline) -> None:
    """Open what running needs and describing does not, and state what was assumed."""
    pipeline.processor.prepare()
    for notice in pipeline.notices:
        logging.getLogger("instanter").warning(notice)
