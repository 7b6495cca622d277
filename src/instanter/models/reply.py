"""The stages of a policy network that writes its actions as tokens, as the runtime calls them."""

from abc import abstractmethod
from dataclasses import dataclass

from torch import Tensor

from instanter.models.network import Network
from instanter.ops import Context
from instanter.robots.fast.grammar import ActionGrammar


@dataclass(frozen=True)
class Reply:
    """What may be written, and when it is complete."""

    budget: int
    """The most tokens."""
    ids: tuple[int, ...] | None = None
    """The vocabulary's id for each row of the head, unless the head has every row."""
    grammar: ActionGrammar | None = None
    """Over the head's rows. With one, only what it allows is written, and the reply ends when it allows no more."""
    stops: tuple[int, ...] = ()
    """Vocabulary ids that end the reply, and are its last token."""


class ReplyModel(Network):
    """Both stages give the logits [batch, head rows] of the next token, and each layer's new keys and values."""

    def __init__(self, reply: Reply) -> None:
        super().__init__()
        self.reply = reply

    @abstractmethod
    def prefill(self, pictures: Tensor, tokens: Tensor, lengths: Tensor) -> tuple[Tensor, list[Context]]:
        """`tokens` [batch, slots] count up to `lengths`."""

    @abstractmethod
    def step(self, contexts: list[Context], token: Tensor) -> tuple[Tensor, list[Context]]:
        """Read one more `token` [batch], after all that `contexts` hold. The new contexts hold that token alone."""
