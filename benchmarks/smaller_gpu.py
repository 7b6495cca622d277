"""Running as on a GPU with less memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def within(gigabytes: float) -> Iterator[None]:
    """As on a GPU of that size, where PyTorch gives back the memory that it has cached before it runs out."""
    torch.cuda.set_per_process_memory_fraction(min(1.0, gigabytes * 1e9 / torch.cuda.mem_get_info()[1]))
    torch.cuda.reset_peak_memory_stats()
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
