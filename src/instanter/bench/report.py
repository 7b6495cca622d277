"""The benchmark behind `instanter bench`."""

import gc
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from instanter.bench.generated import FULL, REDUCED, GeneratedPi
from instanter.bench.inputs import random_calls
from instanter.bench.stages import floors_ms, stages
from instanter.bench.timing import call_times, graph_ms, host_ms, summary
from instanter.errors import HardwareError, InputError
from instanter.hardware import resolve_hardware
from instanter.models.pipeline import Pipeline
from instanter.runtime.loading import load_policy
from instanter.runtime.opening import is_tuned, open_pipeline, resolve_precision
from instanter.runtime.policy import Policy

CHECKED_CALLS = 4
DISTINCT_CALLS = 500


def benchmark(
    checkpoint: str | None,
    *,
    views: int | None = None,
    tokens: int | None = None,
    chunk: int | None = None,
    frame: tuple[int, int] = (224, 224),
    calls: int | None = None,
    config: str | None = None,
    framework: str = "torch",
    hardware: str = "auto",
    precision: str = "auto",
    **options: Any,
) -> dict[str, Any]:
    """Without a checkpoint, weights are generated: at full size on a GPU, reduced on a CPU."""
    arch = resolve_hardware(hardware)
    precision = resolve_precision(precision, arch)
    if "jacobian" in options or "record" in options:
        raise InputError("bench times plain calls: leave out jacobian and record")
    if precision == "fp8" or "calibration" in options:
        raise InputError("FP8 is only simulated, so it has no speed to time; instanter verify measures its error")
    pipeline: Pipeline
    if checkpoint is None:
        if options:
            raise InputError(f"{', '.join(options)}: these options need a checkpoint")
        pipeline = GeneratedPi(
            config or "pi05", REDUCED if arch == "cpu" else FULL, views or 2, tokens or 48, chunk or 10
        )
        weights = f"generated, {'reduced' if arch == 'cpu' else 'full'} size"
    else:
        if views or chunk:
            raise InputError("views and chunk are for generated weights: a checkpoint has its own")
        folder, pipeline = open_pipeline(checkpoint, config, framework, arch, options)
        pipeline.processor.prepare()
        weights = str(folder)
    tokens = tokens or min(48, pipeline.processor.max_tokens)
    count = calls or (10 if arch == "cpu" else 200)
    inputs = random_calls(pipeline.processor, min(count, DISTINCT_CALLS), tokens, frame)
    return {"weights": weights, **measure(pipeline, arch, precision, inputs, count)}


@torch.no_grad()
def measure(
    pipeline: Pipeline, arch: str, precision: str, inputs: Sequence[dict[str, Any]], count: int
) -> dict[str, Any]:
    """Time `count` calls. Then load the plain model at this precision and in float32, one at a time, to compare."""
    processor, on_gpu = pipeline.processor, arch != "cpu"
    tokens = max(len(processor.encode(**call).tokens) for call in inputs)
    start = time.perf_counter()
    policy = load_policy(pipeline, arch, precision, progress=None)
    report: dict[str, Any] = {
        "config": pipeline.config,
        "device": torch.cuda.get_device_name() if on_gpu else "CPU",
        "precision": precision,
        "views": len(processor.spec.cameras),
        "frame": list(next(iter(inputs[0]["images"].values())).shape[:2]),
        "tokens": tokens,
        "chunk": processor.spec.horizon,
        "steps": pipeline.steps,
        "calls": count,
        "ready_s": round(time.perf_counter() - start, 1),
        "predict_ms": summary(call_times(policy.predict, inputs, count)),
        "memory_gb": round(torch.cuda.memory_reserved() / 1e9, 2) if on_gpu else None,
    }
    clock = graph_ms if on_gpu else host_ms
    report["stages_ms"] = {
        name: clock(work) for name, work in stages(policy._engine.sampler, processor, tokens).items()
    }
    actions = _actions(policy, inputs)
    del policy
    _release()
    tuned = is_tuned(arch, precision)
    report["floor_ms"] = floors_ms(pipeline, arch, tokens) if tuned else None
    report["plain_ms"] = report["error"] = None
    if tuned:
        plain = load_policy(pipeline, arch, precision, plain=True)
        plain_actions = _actions(plain, inputs)
        report["plain_ms"] = summary(call_times(plain.predict, inputs, 3))
        del plain
        _release()
        try:
            exact = _actions(load_policy(pipeline, arch, "float32"), inputs)
        except HardwareError:  # The float32 model does not fit this GPU.
            return report
        report["error"] = {"tuned": _rms(actions - exact), "plain": _rms(plain_actions - exact), "actions": _rms(exact)}
        _release()
    return report


def _actions(policy: Policy, inputs: Sequence[dict[str, Any]]) -> np.ndarray:
    return np.stack([policy.predict(**call, seed=seed) for seed, call in enumerate(inputs[:CHECKED_CALLS])])


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values, dtype=np.float64).mean()))


def _release() -> None:
    gc.collect()
    torch.cuda.empty_cache()
