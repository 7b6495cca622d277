"""The options that every Pi model takes, applied to what its checkpoint says."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from instanter.checkpoints.files import read_object, typed_path
from instanter.checkpoints.tokenizers import TokenizerSource
from instanter.errors import InputError
from instanter.models.options import PathOption, Written
from instanter.models.pi.config import Backbone
from instanter.models.pi.from_lerobot import is_lerobot, setup_from_lerobot
from instanter.models.pi.from_recipe import setup_from_recipe
from instanter.models.pi.processing import Setup
from instanter.robots.lerobot.robot import find_statistics
from instanter.robots.recipe import load_recipe


def read_setup(
    checkpoint: Path,
    network: Backbone,
    recipe: PathOption,
    lerobot_version: str | None,
    statistics: PathOption,
    cameras: Sequence[str] | None,
    float_range: Sequence[float] | None,
) -> Setup:
    """It succeeds without a `recipe` only for a LeRobot folder, and with one only for any other."""
    saved = read_object(checkpoint / "config.json") if (checkpoint / "config.json").exists() else {}
    if is_lerobot(checkpoint, saved):
        if recipe is not None:
            raise InputError(f"recipe does not apply to {checkpoint}: a LeRobot folder describes its own robot")
        setup = setup_from_lerobot(checkpoint, network, saved, lerobot_version, statistics)
    else:
        if lerobot_version is not None:
            raise InputError(f"lerobot_version does not apply to {checkpoint}, which is not a LeRobot folder")
        setup = setup_from_recipe(checkpoint, network, saved, recipe, statistics)
    if cameras is not None:
        setup = replace(setup, cameras=setup.cameras.only(cameras))
    if float_range is not None:
        setup = replace(setup, cameras=setup.cameras.with_floats(float_range))
    return setup


def tokenizer_source(checkpoint: Path, network: Backbone, setup: Setup, given: PathOption) -> TokenizerSource:
    path = None if given is None else typed_path(given)
    return TokenizerSource(checkpoint, network.vocabulary, path, setup.tokenizer_name)


def pinned_options(setup: Setup, source: TokenizerSource, base: Path | None, statistics: PathOption) -> dict[str, Any]:
    """A recipe is written out whole, since a built-in one may be corrected later."""
    pinned, origin = {"tokenizer": source.find(), "base": base}, setup.origin
    if origin["recipe"] is None:
        version = "0.4" if origin["conventions"]["stack"].endswith("0.4") else "0.5"
        return pinned | {"lerobot_version": version, "statistics": statistics and find_statistics(statistics)}
    recipe = load_recipe(origin["recipe"]).model_dump_json(indent=1, exclude={"extends"}, exclude_none=True)
    return pinned | {"recipe": Written("recipe.json", recipe.encode()), "statistics": Path(origin["statistics"])}
