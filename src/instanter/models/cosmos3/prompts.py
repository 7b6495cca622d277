"""From a prompt to the text tower's tokens. The added sentences are NVIDIA's, as the model was trained on them."""

import json
import math
from pathlib import Path
from typing import Any, Literal

import numpy as np

from instanter.checkpoints.chat_template import ChatTemplate
from instanter.checkpoints.markers import Markers
from instanter.checkpoints.text_tokenizer import TextTokenizer, optional_object
from instanter.errors import CheckpointError, InputError
from instanter.models.video.contract import Clip, VideoProcessor

Conventions = Literal["diffusers", "nvidia"]

_START = "<|vision_start|>"
_SYSTEM = "You are a helpful assistant who will generate {}s from a give prompt."  # Sic.
_ASPECTS = ((1, 1), (4, 3), (3, 4), (16, 9), (9, 16))


def worded(text: str, clip: Clip, conventions: Conventions, *, negative: bool) -> str:
    """`text` with the clip's duration and size. diffusers denies both in a negative prompt, and NVIDIA does not."""
    if conventions == "diffusers":
        return _with_sentences(text, clip, "not " * negative)
    if (fields := _json_object(text)) is None:
        text = _with_sentences(text.strip(), clip)
        return text.lstrip(".").strip() if negative else text
    return _with_sentences(json.dumps(fields), clip) if negative else json.dumps(_with_fields(fields, clip))


class Cosmos3Processor(VideoProcessor):
    """`rows` are the embedding table's, and `limit` is the most tokens of a prompt."""

    def __init__(self, folder: Path, rows: int, limit: int, conventions: Conventions, *, system: bool) -> None:
        self._tokenizer, self._template = TextTokenizer(folder), ChatTemplate(folder)
        self._limit, self._conventions, self._system = limit, conventions, system
        self._tokenizer.check_fits(rows)
        settings = optional_object(folder / "special_tokens_map.json") | self._tokenizer.settings
        self._named = {
            name: text
            for name, token in settings.items()
            if name.endswith("_token")
            and isinstance(text := token.get("content") if isinstance(token, dict) else token, str)
        }
        if "eos_token" not in self._named:
            raise CheckpointError(f"expected an eos_token in {folder / 'tokenizer_config.json'}, found none")
        self._ending = [self._token(self._named["eos_token"]), self._token(_START)]
        self._markers = Markers(self._tokenizer, (*self._named.values(), _START))

    def tokens(self, prompt: str, clip: Clip, *, negative: bool) -> np.ndarray:
        messages = [{"role": "system", "content": _SYSTEM.format(_kind(clip))}] * self._system
        text = worded(prompt, clip, self._conventions, negative=negative)
        messages.append({"role": "user", "content": self._markers.swap(text)})
        chat = self._template.render(messages, self._named | {"add_vision_id": False}, add_generation_prompt=True)
        tokens = self._markers.encode(chat) + self._ending
        if len(tokens) > self._limit:
            name = "negative_prompt" if negative else "prompt"
            raise InputError(f"{name} makes {len(tokens):,} tokens, and the model has positions for {self._limit:,}")
        return np.array(tokens, np.int64)

    def _token(self, text: str) -> int:
        if (token := self._tokenizer.model.token_to_id(text)) is None:
            raise CheckpointError(f"the tokenizer in {self._tokenizer.folder} has no {text}, which ends every prompt")
        return token


def _kind(clip: Clip) -> str:
    return "image" if clip.frames == 1 else "video"


def _with_sentences(text: str, clip: Clip, denial: str = "") -> str:
    duration = f"The video is {denial}{clip.frames / clip.fps:.1f} seconds long and is {denial}of {clip.fps:.0f} FPS"
    size = f"This {_kind(clip)} is {denial}of {clip.height}x{clip.width} resolution."
    return ". ".join(filter(None, (text.rstrip("."), duration * (clip.frames > 1), size)))


def _json_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _with_fields(fields: dict[str, Any], clip: Clip) -> dict[str, Any]:
    if clip.frames == 1:
        fields = {key: value for key, value in fields.items() if key not in ("duration", "fps")}
    else:
        fields = fields | {"duration": f"{int(clip.frames / clip.fps)}s", "fps": float(clip.fps)}
    across, down = min(_ASPECTS, key=lambda sides: abs(math.log(sides[0] * clip.height / (sides[1] * clip.width))))
    return fields | {"resolution": {"H": clip.height, "W": clip.width}, "aspect_ratio": f"{across},{down}"}
