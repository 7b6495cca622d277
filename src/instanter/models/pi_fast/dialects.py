"""Where the two stacks' Pi0-FAST differ beyond the prompt's text, as read from a recipe or from LeRobot's files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from instanter.checkpoints.files import read_object
from instanter.checkpoints.tokenizers import BOS
from instanter.errors import CheckpointError
from instanter.robots.fast.source import SAVED, UNIVERSAL
from instanter.robots.lerobot.steps import PREPROCESSOR, SavedSteps, TokenizeActions
from instanter.robots.recipe import Recipe
from instanter.robots.validation import validated

_SLOTS = 3


@dataclass(frozen=True)
class Dialect:
    stack: Literal["openpi", "lerobot"]
    action_tokenizer: str
    horizon: int
    """The steps that the stack decodes."""
    trained_horizon: int
    """The steps that the model learnt to write."""
    black: tuple[int, ...] = ()
    """The places, among the pictures that the network sees, of black ones."""
    after_prompt: tuple[int, ...] = ()
    """Tokens between the prompt and the reply, which are read both ways like the prompt."""
    skipped: int = 0
    """Positions that are left out before the reply."""
    budget: int = 256
    """The most tokens of a reply, its opening included."""
    reserved: int = 128
    """How many ids at the vocabulary's end come after the action tokens."""
    needs_opening: bool = True


def openpi_dialect(recipe: Recipe, present: tuple[str, ...]) -> Dialect:
    """`present` are the recipe's cameras that this robot has."""
    slots = recipe.slots or [*recipe.cameras, *[None] * (_SLOTS - len(recipe.cameras))]
    # Of openpi's input transforms only ALOHA's masks a camera for this model.
    absent = recipe.absent_cameras or ("masked" if recipe.adapter == "aloha" else "black")
    black = tuple(place for place, name in enumerate(slots) if name not in present and absent == "black")
    name = recipe.action_tokenizer or UNIVERSAL[0]
    return Dialect("openpi", name, recipe.horizon, recipe.horizon, black=black, skipped=1)


class _Config(BaseModel):
    chunk_size: PositiveInt = 50
    n_action_steps: PositiveInt | None = None
    action_tokenizer_name: str = UNIVERSAL[1]
    temperature: float = 0.0
    max_decoding_steps: PositiveInt = 256
    fast_skip_tokens: NonNegativeInt = 128
    validate_action_token_prefix: bool = True


def lerobot_dialect(folder: Path, *, tokenizer_given: bool) -> Dialect:
    """LeRobot trains by its saved step and decodes by `config.json`, and never checks that the two agree."""
    path, steps = folder / "config.json", SavedSteps(folder / PREPROCESSOR)
    config, trained = validated(_Config, read_object(path), str(path)), steps.find(TokenizeActions) or TokenizeActions()
    if config.temperature != 0:
        raise CheckpointError(
            f"{path} sets `temperature` to {config.temperature:g}, but only greedy decoding is implemented. "
            "Training does not use it: set it to 0"
        )
    if trained.fast_skip_tokens not in (None, config.fast_skip_tokens):
        raise CheckpointError(
            f"the files disagree on `fast_skip_tokens`: {path} has {config.fast_skip_tokens}, "
            f"and {steps.path}, which training followed, has {trained.fast_skip_tokens}"
        )
    name = config.action_tokenizer_name
    alike = (None, SAVED, name, *(UNIVERSAL if name in UNIVERSAL else ()))
    if trained.action_tokenizer_name not in alike and not tokenizer_given:
        raise CheckpointError(
            f"the files disagree on the action tokenizer: {path} names {name!r}, and {steps.path}, which training "
            f"followed, names {trained.action_tokenizer_name!r}. Say which with action_tokenizer="
        )
    if trained.action_tokenizer_name == SAVED:
        name = SAVED
    if (horizon := config.n_action_steps or config.chunk_size) > config.chunk_size:
        raise CheckpointError(f"{path}: `n_action_steps`, {horizon}, is more than `chunk_size`, {config.chunk_size}")
    return Dialect(
        "lerobot",
        name,
        horizon,
        config.chunk_size,
        after_prompt=(BOS,),
        budget=config.max_decoding_steps,
        reserved=config.fast_skip_tokens,
        needs_opening=config.validate_action_token_prefix,
    )
