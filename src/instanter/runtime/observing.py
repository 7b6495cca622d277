"""`calibrate`: run the plain model on a user's observations, and note how large each matmul's operand gets."""

import os
import sys
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from instanter.errors import InputError, InstanterError
from instanter.hardware import resolve_hardware
from instanter.models.pipeline import Pipeline
from instanter.ops import Project
from instanter.ops.fp8 import operand
from instanter.robots.observations import Source, read_observations
from instanter.runtime.calibration import Calibration, destination, write_calibration
from instanter.runtime.loading import load_policy
from instanter.runtime.opening import open_pipeline, prepare, resolve_precision


def calibrate(
    checkpoint: str | os.PathLike[str],
    observations: Source,
    output: str | os.PathLike[str],
    *,
    limit: int | None = 256,
    config: str | None = None,
    framework: str = "torch",
    hardware: str = "auto",
    precision: str = "auto",
    progress: bool | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Write the file that `load_model(..., precision="fp8", calibration=output)` needs, and return a summary.

    `observations` is a LeRobot dataset's folder, a recording, or a list of `predict`'s keywords. At most `limit` are
    used, spread evenly. The rest is as in `load_model`; `precision` is that of the model being observed.
    """
    if precision == "fp8":
        raise InputError("calibration observes the model in float32 or bf16: leave out precision fp8")
    path = destination(output)
    arch = resolve_hardware(hardware)
    precision = resolve_precision(precision, arch)
    _, pipeline = open_pipeline(checkpoint, config, framework, arch, options)
    calls = read_observations(observations, pipeline.processor.spec, limit=limit)
    prepare(pipeline)
    calibration = calibration_from(pipeline, arch, precision, calls, progress)
    write_calibration(calibration, path)
    return {
        "output": str(path),
        "fingerprint": calibration.fingerprint,
        "observations": calibration.observations,
        "steps": calibration.steps,
        "sites": len(calibration.magnitudes),
    }


def calibration_from(
    pipeline: Pipeline, arch: str, precision: str, calls: Iterable[dict[str, Any]], progress: bool | None = False
) -> Calibration:
    policy = load_policy(pipeline, arch, precision, plain=True, progress=progress)
    largest = observe(policy._engine.sampler.model)

    count, shown = 0, sys.stderr.isatty() if progress is None else progress
    for call in track(calls, "Calibrating", console=Console(stderr=True), transient=True, disable=not shown):
        try:
            # Alone, an observation has no padded rows to be mistaken for activations.
            policy.predict(**call, seed=count)
        except InstanterError as error:
            raise type(error)(f"observation {count} of those used: {error}") from None
        count += 1
    if not count:
        raise InputError("observations: expected at least one, found none")
    if overflowed := [name for name, values in largest.items() if not values.isfinite().all()]:
        raise InstanterError(f"the operand of {overflowed[0]} came out as NaN or infinite; check the observations")

    magnitudes = {name: values.cpu().numpy() for name, values in largest.items()}
    return Calibration(policy.fingerprint, count, pipeline.steps, tuple(pipeline.processor.spec.cameras), magnitudes)


def observe(model: nn.Module) -> dict[str, Tensor]:
    """A table that from now on holds, for each `Project` that has run, its operand's largest magnitudes [inputs]."""
    largest: dict[str, Tensor] = {}

    def note(name: str, op: Project, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        rows = operand(op.norm, arguments[0], keywords.get("modulation")).reshape(-1, op.inputs)
        seen = rows.detach().abs().amax(0)
        largest[name] = torch.maximum(seen, largest.get(name, seen))

    for name, module in model.named_modules():
        if type(module) is Project:
            module.register_forward_pre_hook(partial(note, name), with_kwargs=True)
    return largest
