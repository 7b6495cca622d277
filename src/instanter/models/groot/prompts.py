"""GR00T's prompt: a user's turn of a chat, with the task and one run of tokens for each picture."""

import logging
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from instanter.checkpoints.chat_template import ChatTemplate
from instanter.checkpoints.markers import Markers
from instanter.checkpoints.text_tokenizer import TextTokenizer
from instanter.errors import CheckpointError, InputError
from instanter.models.groot.layout import token_table
from instanter.models.text import check_unicode

TEXT_TOKENS = 256
"""The most tokens besides the pictures', the chat's own included."""

_LONGEST_PIECE = 128
"""As many characters as any token has. It bounds the text that is worth tokenising."""
_SPARE_ROWS = 1024
"""More than Qwen pads its embedding table with."""
_PUNCTUATION = re.compile(r"[^\w\s]")
_EAGLE_MARKERS = ("<IMG_CONTEXT>", "<img>", "</img>", "<|im_start|>", "<|im_end|>")
_QWEN_MARKERS = ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|im_start|>", "<|im_end|>")

logger = logging.getLogger(__name__)


class Prompts:
    """N1.7's with the `templates` that may hold its chat template, in order. Without them, N1.6's, which is fixed.

    With `formalise`, a task is put in lower case and loses its punctuation.
    """

    def __init__(
        self, folder: Path, *, templates: Sequence[str], pictures: int, formalise: bool, vocabulary: int
    ) -> None:
        self._tokenizer = tokenizer = TextTokenizer(folder)
        needed = _QWEN_MARKERS if templates else _EAGLE_MARKERS
        if missing := [marker for marker in needed if marker not in tokenizer.markers]:
            raise CheckpointError(f"the tokenizer in {folder} is not this model's: it lacks {missing}")
        sizes = f"the tokenizer in {folder} has {tokenizer.size} tokens, but the embedding table has {vocabulary} rows"
        if tokenizer.size > vocabulary:
            raise CheckpointError(f"{sizes}. Pass tokenizer= with the one that the model was trained with")
        if tokenizer.size < vocabulary - _SPARE_ROWS:
            logger.warning("%s. Unless the model was trained with this tokenizer, its actions will be wrong.", sizes)
        self.picture_id = tokenizer.markers[needed[0]]
        self._template = ChatTemplate(folder, templates) if templates else None
        self._pictures, self._formalise = pictures, formalise
        self._markers = Markers(tokenizer, tokenizer.markers)
        self._table = lru_cache(maxsize=64)(self._new_table)
        self._tokenise("")  # A template that cannot work fails at load.

    def table(self, task: str, grids: Sequence[tuple[int, int]]) -> np.ndarray:
        """The `token_table` for pictures with these rows and columns of tokens."""
        if len(task) > _LONGEST_PIECE * TEXT_TOKENS:
            raise InputError(f"the prompt has {len(task)} characters, far past the limit of {TEXT_TOKENS} tokens")
        return self._table(task, tuple(grids)).copy()

    def _new_table(self, task: str, grids: tuple[tuple[int, int], ...]) -> np.ndarray:
        sizes, ids = (rows * columns for rows, columns in grids), []
        for token in self._tokenise(task):
            ids += [token] * (next(sizes) if token == self.picture_id else 1)
        return token_table(ids, self.picture_id, grids, spatial=self._template is not None)

    def _tokenise(self, task: str) -> list[int]:
        """With one token for each picture."""
        check_unicode(task)
        task = _PUNCTUATION.sub("", task.lower()) if self._formalise else task
        ids = self._markers.encode(self._chat(self._markers.swap(task)))
        if (found := ids.count(self.picture_id)) != self._pictures:
            raise CheckpointError(
                f"the chat template in {self._tokenizer.folder} marks {found} of the {self._pictures} pictures"
            )
        if len(ids) - found > TEXT_TOKENS:
            raise InputError(
                f"the prompt takes {len(ids) - found} tokens with the chat around it, but the limit is {TEXT_TOKENS}; "
                "shorten it"
            )
        return ids

    def _chat(self, task: str) -> str:
        if self._template is None:
            pictures = "".join(f"<image {index + 1}><img><IMG_CONTEXT></img>" for index in range(self._pictures))
            system = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
            return f"{system}<|im_start|>user\n{task}{pictures}<|im_end|>\n"
        content = [*[{"type": "image", "image": ""}] * self._pictures, {"type": "text", "text": task}]
        return self._template.render([{"role": "user", "content": content}])
