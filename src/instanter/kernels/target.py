"""The GPU that kernels are chosen for and launched on."""

from dataclasses import dataclass
from typing import Any

from instanter.hardware import GPUS


@dataclass
class Target:
    arch: str
    shared_memory: int
    """The most bytes that one block may use."""
    chained: bool
    """Whether kernels use programmatic dependent launch."""

    @classmethod
    def of(cls, arch: str) -> "Target":
        gpu = GPUS[arch]
        return cls(arch, gpu.shared_memory, chained=min(gpu.capabilities) >= (9, 0))

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        """Every Triton launch passes through here, so a subclass can compile ahead of time instead."""
        kernel[grid](*args, CHAINED=self.chained, launch_pdl=self.chained, **constants)
