"""Which of a model's projections run in FP8, and putting their simulation in their place."""

import logging
import re
from collections import Counter
from typing import Any

import torch
from torch import nn

from instanter.errors import CheckpointError
from instanter.models.pipeline import Pipeline
from instanter.ops import Attend, Project
from instanter.ops.fp8 import SimulatedProject
from instanter.runtime.calibration import HOW_TO_CALIBRATE, Calibration

SIMULATED = "FP8 is simulated on the CPU: it has FP8's rounding, and is slower and no smaller than float32."

logger = logging.getLogger("instanter")


def fp8_sites(model: nn.Module) -> list[str]:
    """The projections of transformer blocks, that is, of modules with an `Attend` as a child.

    They hold nearly all the arithmetic, and each only adds a part to the residual stream. The others carry a whole
    signal into or out of a stack (pixels, the state, actions), where three bits of mantissa are too few.
    """
    blocks = (
        (name, module)
        for name, module in model.named_modules()
        if any(isinstance(child, Attend) for child in module.children())
    )
    return [
        f"{name}.{leaf}".removeprefix(".")
        for name, block in blocks
        for leaf, child in block.named_children()
        if type(child) is Project
    ]


def simulate(model: nn.Module, calibration: Calibration) -> None:
    """Replace each FP8 site of `model`, in place."""
    sites = fp8_sites(model)
    if not sites:
        raise CheckpointError("this model has no transformer blocks, so none of it would run in FP8; use bf16")
    for name in sites:
        op: Any = model.get_submodule(name)
        magnitudes = calibration.magnitudes.get(name)
        if magnitudes is None or magnitudes.shape != (op.inputs,):
            found = "none" if magnitudes is None else list(magnitudes.shape)
            raise CheckpointError(f"the calibration should have {op.inputs} magnitudes for {name}, and has {found}")
        model.set_submodule(name, SimulatedProject(op, torch.from_numpy(magnitudes)))


def check_fit(calibration: Calibration, pipeline: Pipeline, fingerprint: str) -> None:
    """Other weights are refused. Other steps or cameras only shift the activations, so they get a warning."""
    if calibration.fingerprint != fingerprint:
        raise CheckpointError(
            f"the calibration was made for other weights: their fingerprint is {calibration.fingerprint}, and this "
            f"checkpoint's is {fingerprint}. Make one for it with `{HOW_TO_CALIBRATE}`."
        )
    for what, then, now in (
        ("steps", calibration.steps, pipeline.steps),
        ("cameras", sorted(calibration.cameras), sorted(pipeline.processor.spec.cameras)),
    ):
        if then != now:
            logger.warning("the calibration was made with %s=%s, not %s, so values may saturate", what, then, now)


def simulation_plan(model: nn.Module) -> list[dict[str, Any]]:
    """Each op's precision, in the form of `Binding.plan`."""
    quantised = set(fp8_sites(model))
    rows = Counter(
        (
            re.sub(r"\.\d+\b", ".*", name),
            f"{op.inputs} -> {op.outputs}" if isinstance(op, Project) else "all",
            "simulated FP8" if name in quantised else "plain PyTorch, bf16",
        )
        for name, op in model.named_modules()
        if isinstance(op, Project | Attend)
    )
    untuned = {"tiling": {}, "tuned": False, "declined": {}}
    return [
        {"site": site, "count": count, "shape": shape, "implementation": implementation, **untuned}
        for (site, shape, implementation), count in rows.items()
    ]
