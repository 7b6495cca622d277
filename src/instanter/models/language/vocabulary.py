"""Between a chat's text and its tokens. Only a template can write a special token, never the messages that it holds."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import decoders, pre_tokenizers

from instanter.checkpoints.markers import Markers
from instanter.checkpoints.text_tokenizer import TextTokenizer, optional_object, qwen_splitter
from instanter.errors import CheckpointError

_NAMED = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_LISTED = ("additional_special_tokens", "extra_special_tokens")
_SPACE = "\u2581"
_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_PRINTABLE = (*range(33, 127), *range(161, 173), *range(174, 256))
_BYTES = {256 + index: byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
"""A byte-level piece spells a printable byte as itself, and the others as the characters from 256 on."""


class Vocabulary:
    def __init__(self, folder: Path, rows: int, reserved: Sequence[str] = ()) -> None:
        """`rows` are the embedding table's. The tokens in `reserved` are special whatever the files say."""
        tokenizer = TextTokenizer(folder)
        self._model = model = tokenizer.model
        tokenizer.check_fits(rows, "Pass tokenizer= with the one that the model was trained with")
        settings = optional_object(folder / "special_tokens_map.json") | tokenizer.settings
        self.named = {name: text for name in _NAMED if (text := _content(settings.get(name)))}
        """Such as `bos_token`, for templates."""
        _follow_class(model, settings)
        self._byte_level, self._fallback, self.strips_space = _spelling(model, folder)
        self._added = model.get_added_tokens_decoder()
        listed = [text for name in _LISTED for text in _listed(settings, name, folder)]
        self._markers = markers = Markers(tokenizer, filter(None, (*self.named.values(), *listed, *reserved)))
        self.special, self.swap = markers.special, markers.swap
        self._silent = frozenset((*markers.special.values(), *markers.aliased))

    def definition(self) -> dict[str, Any]:
        """The tokenizer that is used, as `tokenizer.json` would describe it, without the aliases."""
        described = json.loads(self._model.to_str())
        return described | {
            "added_tokens": [each for each in described["added_tokens"] if each["id"] not in self._markers.aliased]
        }

    def frame(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer puts before and after a plain text. A chat gets only its template's."""
        encoding = self._model.encode("a")
        added = encoding.special_tokens_mask
        start = added.index(0) if 0 in added else len(added)
        return encoding.ids[:start], encoding.ids[start + added.count(0) :]

    def encode(self, chat: str, head: int) -> tuple[np.ndarray, int]:
        """The int64 tokens of a template's text, and how many of them lie wholly in its first `head` characters."""
        encoding = self._markers.encoding(chat)
        count, end = len(encoding), len(self.swap(chat[:head]))
        while count and (span := encoding.token_to_chars(count - 1)) and span[1] > end:
            count -= 1
        return np.array(self._markers.tokens(encoding), np.int64), count

    def spell(self, token: int) -> bytes:
        """What it adds to a reply's UTF-8: nothing for a special token, or for an id that has no token."""
        if token in self._silent or (piece := self._model.id_to_token(token)) is None:
            return b""
        if self._byte_level:
            return piece.encode() if token in self._added else piece.translate(_BYTES).encode("latin-1", "replace")
        if self._fallback and (byte := _FALLBACK.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return piece.replace(_SPACE, " ").encode()


def _content(entry: Any) -> str | None:
    text = entry.get("content") if isinstance(entry, dict) else entry
    return text if isinstance(text, str) else None


def _listed(settings: dict[str, Any], name: str, folder: Path) -> list[str | None]:
    if not isinstance(entries := settings.get(name) or [], list | dict):
        raise CheckpointError(f"expected a list as {name} for the tokenizer in {folder}, found {entries!r:.60}")
    return [_content(entry) for entry in (entries.values() if isinstance(entries, dict) else entries)]


def _follow_class(model: Any, settings: dict[str, Any]) -> None:
    """For these classes transformers takes only the pieces from `tokenizer.json`, and splits text in its own way."""
    prefix = settings.get("add_prefix_space")
    match str(settings.get("tokenizer_class")).removesuffix("Fast"):
        case "GPT2Tokenizer":
            model.normalizer, model.pre_tokenizer = None, pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix))
        case "Qwen3_5Tokenizer":
            model.pre_tokenizer = qwen_splitter(marks=True)
        # Some byte-level tokenizers name this class by mistake.
        case "LlamaTokenizer" if getattr(model.model, "byte_fallback", False):
            scheme = "never" if prefix is False else "always" if settings.get("legacy") else "first"
            model.normalizer, model.pre_tokenizer = None, pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
            strip = [] if prefix is False else [decoders.Strip(" ", left=1)]
            model.decoder = decoders.Sequence([decoders.Replace(_SPACE, " "), decoders.ByteFallback(), *strip])


def _spelling(model: Any, folder: Path) -> tuple[bool, bool, bool]:
    """Whether all pieces are bytes, whether some are, and whether a text's first space is dropped."""
    decoder = json.loads(model.decoder.__getstate__()) if model.decoder else {"type": None}
    steps = {step["type"]: step for step in decoder.get("decoders", [decoder])}
    if set(steps) == {"ByteLevel"}:
        return True, False, False
    spaces = {"Replace", "Metaspace"}
    if not set(steps) & spaces or set(steps) - spaces - {"ByteFallback", "Fuse", "Strip"}:
        raise CheckpointError(
            f"expected a byte-level or SentencePiece tokenizer in {folder}, found one that decodes with {list(steps)}"
        )
    prepends = "Metaspace" in steps and steps["Metaspace"].get("prepend_scheme") != "never"
    return False, "ByteFallback" in steps, prepends or steps.get("Strip", {}).get("start", 0) > 0
