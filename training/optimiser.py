"""Muon (Jordan and others, 2024) for the blocks' matrices, and Adam for the rest, in a form that a graph can hold."""

import math
from collections import defaultdict
from typing import cast

import torch
from torch import Tensor, nn

_MOMENTUM = 0.95
_DECAY = 0.05


class Optimiser:
    """`rate` is a tensor, so that it can change between replays of a graph."""

    def __init__(self, module: nn.Module) -> None:
        self._parameters = list(module.parameters())
        self.rate = torch.zeros((), device=self._parameters[0].device)
        by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        others: list[Tensor] = []
        for name, parameter in module.named_parameters():
            in_a_block = parameter.ndim == 2 and any(part in name for part in ("vision.", "language.", "expert."))
            (by_shape[parameter.shape] if in_a_block and "positions" not in name else others).append(parameter)
        self._groups = [(group, torch.zeros_like(torch.stack(group))) for group in by_shape.values()]
        self._adam = torch.optim.Adam(others, self.rate, (0.9, 0.98), fused=True, capturable=self.rate.is_cuda)

    @torch.no_grad()
    def step(self) -> None:
        """Apply the gradients, and drop them."""
        nn.utils.clip_grad_norm_(self._parameters, 1.0)
        self._adam.step()
        for group, momentum in self._groups:
            gradient = torch.stack([cast(Tensor, parameter.grad) for parameter in group])
            momentum.lerp_(gradient, 1 - _MOMENTUM)
            # The factor gives the update about the size of Adam's, so that one rate serves both.
            update = _orthogonal(gradient.lerp(momentum, _MOMENTUM)).float() * 0.2 * math.sqrt(max(group[0].shape))
            torch._foreach_sub_(group, (self.rate * (update + _DECAY * torch.stack(group))).contiguous().unbind())
        for parameter in self._parameters:
            parameter.grad = None


def _orthogonal(x: Tensor) -> Tensor:
    """Matrices [count, rows, columns] with their singular values brought near 1, by Newton-Schulz steps."""
    if x.shape[1] > x.shape[2]:
        return _orthogonal(x.mT).mT
    x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)).bfloat16()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
