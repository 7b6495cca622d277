"""Everything between a robot and Pi0-FAST."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from instanter.checkpoints.tokenizers import TokenizerSource
from instanter.errors import InstanterError
from instanter.models.pi.config import Backbone
from instanter.models.pi.processing import PaliGemmaProcessor, Setup
from instanter.models.pi_fast.dialects import Dialect
from instanter.models.pi_fast.replies import OPENING, ReplyReader
from instanter.models.pipeline import Observation
from instanter.robots.fast.source import ActionSource

_PALIGEMMA_OPENING = 3
"""The tokens of the opening in the only text tokenizer that is ever downloaded."""


class FastProcessor(PaliGemmaProcessor):
    """If `constrained`, the reply's opening is given with the prompt, and the network writes action tokens alone."""

    def __init__(
        self,
        setup: Setup,
        dialect: Dialect,
        config: Backbone,
        tokenizer: TokenizerSource,
        actions: ActionSource,
        *,
        constrained: bool,
    ) -> None:
        super().__init__(replace(setup, horizon=dialect.horizon), config, tokenizer, state_width=0)
        self._dialect, self._actions, self.constrained = dialect, actions, constrained
        self.spec = replace(self.spec, takes_guidance=False)
        self.forced = 0
        """How many of the reply's tokens come with the prompt."""
        if constrained:
            self.forced = len(self._tokenizer.encode(OPENING)) if tokenizer.find() else _PALIGEMMA_OPENING
        self.max_tokens += len(dialect.after_prompt) + self.forced

    @cached_property
    def reader(self) -> ReplyReader:
        return ReplyReader(self._dialect, self._tokenizer, self._actions.open(), len(self.spec.joint_names))

    def needs_download(self) -> bool:
        return "reader" not in vars(self) and not (self._source.find() and self._actions.find())

    def prepare(self) -> None:
        _ = self.reader

    @cached_property
    def _forced(self) -> list[int]:
        return self.reader.opening if self.constrained else []

    def _tokens(self, prompt: str | None, state: np.ndarray) -> np.ndarray:
        tail = np.array([*self._dialect.after_prompt, *self._forced], np.int32)
        return np.concatenate([super()._tokens(prompt, state), tail])

    def decode(self, actions: np.ndarray, observation: Observation) -> np.ndarray:
        try:
            chunk = self.reader.read([*self._forced, *actions.tolist()])
        except InstanterError as error:
            raise InstanterError(f"the reply is not a chunk of actions: {error}") from None
        joints = self._setup.joints
        return joints.decode(chunk.astype(joints.action_scaling.offset.dtype), observation.anchor)

    def describe(self) -> dict[str, Any]:
        described, dialect, folder = super().describe(), self._dialect, self._actions.find()
        described["conventions"] |= {
            "constrained": self.constrained,
            "black_pictures": list(dialect.black),
            "second_bos": bool(dialect.after_prompt),
            "skipped_positions": dialect.skipped,
            "max_reply_tokens": dialect.budget,
        }
        return described | {"action_tokenizer": str(folder or f"{self._actions.name} (not found on this machine)")}
