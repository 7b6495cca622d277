"""`Attend`: softmax attention with grouped queries and structured masks."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from instanter.ops.stream import Stream


class Context(NamedTuple):
    """Earlier keys and values [batch, slots, key heads, head size], of which the first `lengths` [batch] count."""

    keys: Tensor
    values: Tensor
    lengths: Tensor


class FixedContext(Context):
    """A context that the device has finished writing, and that nothing writes again, so it may be read at any time."""

    __slots__ = ()

    @classmethod
    def _make(cls, parts: Iterable[Tensor]) -> Context:  # type: ignore[override]
        """What `_replace` makes of one has other tensors, so it is not fixed."""
        return Context(*parts)


class Attend(nn.Module):
    """Every query sees the context, if any, and the tokens of its own call.

    The first `leading` tokens form a block that does not see the tokens after it.
    """

    def __init__(self, leading: int = 0) -> None:
        super().__init__()
        self.leading = leading

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *, lengths: Tensor | None = None, context: Context | None = None
    ) -> Stream:
        """q [batch, tokens, heads, size] and k, v [batch, tokens, key heads, size] to [batch, tokens, heads * size].

        `lengths` [batch], each at least 1, counts the tokens that are not padding.
        """
        batch, tokens, heads, _ = q.shape
        mask = None
        if lengths is not None or context is not None or self.leading:
            index = torch.arange(tokens, device=q.device)
            mask = ((index[:, None] >= self.leading) | (index < self.leading)).expand(batch, -1, -1)
            if lengths is not None:
                mask = mask & (index < lengths[:, None, None])
            if context is not None:
                filled = torch.arange(context.keys.shape[1], device=q.device) < context.lengths[:, None, None]
                mask = torch.cat([filled.expand(-1, tokens, -1), mask], -1)
                k, v = torch.cat([context.keys, k], 1), torch.cat([context.values, v], 1)
            mask = mask[:, None]
        k, v = (x.transpose(1, 2).repeat_interleave(heads // x.shape[2], 1) for x in (k, v))
        return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, mask).transpose(1, 2).flatten(2)
