"""Which of a model's projections run in FP8, and quantising them as their weights arrive."""

import logging
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from instanter.errors import CheckpointError
from instanter.models.pipeline import Pipeline
from instanter.ops import Attend, Project
from instanter.ops.fp8 import Fp8Project
from instanter.runtime.calibration import HOW_TO_CALIBRATE, Calibration

SIMULATED = "FP8 is simulated on the CPU: it has FP8's rounding, and is slower than float32."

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


def quantiser(model: nn.Module, calibration: Calibration | None) -> Callable[[str], None]:
    """Called with a parameter's name once it is set, it turns the op of an FP8 site's weight into FP8, in place.

    So the model is never whole in bf16. With no calibration the scales are arbitrary, which does for a plan.
    """
    sites = {f"{name}.weight": name for name in fp8_sites(model)}
    if not sites:
        raise CheckpointError("this model has no transformer blocks, so none of it would run in FP8; use bf16")

    def quantise(parameter: str) -> None:
        if (name := sites.get(parameter)) is None:
            return
        op: Any = model.get_submodule(name)
        magnitudes = np.ones(op.inputs) if calibration is None else calibration.magnitudes.get(name)
        if magnitudes is None or magnitudes.shape != (op.inputs,):
            found = "none" if magnitudes is None else list(magnitudes.shape)
            raise CheckpointError(
                f"the calibration was made for other weights: it should have {op.inputs} magnitudes for {name}, and "
                f"has {found}. Make one for this checkpoint with `{HOW_TO_CALIBRATE}`."
            )
        model.set_submodule(name, Fp8Project(op, torch.from_numpy(magnitudes)))

    return quantise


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
            "fp8" if name in quantised else "bf16",
        )
        for name, op in model.named_modules()
        if isinstance(op, Project | Attend)
    )
    untuned = {"implementation": "plain PyTorch", "tiling": {}, "tuned": False, "declined": {}}
    return [
        {"site": site, "count": count, "shape": shape, "precision": precision, **untuned}
        for (site, shape, precision), count in rows.items()
    ]
