"""The GPU engine: a CUDA graph for resize and vision, then one for the prefix and every denoising step.

The first needs only the frames, so the host tokenises the prompt and launches the second while it runs.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from instanter.kernels.resample import FRAME_FIELDS
from instanter.kernels.target import Target
from instanter.models.pipeline import Frames, Processor
from instanter.ops import settle
from instanter.runtime.binding import Binding
from instanter.runtime.frames import FrameUploader
from instanter.runtime.graphs import Graphs
from instanter.runtime.request import Request
from instanter.runtime.sampling import FlowSampler
from instanter.runtime.staging import Staging


class Bucket(NamedTuple):
    batch: int
    tokens: int


def buckets(max_batch: int, max_tokens: int, *, coarse: bool) -> list[Bucket]:
    """Smallest first. Every batch size has its own, since a sample of padding costs as much as a real one.

    Lengths go in steps of 16 for a lone request, and of 64 otherwise or if `coarse`, which keeps loading short.
    """
    steps = {batch: 64 if coarse or batch > 1 else 16 for batch in range(1, max_batch + 1)}
    return [
        Bucket(batch, tokens)
        for batch, step in steps.items()
        for tokens in (*range(step, max_tokens, step), max_tokens)
    ]


class GraphedEngine:
    """Binds the sampler's model to `target`. `track` wraps the graphs' keys as they are captured, to show progress."""

    @torch.no_grad()
    def __init__(
        self,
        sampler: FlowSampler,
        processor: Processor,
        target: Target,
        max_batch: int = 1,
        track: Callable[[list[Any]], Iterable[Any]] = iter,
    ) -> None:
        self.sampler, self.binding, self.max_batch = sampler, Binding(sampler.model, target), max_batch
        self._letterbox, self._cameras = processor.letterbox, len(processor.spec.cameras)
        model, device, longest = sampler.model, sampler.device, processor.max_tokens
        self._buckets = buckets(max_batch, longest, coarse=sampler.jacobian)
        batch, chunk = max_batch, (model.horizon, model.action_width)
        self._stream = torch.cuda.Stream(device)
        self._stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(self._stream):
            self._uploader = FrameUploader(self._letterbox, batch * self._cameras, device)
            self._frames = Staging(device, table=((batch * self._cameras, FRAME_FIELDS), torch.int64))
            self._inputs = Staging(
                device,
                tokens=((batch, longest), torch.int32),
                lengths=((batch,), torch.int32),
                state=((batch, model.state_width), torch.float32),
                noise=((batch, *chunk), torch.float32),
                target=((batch, *chunk), torch.float32),
                weights=((batch, *chunk), torch.float32),
                strengths=((batch, sampler.steps), torch.float32),
            )
            self._actions = torch.zeros(batch, *chunk, pin_memory=True)
            black = np.zeros((self._letterbox.size, self._letterbox.size, 3), np.uint8)
            self._uploader.upload([black] * batch * self._cameras, self._frames.host["table"])
            self._inputs.host["lengths"][:] = 1
            self._pictures = self._encode(batch).clone()
        # Vision's graphs are keyed by the batch size alone. They share the others' larger scratch memory.
        keys: list[int | Bucket] = [*self._buckets[::-1], *range(batch, 0, -1)]
        self._graphs = Graphs(self._work, track(keys), self._stream)
        with torch.cuda.stream(self._stream):
            self.binding.check()

    def infer(self, frames: Sequence[Frames], complete: Callable[[], Sequence[Request]]) -> np.ndarray:
        count, host = len(frames), self._inputs.host
        with torch.cuda.stream(self._stream):
            try:
                self._uploader.upload([frame for views in frames for frame in views], self._frames.host["table"])
                self._graphs.replay(count)
                host["tokens"][:] = 0
                for index, each in enumerate(complete()):
                    tokens = each.observation.tokens
                    host["tokens"][index, : len(tokens)], host["lengths"][index] = tokens, len(tokens)
                    host["state"][index], host["noise"][index] = each.observation.state, each.noise
                    host["target"][index], host["weights"][index], host["strengths"][index] = each.pull or (0, 0, 0)
                longest = host["lengths"][:count].max()
                self._graphs.replay(
                    next(each for each in self._buckets if each.batch == count and each.tokens >= longest)
                )
            finally:  # Even after an error or an interrupt, the next call must find the buffers idle.
                self._stream.synchronize()
        return self._actions.numpy()[:count].copy()

    def _work(self, key: int | Bucket) -> None:
        if isinstance(key, int):
            self._pictures[:key].copy_(self._encode(key))
            return
        inputs = {name: values[: key.batch] for name, values in self._inputs.send().items()}
        tokens, pulls = inputs["tokens"][:, : key.tokens], (inputs["target"], inputs["weights"], inputs["strengths"])
        prefix = self.sampler.model.prefill(self._pictures[: key.batch], tokens, inputs["lengths"], inputs["state"])
        self._actions[: key.batch].copy_(self.sampler.denoise(prefix, inputs["noise"], pulls), non_blocking=True)

    def _encode(self, batch: int) -> Tensor:
        model, size = self.sampler.model, self._letterbox.size
        pixels = next(model.parameters()).new_empty(batch, self._cameras, size, size, 3)
        self._uploader.resize(self.binding.target, self._frames.send()["table"][: batch * self._cameras], pixels)
        return settle(model.encode(pixels))
