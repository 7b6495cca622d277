"""From `load_model`'s arguments to an opened checkpoint, with every argument checked before any weight is read."""

import difflib
import inspect
import os
from pathlib import Path
from typing import Any

import torch

from instanter.checkpoints.locate import locate
from instanter.errors import InputError
from instanter.models.pipeline import Pipeline
from instanter.registry import detect_config, resolve_pipeline_class

PRECISIONS = {"float32": torch.float32, "bf16": torch.bfloat16}
_SPELLINGS = {"fp32": "float32", "f32": "float32", "bfloat16": "bf16"}


def resolve_precision(precision: str, arch: str) -> str:
    if precision == "auto":
        return "float32" if arch == "cpu" else "bf16"
    name = _SPELLINGS.get(str(precision), str(precision))
    if name not in PRECISIONS:
        raise InputError(f"precision: expected auto, {' or '.join(PRECISIONS)}, found {precision!r}")
    return name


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
