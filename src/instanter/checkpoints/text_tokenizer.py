"""A language model's tokenizer, from a folder as transformers saves it."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from instanter.checkpoints.files import read_bytes, read_object
from instanter.errors import CheckpointError

TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "merges.txt", "added_tokens.json", "tokenizer_config.json")


def holds_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in TOKENIZER_FILES[:2])


def optional_object(path: Path) -> dict[str, Any]:
    return read_object(path) if path.exists() else {}


class TextTokenizer:
    """From `tokenizer.json`, or else from Qwen's `vocab.json` and `merges.txt`, with the added tokens beside them."""

    def __init__(self, folder: Path) -> None:
        if not holds_tokenizer(folder):
            raise CheckpointError(f"expected tokenizer.json, or vocab.json and merges.txt, in {folder}")
        self.folder, self.settings = folder, optional_object(folder / "tokenizer_config.json")
        try:
            self.model = _whole(folder) if (folder / "tokenizer.json").exists() else _from_parts(folder)
            self._add(self.settings.get("added_tokens_decoder", {}), optional_object(folder / "added_tokens.json"))
        except CheckpointError:
            raise
        except Exception as error:  # The tokenizers library raises plain `Exception`.
            raise CheckpointError(f"the tokenizer in {folder} is damaged: {error}") from error
        self.model.no_truncation()
        self.model.no_padding()
        self.size: int = self.model.get_vocab_size()
        self.markers = {each.content: token for token, each in self.model.get_added_tokens_decoder().items()}
        """The added tokens, such as `<|im_end|>`, and their ids."""

    @cached_property
    def rows(self) -> int:
        """Those that an embedding table needs for it. Read it before adding tokens."""
        return int(max(self.model.get_vocab().values(), default=-1)) + 1

    def check_fits(self, rows: int, advice: str = "") -> None:
        """`rows` are the embedding table's."""
        if self.rows > rows:
            sizes = f"has {self.rows} tokens, but the embedding table has {rows} rows"
            raise CheckpointError(f"the tokenizer in {self.folder} {sizes}{advice and '. '}{advice}")

    def _add(self, described: Mapping[str, Any], listed: Mapping[str, int]) -> None:
        from tokenizers import AddedToken

        tokens = {**listed, **{entry["content"]: int(token) for token, entry in described.items()}}
        special = {entry["content"] for entry in described.values() if entry.get("special")}
        for text, token in sorted(tokens.items(), key=lambda item: item[1]):
            if self.model.token_to_id(text) is None:
                self.model.add_tokens([AddedToken(text, normalized=False, special=text in special)])
            if (found := self.model.token_to_id(text)) != token:
                raise CheckpointError(f"the tokenizer's files in {self.folder} give {text!r} both {token} and {found}")


def qwen_splitter(*, marks: bool = False) -> Any:
    """How Qwen splits text before merging, which `vocab.json` does not record. From 3.5 on, `marks` are letters."""
    from tokenizers import Regex, pre_tokenizers

    letters = r"\p{L}\p{M}" if marks else r"\p{L}"
    words = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}| ?[^\s{letters}\p{{N}}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(words), "isolated"), as_bytes])


def _whole(folder: Path) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_str(read_bytes(folder / "tokenizer.json").decode("utf-8-sig"))


def _from_parts(folder: Path) -> Any:
    from tokenizers import Tokenizer, decoders, models, normalizers

    lines = read_bytes(folder / "merges.txt").decode("utf-8-sig").splitlines()
    merges = [line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")]
    tokenizer = Tokenizer(models.BPE(read_object(folder / "vocab.json"), merges))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), qwen_splitter()
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
