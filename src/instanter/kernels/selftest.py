"""The smallest check that Triton can compile and run our kernels on this machine."""

import torch

from instanter.errors import HardwareError
from instanter.hardware import detect_arch
from instanter.kernels.project_triton import TritonProject
from instanter.kernels.sites import ProjectSite
from instanter.kernels.target import Target
from instanter.ops import Project


def selftest() -> None:
    target, site, implementation = Target.of(detect_arch()), ProjectSite(16, 64, 64), TritonProject()
    try:
        op, (x,), _ = site.example("cuda", torch.bfloat16)
        assert isinstance(op, Project)
        error = (implementation.run(target, implementation.default(site, target), op, x) - op(x)).abs().max().item()
    except Exception as cause:
        raise HardwareError(f"Triton could not run a kernel on this GPU: {cause}") from cause
    if not error < 0.1:
        raise HardwareError(f"a test kernel ran, but its result was off by {error:.3g}")
