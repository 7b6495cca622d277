"""LeRobot's processing, as a folder's `config.json` and saved steps give it."""

import os
import re
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt

from instanter.checkpoints.tokenizers import PALIGEMMA
from instanter.errors import CheckpointError, InputError
from instanter.models.pi.config import Backbone
from instanter.models.pi.processing import Setup
from instanter.models.pi.prompts import PromptFormat
from instanter.robots.lerobot.robot import STATE, RobotConfig, camera_keys, find_statistics, read_cameras, read_joints
from instanter.robots.lerobot.steps import (
    POSTPROCESSOR,
    PREPROCESSOR,
    FastPrompt,
    NewLine,
    SavedSteps,
    StatePrompt,
    Tokenize,
    TokenizeActions,
    check_implemented,
)
from instanter.robots.letterbox import Letterbox
from instanter.robots.validation import validated

_SWITCHES = {"use_amp", "use_kv_cache", "use_peft", "use_relative_actions"}
_FIRST_PORT = {"resize_imgs_with_padding", "proj_width", "adapt_to_pi_aloha"}
"""Fields that only the Pi0 of LeRobot 0.3 and before has."""
_DETECTED = (
    "config.json was written by LeRobot 0.4.2 or before, so its conventions are followed. Later versions run this "
    "checkpoint with other inputs than it was trained on; to do as they do, pass lerobot_version='0.5'."
)


class _Config(RobotConfig):
    chunk_size: PositiveInt = 50
    n_action_steps: PositiveInt | None = None
    num_inference_steps: PositiveInt = 10
    max_state_dim: PositiveInt = 32
    image_resolution: tuple[int, int] = (224, 224)


def is_lerobot(folder: Path, saved_config: dict[str, Any]) -> bool:
    return "input_features" in saved_config or (folder / PREPROCESSOR).exists()


def setup_from_lerobot(
    folder: Path,
    network: Backbone,
    saved_config: dict[str, Any],
    version: str | None,
    statistics: str | os.PathLike[str] | None,
) -> Setup:
    _refuse_other_networks(folder, saved_config)
    if missing := [name for name in ("config.json", PREPROCESSOR, POSTPROCESSOR) if not (folder / name).is_file()]:
        raise CheckpointError(f"{folder} is a LeRobot folder, but lacks {missing}; copy all of pretrained_model/")
    config = validated(_Config, saved_config, str(folder / "config.json"))
    size = network.vision.image
    if config.image_resolution != (size, size):
        raise CheckpointError(
            f"{folder}: config.json has an image_resolution of {config.image_resolution}, "
            f"but the tensors are for {size}x{size} pixels"
        )
    before, after = SavedSteps(folder / PREPROCESSOR), SavedSteps(folder / POSTPROCESSOR)
    told = _saved_by_0_4(saved_config, before) if version is None else _is_0_4(version)
    old = bool(told)
    given = None if statistics is None else find_statistics(statistics)
    prompt = (_fast_prompt if network.variant == "pi0fast" else _flow_prompt)(before, old)
    files = dict.fromkeys(str(path) for path in ([given] if given else [before.statistics, after.statistics]) if path)
    cameras, joints = read_cameras(config, before), read_joints(config, before, after, given, config.max_state_dim)
    used, unused = camera_keys(config, before)
    return Setup(
        cameras=cameras,
        # 0.4 fills the bars with -1 while the picture still runs from 0 to 1.
        letterbox=Letterbox(size, "bilinear", bars=-3.0 if old else -1.0),
        joints=joints,
        prompt=prompt,
        horizon=config.chunk_size,
        steps=config.num_inference_steps,
        camera_keys=used | unused,
        state_keys={before.source_of(STATE): len(joints.state_names)},
        float_frames=True,
        tokenizer_name=before.need(Tokenize).tokenizer_name or PALIGEMMA,
        notices=(_assumption(prompt),) if told is None else (_DETECTED,) if old and version is None else (),
        origin={
            "recipe": None,
            "processor_steps": {"before": before.names, "after": after.names},
            "camera_keys": used,
            "n_action_steps": config.n_action_steps or config.chunk_size,
            "statistics": ", ".join(files) or None,
            "conventions": {"stack": "LeRobot 0.4" if old else "LeRobot 0.5 and later"},
        },
    )


def _refuse_other_networks(folder: Path, saved_config: dict[str, Any]) -> None:
    if fields := sorted(_FIRST_PORT & saved_config.keys()):
        raise CheckpointError(
            f"{folder} holds the Pi0 of LeRobot 0.3 or before (config.json has {fields}), whose processing differs "
            "from every later version's and is not implemented. Run it with that LeRobot, or train with 0.4 or later"
        )
    check_implemented(folder, saved_config, _SWITCHES)


def _is_0_4(version: str) -> bool:
    match = re.fullmatch(r"v?(\d+)\.(\d+)(\.\w+)*", str(version))
    if not match or (release := (int(match[1]), int(match[2]))) < (0, 4):
        raise InputError(f"lerobot_version must be '0.4' or a later version, such as '0.6', got {version!r}")
    return release == (0, 4)


def _saved_by_0_4(saved_config: dict[str, Any], before: SavedSteps) -> bool | None:
    """LeRobot saves every field that it has, and no version. `None` if the fields do not tell."""
    if "use_relative_actions" in saved_config:  # New in 0.5.1.
        return False
    # A config without the optimiser's fields is not LeRobot's own, and a base without statistics was trained by openpi.
    trained = "optimizer_lr" in saved_config and before.statistics is not None
    return True if trained and "use_peft" not in saved_config else None  # New in 0.4.3.


def _fast_prompt(before: SavedSteps, old: bool) -> PromptFormat:
    state = before.need(FastPrompt)
    if before.find(NewLine) or before.find(StatePrompt):
        raise CheckpointError(f"{before.path}: a second prompt step beside Pi0-FAST's own is not implemented")
    return PromptFormat("fast", before.need(Tokenize).max_length, least_bins=state.max_state_dim if old else 0)


def _flow_prompt(before: SavedSteps, old: bool) -> PromptFormat:
    if before.find(FastPrompt) or before.find(TokenizeActions):
        raise CheckpointError(f"{before.path} has steps of Pi0-FAST, but the tensors have an action expert")
    limit, state = before.need(Tokenize).max_length, before.find(StatePrompt)
    if state and before.find(NewLine):
        raise CheckpointError(f"{before.path}: a newline step together with the state's prompt step is not implemented")
    if state:
        return PromptFormat("state", limit, least_bins=state.max_state_dim if old else 0)
    style: Literal["newline", "verbatim"] = "newline" if before.find(NewLine) else "verbatim"
    return PromptFormat(style, limit)


def _assumption(prompt: PromptFormat) -> str:
    padding = " and padded the state in the prompt to 32 values" if prompt.has_state else ""
    return (
        f"Assuming the conventions of LeRobot 0.5 and later. LeRobot 0.4 made the bars around a frame darker{padding}, "
        "and the files do not tell which trained this model. If it was 0.4, pass lerobot_version='0.4'."
    )
