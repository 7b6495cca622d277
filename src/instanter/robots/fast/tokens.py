"""The FAST action tokenizer (Pertsch et al., 2025), read from its two data files, with no code of theirs run.

A chunk's cosine coefficients are scaled and rounded, each becomes one character, and byte-level BPE packs the text.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field

from instanter.checkpoints.files import read_object
from instanter.errors import CheckpointError, InstanterError
from instanter.robots.validation import validated

SETTINGS = "processor_config.json"
VOCABULARIES = ("tokenizer.json", "bpe_tokenizer/tokenizer.json")
"""transformers 5 saves the second."""

_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(byte for byte in range(0x100) if byte not in _VISIBLE)
}
"""GPT-2's spelling of bytes: a visible one as itself, and the others in order from U+0100."""


class _Settings(BaseModel):
    scale: float = Field(gt=0, allow_inf_nan=False)
    min_token: int


class _Decoder(BaseModel):
    type: str = Field(pattern="^ByteLevel$")


class _Model(BaseModel):
    vocab: dict[str, int] = Field(min_length=1)


class _TokenizerFile(BaseModel):
    decoder: _Decoder
    model: _Model


@dataclass(frozen=True)
class ActionTokenizer:
    pieces: tuple[bytes, ...]
    """For each token, its share of the text, in UTF-8. It may begin or end inside a character."""
    scale: float
    offset: int
    """What a character's code point is raised by to give its coefficient."""

    @classmethod
    def read(cls, folder: Path) -> "ActionTokenizer":
        settings_file, tokens_file = folder / SETTINGS, vocabulary_file(folder)
        settings = validated(_Settings, read_object(settings_file), str(settings_file))
        vocabulary = validated(_TokenizerFile, read_object(tokens_file), str(tokens_file)).model.vocab
        if sorted(vocabulary.values()) != list(range(len(vocabulary))):
            raise CheckpointError(f"{tokens_file}: expected each id from 0 to {len(vocabulary) - 1} once")
        pieces = tuple(map(_spelled, sorted(vocabulary, key=vocabulary.__getitem__)))
        return cls(pieces, settings.scale, settings.min_token)

    def text(self, tokens: Sequence[int]) -> str:
        """One character for each coefficient."""
        if strangers := [token for token in tokens if not 0 <= token < len(self.pieces)]:
            raise InstanterError(
                f"the model gave {strangers[0]}, which is none of the {len(self.pieces)} action tokens"
            )
        try:
            return b"".join(self.pieces[token] for token in tokens).decode()
        except UnicodeDecodeError:
            raise InstanterError("the model's action tokens break a coefficient in two") from None

    def decode(self, tokens: Sequence[int], horizon: int, width: int) -> np.ndarray:
        """Normalised actions, float64 [horizon, width]. Where upstream would give zeros, this is an error."""
        if len(text := self.text(tokens)) != horizon * width:
            raise InstanterError(f"expected {horizon} x {width} action coefficients, and the model gave {len(text)}")
        coefficients = (np.array([ord(each) for each in text]) + self.offset).reshape(horizon, width) / self.scale
        return _inverse_dct(horizon) @ coefficients


def vocabulary_file(folder: Path) -> Path:
    return next((folder / name for name in VOCABULARIES if (folder / name).exists()), folder / VOCABULARIES[0])


def _spelled(token: str) -> bytes:
    """FAST's alphabet also has characters outside GPT-2's spelling. A token with one stands for itself."""
    return bytes(_BYTES[each] for each in token) if _BYTES.keys() >= set(token) else token.encode()


def _inverse_dct(size: int) -> np.ndarray:
    """The inverse of the orthonormal DCT-II, as a matrix [time, frequency]."""
    steps = np.arange(size)
    return np.cos(np.pi / size * np.outer(steps + 0.5, steps)) * np.sqrt(np.where(steps, 2, 1) / size)
