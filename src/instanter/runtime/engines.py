"""The two ways to run a sampler on prepared observations: op by op in plain PyTorch, or as CUDA graphs."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from instanter.models.pipeline import Frames
from instanter.robots.letterbox import Letterbox
from instanter.runtime.request import Pull, Request
from instanter.runtime.sampling import FlowSampler


class Engine(Protocol):
    sampler: FlowSampler
    max_batch: int

    def infer(self, frames: Sequence[Frames], complete: Callable[[], Sequence[Request]]) -> np.ndarray:
        """Normalised actions, a new float32 array [requests, horizon, action width].

        `complete` gives the requests that have these frames. It is called once, when work on the frames has begun.
        """


class PlainEngine:
    """The unbound model: the CPU's engine, and the oracle for the graphed one."""

    def __init__(self, sampler: FlowSampler, letterbox: Letterbox, max_batch: int = 1) -> None:
        self.sampler, self._letterbox, self.max_batch = sampler, letterbox, max_batch

    @torch.no_grad()
    def infer(self, frames: Sequence[Frames], complete: Callable[[], Sequence[Request]]) -> np.ndarray:
        requests = complete()
        observations = [each.observation for each in requests]
        pixels = [[self._letterbox.apply(frame) for frame in views] for views in frames]
        lengths = [len(each.tokens) for each in observations]
        tokens = [np.pad(each.tokens, (0, max(lengths) - len(each.tokens))) for each in observations]
        state, noise, stack = [each.state for each in observations], [each.noise for each in requests], self._stack
        pulls = None
        if any(each.pull for each in requests):
            nothing = np.zeros_like(requests[0].noise)
            slack = Pull(nothing, nothing, np.zeros(self.sampler.steps, np.float32))
            target, weights, strengths = zip(*(each.pull or slack for each in requests), strict=True)
            pulls = stack(target), stack(weights), stack(strengths)
        return (
            self.sampler(stack(pixels), stack(tokens), stack(lengths), stack(state), stack(noise), pulls).cpu().numpy()
        )

    def _stack(self, items: Sequence[Any]) -> torch.Tensor:
        return torch.from_numpy(np.array(items)).to(self.sampler.device)
