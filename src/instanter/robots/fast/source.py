"""Finding or fetching the two data files of a FAST action tokenizer, which the checkpoints seldom include."""

import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from instanter.checkpoints.files import typed_path
from instanter.checkpoints.remote import cached_file
from instanter.errors import CheckpointError
from instanter.robots.fast.tokens import SETTINGS, VOCABULARIES, ActionTokenizer, vocabulary_file

UNIVERSAL = ("physical-intelligence/fast", "lerobot/fast-action-tokenizer")
"""The tokenizer that was fitted to many robots, under openpi's name for it and LeRobot's."""
UNIVERSAL_SIZE = 2048
SAVED = "action_tokenizer"
"""The folder inside a checkpoint where LeRobot saves a copy, after 0.6.1."""

_HUB_ID = re.compile(r"(?:hf://)?([A-Za-z0-9][\w.-]*/\w[\w.-]*)(?:@(.+))?")

logger = logging.getLogger("instanter")


@dataclass(frozen=True)
class ActionSource:
    """Where a checkpoint's action tokenizer comes from. Making one touches no file."""

    checkpoint: Path
    name: str
    """A folder, one of its two files, or a Hugging Face id."""
    given: bool = False
    """Whether the user chose it. If so, the checkpoint's folder is not searched."""

    def find(self) -> Path | None:
        """The folder to read, if there is one on this machine."""
        for place in self._places():
            if place.is_dir():
                return place
            if place.exists():
                if place.name not in (SETTINGS, VOCABULARIES[0]):
                    raise CheckpointError(
                        f"action_tokenizer: {place} is neither a folder nor its {SETTINGS} or {VOCABULARIES[0]}"
                    )
                return place.parent
        if self.given and not _HUB_ID.fullmatch(self.name):
            raise CheckpointError(f"action_tokenizer: there is no folder {self.name}, and it is no Hugging Face id")
        return self._from_hub(cached_file)

    def open(self) -> ActionTokenizer:
        """Find or download it. Of a repository only the data files are fetched, and never its code."""
        try:
            folder = self.find() or self._from_hub(_downloaded)
        except CheckpointError:
            raise
        except Exception as error:  # The HTTP library, and so the base of its errors, differs between hub versions.
            raise self._missing(f"its download failed: {' '.join(str(error).split())[:200]}") from None
        if folder is None:
            raise self._missing(f"it is not a Hugging Face repository with {SETTINGS} and {VOCABULARIES[0]}")
        return ActionTokenizer.read(folder)

    def _places(self) -> Iterator[Path]:
        if not self.given:
            yield from (self.checkpoint / SAVED, self.checkpoint / typed_path(self.name))
        if self.given or self.name != SAVED:  # The working folder's would be another checkpoint's.
            yield typed_path(self.name)

    def _from_hub(self, get: Callable[[str, str, str | None], Path | None]) -> Path | None:
        if not (match := _HUB_ID.fullmatch(self.name)) or not (settings := get(match[1], SETTINGS, match[2])):
            return None
        # From the same snapshot, so that the two files belong together.
        folder = settings.parent
        if vocabulary_file(folder).exists() or any(get(match[1], file, folder.name) for file in VOCABULARIES):
            return folder
        return None

    def _missing(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"found no action tokenizer {self.name!r} on this machine, and {reason}. Pass action_tokenizer= with a "
            f"folder that holds the {SETTINGS} and {VOCABULARIES[0]} that the model was trained with"
        )


def _downloaded(repository: str, file: str, revision: str | None) -> Path | None:
    import huggingface_hub
    from huggingface_hub import errors

    logger.info("Downloading %s of %s", file, repository)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file, revision=revision))
    except errors.LocalEntryNotFoundError:
        raise OSError("the Hub cannot be reached, or HF_HUB_OFFLINE is set") from None
    except errors.EntryNotFoundError:
        return None
