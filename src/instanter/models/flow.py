"""The stages of a flow-matching policy network, as the runtime calls them."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from torch import Tensor, nn

PrefixT = TypeVar("PrefixT")


class FlowModel(nn.Module, ABC, Generic[PrefixT]):
    """A network that carries noise at time 1 to actions at time 0. Every stage is pure: tensors in, tensors out."""

    def __init__(self, horizon: int, action_width: int, state_width: int) -> None:
        super().__init__()
        self.horizon, self.action_width, self.state_width = horizon, action_width, state_width

    @abstractmethod
    def schedule(self, times: Tensor) -> Tensor:
        """All that depends on the time alone: one condition for each of `times`, along axis 0. Run once, at load."""

    @abstractmethod
    def encode(self, pixels: Tensor) -> Tensor:
        """Pixels [batch, cameras, size, size, 3] to picture tokens [batch, tokens, width]."""

    @abstractmethod
    def prefill(self, pictures: Tensor, tokens: Tensor, lengths: Tensor, state: Tensor) -> PrefixT:
        """What the steps share. `tokens` is [batch, slots], valid up to `lengths`; `state` is [batch, state width]."""

    @abstractmethod
    def step(self, prefix: PrefixT, actions: Tensor, condition: Tensor) -> Tensor:
        """The velocity at `actions` [batch, horizon, action width]. `condition` has 1 or `batch` rows of `schedule`."""
