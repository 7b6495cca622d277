"""The flow-matching sampler: Euler steps from noise at time 1 to actions at time 0."""

from typing import Any

import torch
from torch import Tensor

from instanter.models.flow import FlowModel


class FlowSampler:
    def __init__(self, model: FlowModel[Any], steps: int) -> None:
        self.model, self.steps = model, steps
        self.device = next(model.parameters()).device
        times = 1 - torch.arange(steps, dtype=torch.float64, device=self.device) / steps
        self.conditions = model.schedule(times).split(1)

    def __call__(self, pixels: Tensor, tokens: Tensor, lengths: Tensor, state: Tensor, noise: Tensor) -> Tensor:
        return self.denoise(self.model.prefill(self.model.encode(pixels), tokens, lengths, state), noise)

    def denoise(self, prefix: Any, actions: Tensor) -> Tensor:
        """`actions` stays in float32 whatever the model's precision."""
        for condition in self.conditions:
            actions = torch.add(actions, self.model.step(prefix, actions, condition), alpha=-1 / self.steps)
        return actions
