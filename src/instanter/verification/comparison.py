"""Replaying observations through the fast path and then the float32 model, with one in memory at a time."""

import inspect
import logging
import math
import os
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from instanter.errors import HardwareError, InputError, InstanterError
from instanter.hardware import resolve_hardware
from instanter.models.pipeline import Observation, Pipeline, Processor
from instanter.robots.observations import Source, read_observations
from instanter.runtime.loading import load_model, load_policy, release_memory
from instanter.runtime.opening import open_pipeline, resolve_precision
from instanter.runtime.policy import Policy
from instanter.verification.joints import joint_errors
from instanter.verification.report import Report
from instanter.verification.stages import Trace, stage_errors, trace
from instanter.verification.state import check_state

logger = logging.getLogger("instanter")


class _Replay(NamedTuple):
    actions: np.ndarray
    """[observations, steps, joints], with NaN for a chunk that was not finite."""
    traces: list[Trace]
    checksums: list[int]


def verify(
    checkpoint: str | os.PathLike[str],
    observations: Source,
    *,
    limit: int | None = 100,
    budget: float = 0.02,
    config: str | None = None,
    framework: str = "torch",
    hardware: str = "auto",
    precision: str = "auto",
    **options: Any,
) -> Report:
    """Compare the policy that `load_model` gives for these arguments with its float32 model, from the same noise.

    `observations` is a recording, a LeRobot dataset's folder or a list of keywords for `predict`. At most `limit` of
    them are used. `budget` is the error allowed at the 99th percentile, as a share of each joint's range.
    """
    if isinstance(budget, bool) or not isinstance(budget, int | float) or not 0 < budget < 1:
        raise InputError(f"budget: expected a share between 0 and 1, such as 0.02 for 2%, found {budget!r}")
    if options.get("jacobian") or options.get("record") is not None:
        raise InputError("verify replays plain calls: leave out jacobian and record")
    arch = resolve_hardware(hardware)
    precision = resolve_precision(precision, arch)
    loader_options = inspect.signature(load_model).parameters
    model_options = {name: value for name, value in options.items() if name not in loader_options}
    _, pipeline = open_pipeline(checkpoint, config, framework, arch, model_options)
    processor = pipeline.processor
    processor.prepare()

    def calls() -> Iterator[dict[str, Any]]:
        return read_observations(observations, processor.spec, limit=limit)

    states, checksums = _survey(processor, calls())
    if precision == "float32":
        logger.warning("float32 is the reference itself, so only the state is tested; name another precision for more")
    logger.info("replaying %d observations in %s, and then in float32", len(states), precision)
    settings = {"config": config, "framework": framework, "hardware": hardware, "precision": precision, **options}
    fast = _replay(load_model(checkpoint, **settings), calls())
    reference_arch, exact = _reference(pipeline, arch, calls, options.get("progress"))
    if not checksums == fast.checksums == exact.checksums:
        raise InputError("the observations changed while they were being replayed; verify a copy of them")
    if broken := np.flatnonzero(np.isnan(exact.actions).any((1, 2))).tolist():
        raise InputError(f"the float32 model itself gives NaN or infinite actions, first for observation {broken[0]}")
    ranges = processor.action_ranges()
    return Report(
        precision=precision,
        hardware=arch,
        reference_hardware=reference_arch,
        observations=len(states),
        budget=budget,
        ranges_from="actions" if ranges is None else "statistics",
        joints=joint_errors(processor.spec.joint_names, fast.actions, exact.actions, ranges),
        stages=stage_errors(fast.traces, exact.traces),
        state=check_state(processor, states),
    )


def _survey(processor: Processor, calls: Iterator[dict[str, Any]]) -> tuple[list[Any], list[int]]:
    """Each state and checksum. An observation that cannot be used is refused here, before any weight is read."""
    states, checksums = [], []
    for index, call in enumerate(calls):
        try:
            checksums.append(_checksum(processor.encode(**call)))
        except InputError as error:
            raise InputError(f"observation {index}: {error}") from None
        states.append(call["state"])
    return states, checksums


def _reference(
    pipeline: Pipeline, arch: str, calls: Callable[[], Iterator[dict[str, Any]]], progress: bool | None
) -> tuple[str, _Replay]:
    release_memory()
    if arch != "cpu":
        try:
            return arch, _replay(load_policy(pipeline, arch, "float32", progress=progress), calls())
        except (HardwareError, torch.OutOfMemoryError):
            logger.warning("the float32 model does not fit this GPU, so it runs on the CPU, which is slow")
        finally:
            release_memory()
    return "cpu", _replay(load_policy(pipeline, "cpu", "float32", progress=progress), calls())


def _replay(policy: Policy, calls: Iterator[dict[str, Any]]) -> _Replay:
    """The actions come from the engine that serves. The stages are run again outside it, since a graph hides them."""
    chunks, traces, checksums = [], [], []
    failed = np.full((policy.spec.horizon, len(policy.spec.joint_names)), math.nan)
    for seed, call in enumerate(calls):
        request = policy.prepare(**call, seed=seed)
        (result,) = policy.run([request])
        chunks.append(failed if isinstance(result, InstanterError) else result)
        traces.append(trace(policy._engine.sampler, request))
        checksums.append(_checksum(request.observation))
    return _Replay(np.array(chunks), traces, checksums)


def _checksum(observation: Observation) -> int:
    """The source is read afresh for each model, which bounds memory, but a recording may still be growing."""
    total = 0
    for array in (*observation.frames, observation.tokens, observation.state, observation.anchor):
        if array is not None:
            total = zlib.crc32(array.tobytes(), total)
    return total
