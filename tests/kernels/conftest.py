import pytest
import torch


@pytest.fixture(autouse=True)
def poisoned_buffers(monkeypatch):
    """Fresh buffers hold NaN, so an element that no program writes, or a masked one that is read, shows."""

    def poisoning(allocate):
        def allocate_poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            return tensor.fill_(float("nan")) if tensor.is_floating_point() else tensor

        return allocate_poisoned

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoning(torch.Tensor.new_empty))
    monkeypatch.setattr(torch, "empty_like", poisoning(torch.empty_like))
    torch.manual_seed(0)
