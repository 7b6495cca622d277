"""Which action tokens may come next, so that a chunk has exactly its number of coefficients within a token budget.

It is all tables, so a decoding loop can follow it on the GPU with lookups alone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from instanter.errors import CheckpointError

_UTF8: tuple[tuple[tuple[int, int, int], ...], ...] = (
    (
        *((0x00, 0x7F, 0), (0xC2, 0xDF, 1)),
        *((0xE0, 0xE0, 4), (0xE1, 0xEC, 2), (0xED, 0xED, 5), (0xEE, 0xEF, 2)),
        *((0xF0, 0xF0, 6), (0xF1, 0xF3, 3), (0xF4, 0xF4, 7)),
    ),
    *(((0x80, 0xBF, 0),), ((0x80, 0xBF, 1),), ((0x80, 0xBF, 2),)),
    *(((0xA0, 0xBF, 1),), ((0x80, 0x9F, 1),), ((0x90, 0xBF, 2),), ((0x80, 0x8F, 2),)),
)
"""For each state, the first and last byte that lead to another, as in RFC 3629. State 0 is between characters."""
_NEVER = 1 << 30


class Place(NamedTuple):
    """How far a chunk has come."""

    state: int
    missing: int
    """Coefficients not yet complete."""
    budget: int
    """Tokens that may still be used."""


class ActionGrammar:
    """It forbids a token only if no well-formed chunk follows, so it changes no output that was well formed anyway."""

    def __init__(self, pieces: Sequence[bytes], coefficients: int, budget: int) -> None:
        moves = np.array([[_read(state, piece) for piece in pieces] for state in range(len(_UTF8))], np.int32)
        self.following, self.completed = moves[..., 0], moves[..., 1]
        """[state, token]: the next state, or -1 if the token cannot stand there; and the coefficients it completes."""
        self.fewest = np.full((len(_UTF8), coefficients + 1), _NEVER, np.int32)
        """[state, missing]: the fewest tokens that finish the chunk."""
        self.fewest[0, 0] = 0
        for missing in range(1, coefficients + 1):
            for state in (1, 2, 4, 5, 3, 6, 7, 0):  # A token that completes nothing leads to a state earlier in this.
                self.fewest[state, missing] = min(_NEVER, 1 + self._fewest_after(state, missing).min())
        self.start = Place(0, coefficients, budget)
        if self.fewest[0, coefficients] > budget:
            raise CheckpointError(f"the action tokenizer cannot write {coefficients} coefficients in {budget} tokens")

    def allowed(self, place: Place) -> np.ndarray:
        """Booleans [tokens]. All are false once the chunk is complete, and only then."""
        return self._fewest_after(place.state, place.missing) < place.budget

    def after(self, place: Place, token: int) -> Place:
        at = place.state, token
        return Place(int(self.following[at]), place.missing - int(self.completed[at]), place.budget - 1)

    def _fewest_after(self, state: int, missing: int) -> np.ndarray:
        following, left = self.following[state], missing - self.completed[state]
        return np.where((following >= 0) & (left >= 0), self.fewest[following, left.clip(0)], _NEVER)


def _read(state: int, piece: bytes) -> tuple[int, int]:
    completed = 0
    for byte in piece:
        state = next((to for first, last, to in _UTF8[state] if first <= byte <= last), -1)
        if state < 0:
            break
        completed += state == 0
    return state if piece else -1, completed
