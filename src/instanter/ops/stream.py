"""Results whose last step a kernel may leave to their reader."""

from abc import ABC, abstractmethod

from torch import Tensor


class Deferred(ABC):
    """A tensor not yet formed: a residual sum, an activation, or attention's result.

    The `Project` that reads it finishes it at no extra launch: it adds a sum's terms while it norms them, and has the
    others written in the form that its product takes.
    """

    shape: tuple[int, ...]

    @abstractmethod
    def value(self) -> Tensor:
        """The tensor, computed at most once."""


Stream = Tensor | Deferred


def settle(x: Stream) -> Tensor:
    """`x` as a tensor. A model needs this only to use such a result outside a `Project`."""
    return x.value() if isinstance(x, Deferred) else x
