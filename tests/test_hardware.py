import pytest
import torch

from instanter.errors import HardwareError
from instanter.hardware import GPUS, detect_arch, resolve_hardware


@pytest.fixture
def install(monkeypatch):
    def install(capability):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)

    return install


@pytest.mark.parametrize(
    ("capability", "arch"),
    [
        ((11, 0), "thor"),
        ((12, 0), "rtx_sm120"),
        ((12, 1), "rtx_sm120"),
        ((8, 9), "rtx_sm89"),
        ((8, 7), "rtx_sm87"),
        ((8, 6), "rtx_sm86"),
        ((8, 0), "sm80"),
        ((9, 0), "sm90"),
        ((10, 0), "sm100"),
    ],
)
def test_capability_names_the_architecture(install, capability, arch):
    install(capability)
    assert detect_arch() == resolve_hardware("auto") == resolve_hardware(arch) == arch


@pytest.mark.parametrize("capability", [(7, 5), (8, 8), (10, 3), (12, 2), (13, 0)])
def test_unknown_gpu_is_not_taken_for_a_relative(install, capability):
    install(capability)
    with pytest.raises(RuntimeError, match=rf"capability {capability[0]}\.{capability[1]};.*9\.0 \(sm90\)"):
        detect_arch()


def test_detection_needs_cuda(install):
    install(None)
    with pytest.raises(HardwareError, match="no CUDA GPU"):
        detect_arch()


@pytest.mark.parametrize("capability", [None, (7, 5)])
@pytest.mark.parametrize("hardware", ["auto", "sm90"])
def test_cpu_is_used_only_when_named(install, capability, hardware):
    install(capability)
    with pytest.raises(HardwareError, match='pass hardware="cpu"'):
        resolve_hardware(hardware)
    assert resolve_hardware("cpu") == "cpu"


def test_named_gpu_must_be_the_one_present(install):
    install((8, 9))
    with pytest.raises(HardwareError, match=r"'thor' was asked for.*'rtx_sm89'"):
        resolve_hardware("thor")


@pytest.mark.parametrize("name", ["cuda", "H100", "", None])
def test_unknown_name_lists_the_known(name):
    with pytest.raises(HardwareError, match=r"unknown hardware.*auto, thor.*cpu"):
        resolve_hardware(name)


@pytest.mark.gpu
def test_shared_memory_is_the_devices():
    assert GPUS[detect_arch()].shared_memory == torch.cuda.get_device_properties(0).shared_memory_per_block_optin
