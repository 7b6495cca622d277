"""What each stage of a network gives for one request, in a form small enough to keep for every request."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from instanter.ops.attend import Context
from instanter.ops.stream import Deferred, settle
from instanter.runtime.request import Request
from instanter.runtime.sampling import FlowSampler

Trace = dict[str, np.ndarray]
"""For each stage in order, a sketch of each tensor that it gives: [tensors, buckets]."""

_BUCKETS = 509
"""A prime, so that an error in one channel falls into every bucket, whatever the width."""
_TOKEN_STEP = 16
"""Prompts are padded as the graphs pad them, so that a bound model runs the kernels that it serves with."""


@torch.no_grad()
def trace(sampler: FlowSampler, request: Request) -> Trace:
    """Each stage is fed by the ones before it, as in `predict`. A denoising step gives its velocity."""
    model, processor, observation = sampler.model, request.owner, request.observation

    def batch(values: Any) -> Tensor:
        return torch.from_numpy(np.array([values])).to(sampler.device)

    length = len(observation.tokens)
    tokens = np.pad(observation.tokens, (0, min(-length % _TOKEN_STEP, processor.max_tokens - length)))
    pixels = batch([processor.letterbox.apply(frame) for frame in observation.frames])
    pictures = model.encode(pixels.to(next(model.parameters()).dtype))
    sketches = {"vision": _sketches(pictures)}
    prefix = model.prefill(pictures, batch(tokens), batch(np.int32(length)), batch(observation.state))
    sketches["prefix"] = _sketches(prefix)
    for number, (velocity, _) in enumerate(sampler.trajectory(prefix, batch(request.noise)), 1):
        sketches[f"step {number}"] = _sketches(velocity)
    return sketches


def stage_errors(fast: Sequence[Trace], exact: Sequence[Trace]) -> dict[str, float]:
    """For each stage, the largest relative RMS error of any of its tensors in any request. NaN counts as infinite."""
    errors = {}
    for stage in exact[0]:
        found, wanted = (np.array([each[stage] for each in traces], np.float64) for traces in (fast, exact))
        with np.errstate(invalid="ignore", over="ignore"):
            shares = np.linalg.norm(found - wanted, axis=-1) / np.maximum(np.linalg.norm(wanted, axis=-1), 1e-30)
        errors[stage] = float(np.where(np.isnan(shares), np.inf, shares).max())
    return errors


def sketch(tensor: Tensor) -> np.ndarray:
    """Every value, given a fixed random sign and added into one of a few buckets.

    This is linear and keeps lengths to a few percent, so two sketches differ by as much as their tensors do.
    """
    values = tensor.float().cpu().numpy().ravel()
    rows = np.pad(values, (0, -len(values) % _BUCKETS)).reshape(-1, _BUCKETS)
    signs = np.random.default_rng(0).integers(0, 2, rows.shape, np.int8) * 2 - 1
    with np.errstate(invalid="ignore", over="ignore"):
        return (rows * signs).sum(0)


def _sketches(result: Any) -> np.ndarray:
    return np.array([sketch(tensor) for tensor in _tensors(result)]).reshape(-1, _BUCKETS)


def _tensors(result: Any) -> Iterator[Tensor]:
    if isinstance(result, Context):  # Slots past the length hold whatever each implementation leaves there.
        length = int(result.lengths[0])
        yield from (result.keys[:, :length], result.values[:, :length])
    elif isinstance(result, Tensor | Deferred):
        if (tensor := settle(result)).is_floating_point():
            yield tensor
    elif isinstance(result, tuple | list | Mapping):
        for part in result.values() if isinstance(result, Mapping) else result:
            yield from _tensors(part)
