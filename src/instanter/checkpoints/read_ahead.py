"""Reading on several threads while the caller works, within a memory budget."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_THREADS = 12


def read_ahead(jobs: Iterable[tuple[int, Callable[[], T]]], budget: int) -> Iterator[T]:
    """The result of each (bytes, function), in order.

    A job counts against `budget` from its start until the caller asks for the result after it. One that exceeds
    the budget by itself runs alone.
    """
    window: deque[tuple[int, Future[T]]] = deque()
    pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="instanter-read")
    try:
        for cost, job in jobs:
            while window and cost + sum(held for held, _ in window) > budget:
                yield window.popleft()[1].result()
            window.append((cost, pool.submit(job)))
        while window:
            yield window.popleft()[1].result()
    finally:
        pool.shutdown(cancel_futures=True)
