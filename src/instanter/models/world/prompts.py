"""Where a world model's prompts get their embeddings: from those made ahead, or else from a T5 encoder."""

import difflib
from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from instanter.errors import CheckpointError, InputError
from instanter.models.options import Written
from instanter.models.text import check_unicode
from instanter.models.video.t5_files import T5Files, T5Prompts
from instanter.models.world.embeddings import HOW_TO_EMBED, embeddings_file, read_embeddings

KEPT = 32
"""How many of the latest prompts' encodings are remembered."""


class Prompts:
    """The network takes `slots` tokens of `width`. `embeddings` is the option `prompt_embeddings`, as it was given.

    `tokenizer` is a folder, and by default the encoder's. Each prompt is encoded after the `prefix`.
    """

    def __init__(
        self,
        *,
        width: int,
        slots: int,
        embeddings: Any = None,
        encoder: Path | None = None,
        tokenizer: Path | None = None,
        prefix: str = "",
    ) -> None:
        self.width, self.slots, self.prefix = width, slots, prefix
        self.stored = {} if embeddings is None else read_embeddings(embeddings, slots, width, prefix)
        self.encoder = None if encoder is None else T5Files(encoder)
        self._encoder_path, self._tokenizer_path = encoder, tokenizer or encoder
        if self.encoder is not None and self.encoder.sizes.width != width:
            raise CheckpointError(
                f"expected a text encoder of width {width}, and that in {encoder} has {self.encoder.sizes.width}"
            )

    @cached_property
    def tokens(self) -> Callable[[str], np.ndarray]:
        """The encoder's, of what `check` gave."""
        assert self.encoder is not None and self._tokenizer_path is not None
        sizes = self.encoder.sizes
        return lru_cache(KEPT)(
            T5Prompts(self._tokenizer_path, sizes.vocabulary, self.slots, mends=not sizes.original).tokens
        )

    def prepare(self) -> None:
        if self.encoder is not None:
            _ = self.tokens
        elif not self.stored:
            raise InputError(
                "this policy has no prompt that it could take: give it text_encoder= (--text-encoder), or "
                f"prompt_embeddings= (--prompt-embeddings) from `{HOW_TO_EMBED}`"
            )

    def check(self, prompt: Any) -> str:
        """The text to embed, if it can be."""
        if not isinstance(prompt, str):
            found = "none" if prompt is None else f"{type(prompt).__name__} {prompt!r:.60}"
            raise InputError(f"this policy needs a prompt as a string, got {found}")
        check_unicode(prompt)
        text = self.prefix + prompt
        if text in self.stored:
            return text
        if self.encoder is None:
            raise InputError(
                f"the prompt {prompt!r:.200} is not among the {len(self.stored)} that have an embedding, and there is "
                f"no text encoder.{self._hint(prompt)} Load with text_encoder= (--text-encoder), or with "
                f"prompt_embeddings= from `{HOW_TO_EMBED}`"
            )
        self.tokens(text)
        return text

    def known(self) -> list[str]:
        """The prompts that need no encoder."""
        return [text.removeprefix(self.prefix) for text in self.stored if text.startswith(self.prefix)]

    def pinned(self) -> dict[str, Any]:
        """A pipeline's options for these prompts. Embeddings of any origin become our own file."""
        embeddings = Written("prompts.safetensors", embeddings_file(self.stored)) if self.stored else None
        return {"text_encoder": self._encoder_path, "prompt_embeddings": embeddings}

    def describe(self) -> dict[str, Any]:
        return {
            "embedded_prompts": len(self.known()),
            "text_encoder": self._encoder_path and str(self._encoder_path),
            **({"prompt_prefix": self.prefix} if self.prefix else {}),
        }

    def _hint(self, prompt: str) -> str:
        if self.stored and not self.known():
            return " They were made with another prompt_prefix."
        return "".join(f" Did you mean {each!r}?" for each in difflib.get_close_matches(prompt[:200], self.known(), 1))
