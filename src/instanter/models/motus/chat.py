"""What Motus's VLM reads: a user's turn of a chat, with the text and then the mosaic."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from instanter.checkpoints.chat_template import ChatTemplate
from instanter.checkpoints.markers import Markers
from instanter.checkpoints.text_tokenizer import TextTokenizer, holds_tokenizer
from instanter.errors import CheckpointError, InputError
from instanter.models.groot.layout import token_table
from instanter.models.text import check_unicode

INSTRUCTION_TOKENS = 128
"""The most that a prompt may add to its prefix. Each 16 cost a graph."""

_PICTURE = "<|image_pad|>"
_SPARE_ROWS = 1024
"""More than Qwen pads its embedding table with."""


class Chat:
    """`grid` has the mosaic's rows and columns of tokens. Every text begins with `prefix`."""

    def __init__(self, folder: Path, prefix: str, grid: tuple[int, int], vocabulary: int) -> None:
        if not holds_tokenizer(folder):
            raise CheckpointError(f"expected Qwen3-VL's tokenizer.json, or vocab.json and merges.txt, in {folder}")
        tokenizer = TextTokenizer(folder)
        if _PICTURE not in tokenizer.markers or not vocabulary - _SPARE_ROWS <= tokenizer.size <= vocabulary:
            raise CheckpointError(
                f"the tokenizer in {folder} is not this model's: expected {_PICTURE} and about {vocabulary} tokens, "
                f"found {tokenizer.size}. Give Qwen3-VL's folder as vlm= (--vlm)"
            )
        self._template, self._grid, self._picture = ChatTemplate(folder), grid, tokenizer.markers[_PICTURE]
        self._markers = Markers(tokenizer, tokenizer.markers)
        self._table = lru_cache(maxsize=64)(self._new_table)
        self.least = len(self._new_table(prefix, "prompt_prefix"))
        self.most = self.least + INSTRUCTION_TOKENS

    def table(self, text: str) -> np.ndarray:
        """Its `token_table`."""
        table = self._table(text, "prompt")
        if len(table) > self.most:
            raise InputError(
                f"prompt: expected at most {INSTRUCTION_TOKENS} tokens, found {len(table) - self.least}. "
                "Shorten it, or give the part that never changes as prompt_prefix"
            )
        return table.copy()

    def _new_table(self, text: str, what: str) -> np.ndarray:
        check_unicode(text, what)
        content = [{"type": "text", "text": self._markers.swap(text)}, {"type": "image", "image": ""}]
        ids = self._markers.encode(self._template.render([{"role": "user", "content": content}]))
        if (found := ids.count(self._picture)) != 1:
            raise CheckpointError(f"the chat template in {self._template.path} marks {found} pictures; expected one")
        at = ids.index(self._picture)
        ids[at : at + 1] *= self._grid[0] * self._grid[1]
        return token_table(ids, self._picture, [self._grid], spatial=True)
