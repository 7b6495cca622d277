"""Clocks for whole calls and for work on the device."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache
from itertools import cycle, islice, pairwise
from typing import Any

import numpy as np
import torch

from instanter.runtime.graphs import Graphs


def call_times(predict: Callable[..., object], calls: Sequence[dict[str, Any]], count: int) -> np.ndarray:
    """Milliseconds on the host's clock for each of `count` calls, going round `calls`."""
    times = np.empty(count)
    for index, call in enumerate(islice(cycle(calls), count)):
        start = time.perf_counter()
        predict(**call)
        times[index] = time.perf_counter() - start
    return times * 1e3


def summary(times: np.ndarray) -> dict[str, float]:
    p50, p99, most = np.percentile(times, (50, 99, 100)).round(3).tolist()
    return {"p50": p50, "p99": p99, "max": most}


@cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()  # Always the same one, since cuBLAS keeps a workspace for each stream.


def graph_clock(work: Callable[[], object]) -> Callable[[int], float]:
    """Captures `work` as a CUDA graph. The clock gives the median time of so many replays, back to back."""
    torch.cuda.current_stream().synchronize()
    graphs = Graphs(lambda _: work(), [0], _stream())

    def clock(repeats: int) -> float:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
        for event in events:
            graphs.replay(0)
            event.record()
        torch.cuda.current_stream().synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in pairwise(events))

    return clock


def graph_ms(work: Callable[[], object], repeats: int = 20) -> float:
    return graph_clock(work)(repeats)


def host_ms(work: Callable[[], object], repeats: int = 3) -> float:
    """The median time of `work` on the CPU."""
    return float(np.median(call_times(work, [{}], repeats)))
