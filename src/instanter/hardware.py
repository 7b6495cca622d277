"""The GPUs that Instanter runs on, and which of them is present."""

from dataclasses import dataclass

from instanter.errors import HardwareError

_KIB = 1024


@dataclass(frozen=True)
class Gpu:
    """One architecture: the GPUs that share a tuning table."""

    name: str
    capabilities: tuple[tuple[int, int], ...]
    shared_memory: int
    """The bytes that one block may opt in to, as in the CUDA programming guide's table of compute capabilities."""


GPUS: dict[str, Gpu] = {
    gpu.name: gpu
    for gpu in (
        Gpu("thor", ((11, 0),), 227 * _KIB),
        Gpu("rtx_sm120", ((12, 0), (12, 1)), 99 * _KIB),
        Gpu("rtx_sm89", ((8, 9),), 99 * _KIB),
        Gpu("rtx_sm87", ((8, 7),), 163 * _KIB),
        Gpu("rtx_sm86", ((8, 6),), 99 * _KIB),
        Gpu("sm80", ((8, 0),), 163 * _KIB),
        Gpu("sm90", ((9, 0),), 227 * _KIB),
        Gpu("sm100", ((10, 0),), 227 * _KIB),
    )
}
ARCHS: tuple[str, ...] = (*GPUS, "cpu")


def detect_arch() -> str:
    """The current GPU's architecture.

    An unknown GPU is an error, because its nearest relative's kernels would hide a latency regression.
    """
    import torch

    if not torch.cuda.is_available():
        cause = "sees no device" if torch.version.cuda else "is built without CUDA"
        raise HardwareError(f"no CUDA GPU is available: torch {torch.__version__} {cause}")
    major, minor = torch.cuda.get_device_capability()
    names = {capability: gpu.name for gpu in GPUS.values() for capability in gpu.capabilities}
    if (major, minor) not in names:
        known = ", ".join(f"{capability[0]}.{capability[1]} ({name})" for capability, name in sorted(names.items()))
        raise HardwareError(f"this GPU has compute capability {major}.{minor}; the supported ones are {known}")
    return names[major, minor]


def is_present(arch: str) -> bool:
    try:
        return detect_arch() == arch
    except HardwareError:
        return False


def resolve_hardware(hardware: str) -> str:
    """The architecture to run on, given `load_model`'s `hardware`. The CPU is used only when it is named."""
    if hardware not in ("auto", *ARCHS):
        raise HardwareError(f"unknown hardware {hardware!r}; expected one of auto, {', '.join(ARCHS)}")
    if hardware == "cpu":
        return hardware
    try:
        present = detect_arch()
    except HardwareError as error:
        asked = "" if hardware == "auto" else f"hardware {hardware!r} was asked for, but "
        raise HardwareError(
            f'{asked}{error}. To run on the CPU, far slower than real time, pass hardware="cpu" (--hardware cpu)'
        ) from None
    if hardware not in ("auto", present):
        raise HardwareError(f"hardware {hardware!r} was asked for, but the GPU present is {present!r}")
    return present
