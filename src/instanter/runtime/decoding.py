"""Greedy decoding of a reply. Every choice is made on the device, and the host only reads a log of them."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from instanter.errors import InputError, InstanterError
from instanter.models.pipeline import Observation, Processor
from instanter.models.reply import ReplyModel
from instanter.ops.attend import Context, FixedContext
from instanter.robots.fast.grammar import ActionGrammar
from instanter.robots.guidance import Guidance
from instanter.runtime.request import starting_noise

Replies = list[np.ndarray | InstanterError]
"""For each request, the vocabulary ids that were written."""
_SPARE = 2
"""How often a reply may be advanced past its budget, as when a graph is captured or was queued ahead."""


class Progress(NamedTuple):
    """All that decoding a batch keeps between tokens."""

    cache: Tensor
    """[batch, slots, key heads, head size] for the keys and then the values of each layer."""
    lengths: Tensor
    token: Tensor
    """The latest, which the cache does not hold yet."""
    state: Tensor
    missing: Tensor
    """With `state`, the place in the grammar. Without one, it stays 1."""
    written: Tensor
    """Tokens so far, [1]."""
    log: Tensor
    """float32 [tokens, batch, 3]: each token, its logit, and what was missing after it."""

    def first(self, batch: int) -> "Progress":
        vectors = {name: getattr(self, name)[:batch] for name in ("lengths", "token", "state", "missing")}
        return self._replace(cache=self.cache[:, :batch], log=self.log[:, :batch], **vectors)


class _Rules(NamedTuple):
    following: Tensor
    completed: Tensor
    fewest: Tensor
    """With a last row and last columns that nothing can afford, which is where negative indices land."""

    @classmethod
    def of(cls, grammar: ActionGrammar, device: torch.device) -> "_Rules":
        fewest = np.pad(grammar.fewest, ((0, 1), (0, grammar.completed.max())), constant_values=1 << 30)
        return cls(
            *(torch.tensor(each, device=device).long() for each in (grammar.following, grammar.completed, fewest))
        )


class Decoder:
    """`begin` writes a reply's first token and `advance` each next one."""

    def __init__(self, model: ReplyModel) -> None:
        self.model, self.steps, self.device = model, model.reply.budget, next(model.parameters()).device
        self._ids = None if model.reply.ids is None else torch.tensor(model.reply.ids, device=self.device)
        self._rules = None if model.reply.grammar is None else _Rules.of(model.reply.grammar, self.device)

    def starting(
        self,
        processor: Processor,
        observation: Observation,
        noise: Any,
        seed: int | None,
        guidance: Guidance | None,
        fresh: np.random.Generator,
    ) -> tuple[np.ndarray, None]:
        if noise is not None or guidance is not None:
            raise InputError(
                f"this policy writes tokens greedily, and takes no {'guidance' if noise is None else 'noise'}"
            )
        return starting_noise(None, seed, (0, 0), fresh), None

    def __call__(self, pictures: Tensor, tokens: Tensor, lengths: Tensor) -> Replies:
        logits, contexts = self.model.prefill(pictures, tokens, lengths)
        progress, written = self.room(contexts), 1
        self.begin(progress, logits, contexts)
        while (replies := self.read(progress.log[:written].cpu().numpy())) is None:
            self.advance(progress)
            written += 1
        return replies

    def room(self, contexts: list[Context]) -> Progress:
        """For replies to prefixes as large as this one."""
        keys, lengths = contexts[0].keys, contexts[0].lengths
        batch, slots, *head = keys.shape
        token, state, missing, written = (keys.new_zeros(size, dtype=torch.int64) for size in (batch, batch, batch, 1))
        cache = keys.new_zeros(2 * len(contexts), batch, slots + self.steps + _SPARE, *head)
        log = keys.new_zeros(self.steps + _SPARE, batch, 3, dtype=torch.float32)
        return Progress(cache, torch.ones_like(lengths), token, state, missing, written, log)

    def begin(self, progress: Progress, logits: Tensor, contexts: list[Context]) -> None:
        """From what `prefill` gave."""
        grammar, slots = self.model.reply.grammar, contexts[0].keys.shape[1]
        progress.cache[:, :, :slots] = _stacked(contexts)
        progress.cache[:, :, slots:].zero_()  # A NaN that an earlier reply left would pass through a mask.
        progress.lengths.copy_(contexts[0].lengths)
        progress.missing.fill_(1 if grammar is None else grammar.start.missing)
        progress.state.zero_()
        progress.written.zero_()
        self._choose(progress, logits)

    def advance(self, progress: Progress) -> Tensor:
        """Gives the logits that it chose from."""
        # An ordinary kernel starts once all before it have ended, and the next write to the cache is one too.
        lengths = progress.lengths * 1
        layers = progress.cache.unflatten(0, (-1, 2))
        logits, contexts = self.model.step([FixedContext(k, v, lengths) for k, v in layers], progress.token)
        progress.cache[:, torch.arange(len(lengths), device=self.device), lengths] = _stacked(contexts)[:, :, 0]
        progress.lengths.add_(1)
        self._choose(progress, logits)
        return logits

    def _choose(self, progress: Progress, logits: Tensor) -> None:
        if self._rules is not None:
            following = self._rules.following[progress.state]
            missing = progress.missing[:, None] - self._rules.completed[progress.state]
            logits = logits.where(self._rules.fewest[following, missing] + progress.written < self.steps, -torch.inf)
        logit, row = logits.max(-1)
        if self._rules is not None:
            torch.gather(following, 1, row[:, None], out=progress.state[:, None])
            torch.clamp(missing.gather(1, row[:, None])[:, 0], min=0, out=progress.missing)
        progress.token.copy_(row if self._ids is None else self._ids[row])
        entry = torch.stack([progress.token, logit.float(), progress.missing], -1)
        progress.log.index_copy_(0, progress.written, entry[None])
        progress.written.add_(1)

    def read(self, log: np.ndarray) -> Replies | None:
        """From the log's rows so far; `None` while any reply is incomplete. One that spends its budget is complete."""
        tokens, logits, missing = log.transpose(2, 1, 0)
        ends = (missing == 0) | ~np.isfinite(logits) | (tokens[..., None] == self.model.reply.stops).any(-1)
        ends[:, self.steps - 1 :] = True
        if not ends.any(1).all():
            return None
        return [
            written[: last + 1].astype(np.int64)
            if np.isfinite(scores[last])
            else InstanterError("the logits came out as NaN or infinite")
            for written, scores, last in zip(tokens, logits, ends.argmax(1), strict=True)
        ]


def _stacked(contexts: list[Context]) -> Tensor:
    """PyTorch stacks up to four axes in one kernel, and more one tensor at a time."""
    parts = [part.flatten(2) for context in contexts for part in (context.keys, context.values)]
    return torch.stack(parts).unflatten(-1, contexts[0].keys.shape[2:])
