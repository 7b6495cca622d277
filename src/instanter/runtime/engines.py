"""The two ways to run a sampler on prepared observations: op by op in plain PyTorch, or as one CUDA graph."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch

from instanter.models.pipeline import Observation
from instanter.robots.letterbox import Letterbox
from instanter.runtime.sampling import FlowSampler


class Engine(Protocol):
    sampler: FlowSampler

    def infer(self, observations: Sequence[Observation], noise: np.ndarray) -> np.ndarray:
        """Normalised actions, a new float32 array shaped like `noise`: [batch, horizon, action width]."""


class PlainEngine:
    """The unbound model: the CPU's engine, and the oracle for the graphed one."""

    def __init__(self, sampler: FlowSampler, letterbox: Letterbox) -> None:
        self.sampler, self._letterbox = sampler, letterbox

    @torch.no_grad()
    def infer(self, observations: Sequence[Observation], noise: np.ndarray) -> np.ndarray:
        pixels = np.array([[self._letterbox.apply(frame) for frame in each.frames] for each in observations])
        lengths = np.array([len(each.tokens) for each in observations], np.int32)
        tokens = np.stack([np.pad(each.tokens, (0, lengths.max() - len(each.tokens))) for each in observations])
        state = np.stack([each.state for each in observations])
        inputs = (torch.tensor(array, device=self.sampler.device) for array in (pixels, tokens, lengths, state, noise))
        return self.sampler(*inputs).cpu().numpy()
