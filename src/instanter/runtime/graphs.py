"""CUDA graphs for any model: one for each bucket of input sizes, all captured before the first call."""

from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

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
                # Other threads may go on serving another model meanwhile.
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    work(bucket)
                finally:
                    graph.capture_end()
                graph.replay()  # The first replay uploads the graph.
            stream.synchronize()

    def replay(self, bucket: BucketT) -> None:
        """Queue the bucket's graph on the current stream."""
        self._graphs[bucket].replay()
