"""Reading what Pi0-FAST wrote: `Action: `, the action tokens, and a bar."""

import logging
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from instanter.checkpoints.tokenizers import BOS, Tokenizer
from instanter.errors import CheckpointError, InstanterError
from instanter.models.pi_fast.dialects import Dialect
from instanter.robots.fast.tokens import ActionTokenizer

OPENING, BAR = "Action: ", "|"
_EOS = 1

logger = logging.getLogger("instanter")


class ReplyReader:
    """Action tokens borrow the ids of rare text tokens, counting down from near the vocabulary's end."""

    def __init__(self, dialect: Dialect, text: Tokenizer, actions: ActionTokenizer, width: int) -> None:
        self._dialect, self._text, self.actions, self._width = dialect, text, actions, width
        self._first = text.size - 1 - dialect.reserved
        self.ids = tuple(range(self._first, self._first - len(actions.pieces), -1))
        """The vocabulary's id of each action token."""
        if self.ids[-1] <= BOS:
            raise CheckpointError(
                f"the action tokenizer's {len(self.ids)} tokens and {dialect.reserved} reserved ones do not fit in "
                f"the text tokenizer's {text.size}. One of the two is not the one that the model was trained with"
            )
        self.opening = text.encode(OPENING)
        if len(bar := text.encode(BAR)) != 1:
            raise CheckpointError(f"the text tokenizer is not PaliGemma's: it spells {BAR!r} as {len(bar)} tokens")
        # openpi stops only at the end token, and ignores what follows the bar. Its older models never write that token.
        self.stops = (*bar, _EOS) if dialect.stack == "openpi" else (*bar,)

    def read(self, reply: Sequence[int]) -> np.ndarray:
        """A whole reply, opening included, to normalised actions, float64 [horizon, width]."""
        if self._dialect.stack == "openpi" and (respelled := self._respelled(reply)) is not None:
            with suppress(InstanterError):
                chunk = self._chunk(respelled)
                if set(respelled) - set(reply):
                    logger.warning("openpi's detour through text changed this chunk's tokens; following openpi")
                return chunk
        return self._chunk(self._between_marks(list(reply)))

    def _respelled(self, reply: Sequence[int]) -> list[int] | None:
        """openpi cuts the reply as text, and tokenises what is left again.

        That forgives stray words and spaces around the chunk. It also merges or strips the few action tokens whose
        ids are those of white space, which nearly always spoils the chunk; the ids as written are then read instead.
        """
        if max(reply, default=0) >= self._text.size:
            return None
        _, *parts = self._text.decode(list(reply)).split(OPENING)
        return self._text.encode(parts[0].partition(BAR)[0].strip()) if parts else None

    def _between_marks(self, reply: list[int]) -> list[int]:
        if reply[: len(self.opening)] == self.opening:
            reply = reply[len(self.opening) :]
        elif self._dialect.needs_opening:
            found = [self._text.piece(token) for token in reply[: len(self.opening)]]
            raise InstanterError(f"expected the model's reply to begin with {OPENING!r}, found {found}")
        return reply[:-1] if reply and reply[-1] in self.stops and reply[-1] not in self.ids else reply

    def _chunk(self, ids: Sequence[int]) -> np.ndarray:
        dialect, tokens = self._dialect, [self._first - each for each in ids]
        if strays := [each for each, token in zip(ids, tokens, strict=True) if not 0 <= token < len(self.ids)]:
            raise InstanterError(f"the model wrote {self._text.piece(strays[0])!r} among its action tokens")
        # LeRobot would drop the higher frequencies and play the whole chunk in fewer steps, which is another motion.
        if dialect.trained_horizon != dialect.horizon and (
            len(self.actions.text(tokens)) == dialect.trained_horizon * self._width
        ):
            return self.actions.decode(tokens, dialect.trained_horizon, self._width)[: dialect.horizon]
        return self.actions.decode(tokens, dialect.horizon, self._width)
