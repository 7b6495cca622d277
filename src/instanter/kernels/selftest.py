"""Checking kernels on this machine against their ops. Compilers have faults, and most GPUs were never tested on."""

import torch

from instanter.errors import HardwareError
from instanter.kernels.operands import as_read
from instanter.kernels.selection import Choice, choose
from instanter.kernels.sites import ProjectSite, Site
from instanter.kernels.target import Target
from instanter.ops import settle

ALLOWED = 0.02
"""Of the result's norm. Two right bf16 results differ by under 1%."""
ROUNDING = 1 / 16
"""The most that rounding a result to FP8 adds."""


@torch.no_grad()
def check(target: Target, site: Site, choices: list[Choice], precision: str) -> None:
    """Run each choice on random weights and inputs, for a reader of the given precision."""
    op, args, keywords = site.example("cuda", torch.bfloat16)
    plain = settle(op(*args, **keywords)).float()
    for choice in choices:
        assert choice.implementation is not None
        result = choice.implementation.run(target, choice.tiling, op, *args, **keywords)
        found, rounded = as_read(result, plain.device, precision)
        error = ((found - plain).norm() / plain.norm()).item()
        if not error < ALLOWED + rounded * ROUNDING:
            raise HardwareError(
                f"{site.key}: {choice.implementation.name} with {dict(choice.tiling)} gives wrong results on this GPU "
                f"with this Triton, off by {error:.0%}. `instanter bench --tune` chooses among those that are right"
            )


def selftest() -> None:
    """The smallest check that Triton can compile and run our kernels."""
    target, site = Target.present(), ProjectSite(16, 64, 64)
    try:
        check(target, site, [choose(site, target, {})], "bf16")
    except HardwareError:
        raise
    except Exception as cause:
        raise HardwareError(f"Triton could not run a kernel on this GPU: {cause}") from cause
