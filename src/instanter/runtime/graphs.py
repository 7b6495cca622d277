"""CUDA graphs for any model: one for each bucket of input sizes, all captured before the first call."""

import gc
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch

BucketT = TypeVar("BucketT", bound=Hashable)


class Graphs(Generic[BucketT]):
    """Captures `work(bucket)`, which must read and write only tensors that outlive it.

    The graphs share their scratch memory, so give the largest bucket first and replay one at a time.
    """

    def __init__(
        self, work: Callable[[BucketT], object], buckets: Iterable[BucketT], stream: torch.cuda.Stream
    ) -> None:
        self._graphs: dict[BucketT, torch.cuda.CUDAGraph] = {}
        pool = torch.cuda.graph_pool_handle()
        with torch.cuda.stream(stream):
            for bucket in buckets:
                work(bucket)  # Compiling and loading kernels cannot happen inside a capture.
                stream.synchronize()
                graph = self._graphs[bucket] = torch.cuda.CUDAGraph()
                with _capturing(graph, pool):
                    work(bucket)
                graph.replay()  # The first replay uploads the graph.
            stream.synchronize()

    def replay(self, bucket: BucketT) -> None:
        """Queue the bucket's graph on the current stream."""
        self._graphs[bucket].replay()


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """Unlike `torch.cuda.graph`, this never waits for the whole device, where other threads may be serving a model."""
    collecting = gc.isenabled()
    gc.disable()  # Destroying an old graph in the middle of a capture would spoil the capture.
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        yield
    finally:
        if collecting:
            gc.enable()
        graph.capture_end()
