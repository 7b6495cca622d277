"""The flow-matching loss, and two probes that exist only in training."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from instanter.demo.world import COLOURS
from instanter.models.pi.model import Pi, Prefix
from instanter.ops import Context, Rotation
from training.examples import Batch

_DRAWS = 2
"""Noise draws that share one reading of the frame and the prompt."""
_EARLIEST = 0.03
_PADDING_WEIGHT = 0.1


class Objective(nn.Module):
    """Flow matching alone is slow to tie a word to a spot, so linear probes ask for the answer's ingredients: every
    spot's motion from the picture tokens, and the named spot's from the values of the prompt's tokens."""

    def __init__(self, model: Pi, prompt_length: int) -> None:
        super().__init__()
        config = model.config
        self.model = model
        self.spots = nn.Linear(config.vision.tokens * config.language.width, 4 * len(COLOURS))
        self.goal = nn.Linear(prompt_length * config.language.head_size, 6)

    def forward(self, batch: Batch) -> Tensor:
        """The mean squared errors of the joints' flow, the padding's flow and the two probes."""
        model, (count, length), device = self.model, batch.tokens.shape, batch.tokens.device
        joints = batch.actions.shape[-1]
        actions = F.pad(batch.actions, (0, model.action_width - joints)).repeat(_DRAWS, 1, 1)
        noise = torch.randn_like(actions)
        # Beta(1.5, 1), as for Pi: it favours the noisy end, where the observation matters most.
        times = _EARLIEST + (1 - _EARLIEST) * torch.rand(len(actions), device=device) ** (1 / 1.5)
        condition = model.schedule(times)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda", cache_enabled=False):
            pictures = model.encode(batch.pixels)
            lengths = torch.full((count,), length, device=device)
            prefix = model.prefill(pictures, batch.tokens, lengths, torch.empty(0))
            velocity = model.step(_repeated(prefix), torch.lerp(actions, noise, times[:, None, None]), condition)
            # The divisors keep a step of Adam from moving so wide a sum too far.
            spots = self.spots(pictures.flatten(1) / 16)
            goal = self.goal(prefix.contexts[-1].values[:, -length:].flatten(1) / 8)
        flow = (velocity - (noise - actions)).square()
        errors = flow[..., :joints], flow[..., joints:], (spots - batch.spots).square(), (goal - batch.goal).square()
        return torch.stack([each.mean() for each in errors])


def total(errors: Tensor) -> Tensor:
    joints, padding, spots, goal = errors
    return joints + _PADDING_WEIGHT * padding + spots + goal


def _repeated(prefix: Prefix) -> Prefix:
    def repeat(x: Tensor) -> Tensor:
        return torch.cat([x] * _DRAWS)

    contexts = [Context(*map(repeat, context)) for context in prefix.contexts]
    return Prefix(contexts, Rotation(*map(repeat, prefix.rotation)), None)
