"""Where a policy's time goes: microseconds for each op of each stage, from a trace of the stage's graph.

    python -m benchmarks.layers [--models small large groot_n17 pi0fast] [--precision bf16 fp8]

A graph's trace has only the kernels' names. So each stage first runs eagerly, with a marker kernel wherever the op
changes, which tells whose each kernel is.
"""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch

from benchmarks.families import FAST_TOKENS
from benchmarks.generated import GeneratedFast, GeneratedGroot
from benchmarks.groot_yardstick import FRAME, TOKENS
from benchmarks.pi import SHAPES
from benchmarks.rows import Row, show_all
from instanter.bench.generated import FULL, GeneratedPi, generated_calibration
from instanter.bench.inputs import random_observation
from instanter.hardware import detect_arch
from instanter.kernels import stream
from instanter.kernels.pending import PendingResult
from instanter.runtime.binding import Binding
from instanter.runtime.graphs import Graphs
from instanter.runtime.loading import load_policy
from instanter.runtime.stages import stages


def _pi(variant, views, tokens, chunk):
    return partial(GeneratedPi, variant, FULL, views, tokens, chunk), tokens, (224, 224)


MODELS = {
    "small": _pi(*SHAPES["Pi0.5 Small"]),
    "large": _pi(*SHAPES["Pi0.5 Large"]),
    "groot_n17": (partial(GeneratedGroot, "groot_n17"), TOKENS["groot_n17"], FRAME),
    "pi0fast": (GeneratedFast, FAST_TOKENS, (224, 224)),
}
"""Each with its tokens and its frame."""
MARKER, NORMS, OTHER, REPLAYS = "spin_kernel", "norms", "other", 5


class Kernel(NamedTuple):
    name: str
    start: float
    end: float


def traced(work: Callable[[], object]) -> list[Kernel]:
    """Copies and fills are left out, since a graph may turn them into kernels."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    events = (each for each in profile.events() if each.device_type == torch.autograd.DeviceType.CUDA)
    kernels = (Kernel(each.name, each.time_range.start, each.time_range.end) for each in events)
    return sorted((each for each in kernels if not re.match("(?i)mem(cpy|set)", each.name)), key=lambda k: k.start)


@contextmanager
def marking(mark: Callable[[str], None], runs: Counter[str]) -> Iterator[None]:
    """Calls `mark` with the owner of the kernels that follow. An op's last kernel may wait for the next op."""
    owners, ran, run, launch, write = [OTHER], [OTHER], Binding.run, stream._launch, PendingResult._write

    def owned(owner, work, *arguments):
        owners.append(owner)
        mark(owner)
        result = work(*arguments)
        owners.pop()
        mark(owners[-1])
        return result

    def run_op(binding, name, *arguments):
        result = owned(op := re.sub(r"\.\d+\b", ".*", name), run, binding, name, *arguments)
        ran.append(op)
        runs[op] += 1
        return result

    def run_norm(*arguments):
        runs[NORMS] += 1
        return owned(NORMS, launch, *arguments)

    with (
        patch.object(Binding, "run", run_op),
        patch.object(stream, "_launch", run_norm),
        patch.object(PendingResult, "_write", lambda *arguments: owned(ran[-1], write, *arguments)),
    ):
        yield


def owners_of(kernels: Sequence[Kernel], marks: Sequence[str]) -> list[str]:
    owners, owner, waiting = [], OTHER, iter(marks)
    for kernel in kernels:
        if MARKER in kernel.name:
            owner = next(waiting)
        else:
            owners.append(owner)
    if next(waiting, None) is not None:
        raise RuntimeError("the trace lost a marker")
    return owners


def charges(kernels: Sequence[Kernel], owners: Sequence[str]) -> Counter[str]:
    """Kernels overlap, so each is charged the time from the end of those before it to its own."""
    totals, reached = Counter[str](), kernels[0].start
    for kernel, owner in zip(kernels, owners, strict=True):
        totals[owner] += max(0, kernel.end - reached)
        reached = max(reached, kernel.end)
    return totals


def profile_of(work: Callable[[], object]) -> Row:
    """For each op, how often it runs, and its mean time in the median replay."""
    marks, runs = [], Counter[str]()

    def mark(owner: str) -> None:
        marks.append(owner)
        torch.cuda._sleep(1)

    torch.cuda.synchronize()
    graphs = Graphs(lambda _: work(), [0], torch.cuda.Stream())
    with marking(mark, runs):
        owners = owners_of(traced(work), marks)
    kernels, size = traced(lambda: [graphs.replay(0) for _ in range(REPLAYS)]), len(owners)
    if len(kernels) != REPLAYS * size:
        raise RuntimeError(f"a replay has {len(kernels) / REPLAYS} kernels, and an eager run has {size}")
    replays = (charges(kernels[first : first + size], owners) for first in range(0, len(kernels), size))
    totals = sorted(replays, key=Counter.total)[REPLAYS // 2]
    ops = {op: {"runs": runs[op] or 1, "us": round(us / (runs[op] or 1), 2)} for op, us in totals.items()}
    return {"ms": round(totals.total() / 1e3, 3), "kernels": size, "ops": ops}


def profiles(model: str, precision: str) -> Iterator[Row]:
    (make, tokens, frame), arch = MODELS[model], detect_arch()
    pipeline = make()
    calibration = generated_calibration(pipeline, arch) if precision == "fp8" else None
    sampler = load_policy(pipeline, arch, precision, calibration=calibration)._engine.sampler
    observation = random_observation(pipeline.processor, tokens, frame)
    for stage, work in stages(sampler, pipeline.processor, tokens, 1, observation).items():
        yield {"model": model, "precision": precision, "stage": stage, **profile_of(work)}


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--precision", nargs="+", choices=["bf16", "fp8"], default=["bf16", "fp8"])
    given = parser.parse_args()
    return show_all((f"{model} {each}", profiles(model, each)) for model in given.models for each in given.precision)


if __name__ == "__main__":
    sys.exit(main())
