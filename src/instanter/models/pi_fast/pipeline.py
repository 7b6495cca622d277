"""Opening a Pi0-FAST checkpoint of either stack."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from instanter.errors import CheckpointError
from instanter.models.options import PathOption, check_paths, check_switches
from instanter.models.pi.options import pinned_options, read_setup, tokenizer_source
from instanter.models.pi.weights import Weights, detect_variant
from instanter.models.pi_fast.config import FastConfig
from instanter.models.pi_fast.dialects import Dialect, lerobot_dialect, openpi_dialect
from instanter.models.pi_fast.model import PiFast
from instanter.models.pi_fast.processing import FastProcessor
from instanter.models.pipeline import Pipeline
from instanter.models.reply import Reply
from instanter.robots.fast.grammar import ActionGrammar
from instanter.robots.fast.source import UNIVERSAL_SIZE, ActionSource
from instanter.robots.recipe import load_recipe

if TYPE_CHECKING:
    from torch import Tensor


class FastPipeline(Pipeline):
    """`docs/pi0fast.md` explains the options."""

    config = "pi0fast"
    processor: FastProcessor

    def __init__(
        self,
        checkpoint: Path,
        *,
        recipe: PathOption = None,
        cameras: Sequence[str] | None = None,
        tokenizer: PathOption = None,
        action_tokenizer: PathOption = None,
        statistics: PathOption = None,
        base: str | Path | None = None,
        constrain: bool | None = None,
        lerobot_version: str | None = None,
        float_range: Sequence[float] | None = None,
    ) -> None:
        check_paths(tokenizer=tokenizer, action_tokenizer=action_tokenizer, statistics=statistics, base=base)
        check_switches(constrain=constrain)

        self._weights = Weights(checkpoint, base=base)
        network, given = self._weights.backbone, action_tokenizer is not None
        if network.variant != self.config:
            raise CheckpointError(f"config is {self.config!r}, but {checkpoint} holds the tensors of {network.variant}")

        setup = read_setup(checkpoint, network, recipe, lerobot_version, statistics, cameras, float_range)
        if recipe is None:
            self._dialect = dialect = lerobot_dialect(checkpoint, tokenizer_given=given)
        else:
            self._dialect = dialect = openpi_dialect(load_recipe(recipe), setup.cameras.used)
        constrained, notices = _constraint(constrain, dialect, checkpoint)
        text = tokenizer_source(checkpoint, network, setup, tokenizer)
        actions = ActionSource(checkpoint, os.fspath(action_tokenizer or dialect.action_tokenizer), given)
        self.processor = FastProcessor(setup, dialect, network, text, actions, constrained=constrained)
        self.steps = dialect.budget - self.processor.forced
        self.notices = self._weights.notices + setup.notices + notices
        self._outlined, self._actions = False, actions
        self._pinned = partial(pinned_options, setup, text, self._weights.base, statistics)

    @classmethod
    def recognises(cls, checkpoint: Path) -> bool:
        return detect_variant(checkpoint) == cls.config

    def build(self) -> PiFast:
        """Until the tokenizers are on this machine it has the universal one's sizes, which serve to describe it."""
        network, dialect, processor = self._weights.backbone, self._dialect, self.processor
        config = FastConfig(
            network.vision, network.language, network.vocabulary, dialect.black, processor.forced, dialect.skipped
        )
        self._outlined = processor.needs_download()
        if not processor.constrained:
            return PiFast(config, Reply(self.steps, stops=() if self._outlined else processor.reader.stops))
        if self._outlined:
            return PiFast(config, Reply(self.steps, tuple(range(min(UNIVERSAL_SIZE, network.vocabulary)))))
        reader, coefficients = processor.reader, processor.spec.horizon * len(processor.spec.joint_names)
        return PiFast(
            config, Reply(self.steps, reader.ids, ActionGrammar(reader.actions.pieces, coefficients, self.steps))
        )

    def weights(self, device: str) -> Iterator[tuple[str, Tensor]]:
        if self._outlined:
            raise RuntimeError("the network was built before processor.prepare(), and is only an outline")
        return self._weights.tensors(device, self.processor.reader.ids if self.processor.constrained else None)

    def pinned(self) -> dict[str, Any]:
        return {**self._pinned(), "action_tokenizer": self._actions.find(), "constrain": self.processor.constrained}

    def describe(self) -> dict[str, Any]:
        return {**self._weights.describe(), **self.processor.describe(), "steps": self.steps}


def _constraint(wanted: bool | None, dialect: Dialect, checkpoint: Path) -> tuple[bool, tuple[str, ...]]:
    """Whether to constrain the reply, and what the user should know about that."""
    path = checkpoint / "config.json"
    if dialect.horizon != dialect.trained_horizon:
        reason = (
            f"{path} has a `chunk_size` of {dialect.trained_horizon}, which LeRobot trains on, and an "
            f"`n_action_steps` of {dialect.horizon}, which it decodes, so the length of a reply is in doubt"
        )
        advice = "Make the two equal to the length that the model writes, normally `chunk_size`"
        if wanted:
            raise CheckpointError(f"{reason} and cannot be constrained. {advice}")
        kept = f"Replies are not constrained, and the longer kind gives its first {dialect.horizon} steps"
        return False, (f"{reason}. {kept}. {advice}, for constrained and faster decoding.",)
    if wanted is None and not dialect.needs_opening:
        return True, (
            f"{path} lets a reply go without `Action: `. Assuming that the model writes it, as LeRobot's training "
            "teaches. If it does not, pass constrain=False.",
        )
    return wanted is not False, ()
