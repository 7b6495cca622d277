"""The GPU engine: resize, vision, prefix and every denoising step in one CUDA graph for each prompt length bucket."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from instanter.kernels.resample import FRAME_FIELDS
from instanter.kernels.target import Target
from instanter.models.pipeline import Observation, Processor
from instanter.runtime.binding import Binding
from instanter.runtime.frames import FrameUploader
from instanter.runtime.graphs import Graphs
from instanter.runtime.sampling import FlowSampler
from instanter.runtime.staging import Staging

TOKEN_STEP = 16


class Bucket(NamedTuple):
    batch: int
    tokens: int


class GraphedEngine:
    """Binds the sampler's model to `target`. `track` wraps the buckets as they are captured, to show progress."""

    @torch.no_grad()
    def __init__(
        self,
        sampler: FlowSampler,
        processor: Processor,
        target: Target,
        track: Callable[[list[Bucket]], Iterable[Bucket]] = iter,
    ) -> None:
        self.sampler, self.binding = sampler, Binding(sampler.model, target)
        self._letterbox, self._cameras = processor.letterbox, len(processor.spec.cameras)
        model, device, longest = sampler.model, sampler.device, processor.max_tokens
        self._buckets = [Bucket(1, tokens) for tokens in (*range(TOKEN_STEP, longest, TOKEN_STEP), longest)]
        batch, chunk = self._buckets[-1].batch, (model.horizon, model.action_width)
        self._stream = torch.cuda.Stream(device)
        self._stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(self._stream):
            self._uploader = FrameUploader(self._letterbox, batch * self._cameras, device)
            self._inputs = Staging(
                device,
                frames=((batch * self._cameras, FRAME_FIELDS), torch.int64),
                tokens=((batch, longest), torch.int32),
                lengths=((batch,), torch.int32),
                state=((batch, model.state_width), torch.float32),
                noise=((batch, *chunk), torch.float32),
            )
            self._actions = torch.zeros(batch, *chunk, pin_memory=True)
            black = np.zeros((self._letterbox.size, self._letterbox.size, 3), np.uint8)
            self._uploader.upload([black] * batch * self._cameras, self._inputs.host["frames"])
            self._inputs.host["lengths"][:] = 1
        self._graphs = Graphs(self._work, track(self._buckets[::-1]), self._stream)

    def infer(self, observations: Sequence[Observation], noise: np.ndarray) -> np.ndarray:
        count, longest = len(observations), max(len(each.tokens) for each in observations)
        bucket = next(each for each in self._buckets if each.batch >= count and each.tokens >= longest)
        host = self._inputs.host
        with torch.cuda.stream(self._stream):
            try:
                self._uploader.upload([frame for each in observations for frame in each.frames], host["frames"])
                host["tokens"][:] = 0
                for index, each in enumerate(observations):
                    host["tokens"][index, : len(each.tokens)] = each.tokens
                    host["lengths"][index], host["state"][index] = len(each.tokens), each.state
                host["noise"][:count] = noise
                self._graphs.replay(bucket)
            finally:  # Even after an interrupt, the next call must find the buffers idle.
                self._stream.synchronize()
        return self._actions.numpy()[:count].copy()

    def _work(self, bucket: Bucket) -> None:
        batch, size, inputs = bucket.batch, self._letterbox.size, self._inputs.send()
        weight = next(self.sampler.model.parameters())
        pixels = weight.new_empty(batch, self._cameras, size, size, 3)
        self._uploader.resize(self.binding.target, inputs["frames"][: batch * self._cameras], pixels)
        rest = (inputs[name][:batch] for name in ("lengths", "state", "noise"))
        actions = self.sampler(pixels, inputs["tokens"][:batch, : bucket.tokens], *rest)
        self._actions[:batch].copy_(actions, non_blocking=True)
