"""The residual stream, whose last addition a kernel may leave to the stream's next reader."""

from abc import ABC, abstractmethod

from torch import Tensor


class Deferred(ABC):
    """A sum not yet formed. The next norm reads the whole stream anyway, so it adds the terms at no extra launch."""

    shape: tuple[int, ...]

    @abstractmethod
    def value(self) -> Tensor:
        """The sum, computed at most once."""


Stream = Tensor | Deferred


def settle(x: Stream) -> Tensor:
    """`x` as a tensor. A model needs this only to use a residual stream outside an op."""
    return x.value() if isinstance(x, Deferred) else x
