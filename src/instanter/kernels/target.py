"""The GPU that kernels are chosen for and launched on."""

from dataclasses import dataclass
from typing import Any

import torch
from triton.runtime.errors import OutOfResources, PTXASError

from instanter.checkpoints.files import cache_folder
from instanter.errors import HardwareError
from instanter.hardware import GPUS, detect_arch, is_present


@dataclass
class Target:
    arch: str
    shared_memory: int
    """The most bytes that one block may use."""
    chained: bool
    """Whether kernels may use what came with Hopper: dependent launch and the tensor memory accelerator."""
    multiprocessors: int = 132
    """An H100's, unless the GPU is present to be asked."""
    capability: tuple[int, int] | None = None
    """Which of the architecture's, where that is known."""

    @classmethod
    def of(cls, arch: str) -> "Target":
        gpu = GPUS[arch]
        return cls(arch, gpu.shared_memory, chained=min(gpu.capabilities) >= (9, 0))

    @classmethod
    def present(cls) -> "Target":
        target, device = cls.of(detect_arch()), torch.cuda.get_device_properties(torch.cuda.current_device())
        target.shared_memory = device.shared_memory_per_block_optin  # type: ignore[attr-defined]
        target.multiprocessors, target.capability = device.multi_processor_count, (device.major, device.minor)
        return target

    @classmethod
    def for_plan(cls, arch: str) -> "Target":
        return cls.present() if is_present(arch) else cls.of(arch)

    def can_describe(self, size: int) -> bool:
        """Whether the tensor memory accelerator can read a tensor of so many bytes.

        After Hopper, some drivers describe one under 128 KB wrongly, which faults (Triton's pull request 9235).
        """
        return self.chained and (self.arch == "sm90" or size >= 128 << 10)

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        """Every Triton launch passes through here, so a subclass can compile ahead of time instead."""
        try:
            kernel[grid](*args, CHAINED=self.chained, launch_pdl=self.chained, **constants)
        except OutOfResources as error:
            raise HardwareError(
                f"a tiling does not fit this GPU: it needs {error.required} of {error.name}, over {error.limit}. "
                f"If you have a tuning table in {cache_folder() / 'tuning'}, delete it"
            ) from None
        except PTXASError as error:
            raise HardwareError(
                "Triton could not assemble a kernel for this GPU; `instanter doctor` says what to do"
            ) from error
