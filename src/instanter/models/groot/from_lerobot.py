"""LeRobot's processing of N1.7, as a folder's `config.json` and saved steps give it."""

import os
import re
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt

from instanter.checkpoints.files import read_object, typed_path
from instanter.checkpoints.remote import cached_file
from instanter.errors import CheckpointError, InputError
from instanter.models.groot import embodiments
from instanter.models.groot.lerobot_joints import read_joints
from instanter.models.groot.lerobot_steps import DecodeGroups, Encode, GrootSteps, Groups, Pack
from instanter.models.groot.pictures import Pictures
from instanter.models.groot.processing import Setup
from instanter.models.groot.settings import Settings, Transformer
from instanter.robots.frames import Cameras
from instanter.robots.groot.joints import GroupedJoints, at_moment
from instanter.robots.groot.modalities import Modalities, Modality
from instanter.robots.lerobot.robot import ACTION, STATE
from instanter.robots.lerobot.steps import POSTPROCESSOR, PREPROCESSOR, Feature, Rename, check_implemented
from instanter.robots.validation import validated

_BASE = "nvidia/GR00T-N1.7-3B"
_RELEASED: dict[str, Any] = {
    "model_type": "Gr00tN1d7",
    "vl_self_attention_cfg": Transformer(num_attention_heads=32, positional_embeddings=None),
}
"""With the defaults of `Settings`, the released base model's config. LeRobot also fills gaps in any other from it."""
_SWITCHES = ("use_amp", "use_bf16", "use_flash_attention", "use_peft", "use_relative_actions")
_IMAGES = "observation.images"
_TEMPLATES = ("chat_template.jinja", "tokenizer_config.json", "chat_template.json")


class _Config(BaseModel):
    input_features: dict[str, Feature]
    output_features: dict[str, Feature]
    base_model_path: str | None = None
    embodiment_tag: str = "new_embodiment"
    chunk_size: PositiveInt = 40
    n_action_steps: PositiveInt = 40
    num_inference_timesteps: PositiveInt | None = None
    action_decode_transform: Literal["auto", "libero", "none", ""] | None = "auto"
    use_relative_actions: bool = False


def setup_from_lerobot(
    folder: Path,
    saved_config: dict[str, Any],
    embodiment: str | None,
    letterbox: bool | None,
    base: str | os.PathLike[str] | None,
) -> Setup:
    if missing := [name for name in (PREPROCESSOR, POSTPROCESSOR) if not (folder / name).is_file()]:
        raise CheckpointError(f"{folder} is a LeRobot folder, but lacks {missing}; copy all of pretrained_model/")
    before, after = GrootSteps(folder / PREPROCESSOR), GrootSteps(folder / POSTPROCESSOR)
    check_implemented(folder, saved_config, _SWITCHES)
    config, pack, encode = (
        validated(_Config, saved_config, str(folder / "config.json")),
        before.need(Pack),
        before.need(Encode),
    )
    name = embodiments.choose(embodiment, [pack.embodiment_tag])
    slots = embodiments.SLOTS["groot_n17"] if pack.embodiment_mapping is None else pack.embodiment_mapping
    if name not in slots:  # LeRobot would take another robot's slot, 0.
        raise CheckpointError(f"{before.path}: embodiment_mapping has no id for {name!r}, only for {list(slots)}")
    settings, source, notices = _base_settings(folder, config, base)
    joints = _joints(config, before, after, settings.horizon)
    used, unused = _camera_keys(config, before)
    if len(used) != len(pack.video_modality_keys or used):
        notices.append(
            f"The base model has the cameras {pack.video_modality_keys}; as in LeRobot, it gets {list(used)}."
        )
    modalities = _modalities(pack, list(used), joints)
    video = modalities.video
    stand_ins = {at_moment(key, moment): key for moment in video.delta_indices[:-1] for key in used}
    if stand_ins:
        notices.append(f"Unless {list(stand_ins)} are given, the current frames stand in for them, as in LeRobot.")
    return Setup(
        settings=settings,
        embodiment=name,
        slot=slots[name],
        modalities=modalities,
        cameras=Cameras(video.cameras(), tuple(unused)),
        pictures=Pictures(
            encode, "LeRobot", encode.letter_box_transform if letterbox is None else letterbox, before.path
        ),
        joints=joints,
        backbone=encode.model_name,
        templates=_TEMPLATES,
        formalise=pack.formalize_language,
        empty_prompt="Perform the task.",
        stand_ins=stand_ins,
        camera_keys=used | unused,
        state_keys={before.source_of(STATE): len(joints.state_names)},
        notices=tuple(notices),
        origin={
            "layout": "lerobot safetensors",
            "base": source,
            "processor_steps": {"before": before.names, "after": after.names},
            "camera_keys": used,
            "statistics": ", ".join(str(path) for path in (before.statistics, after.statistics or after.path) if path),
        },
    )


def _base_settings(
    folder: Path, config: _Config, given: str | os.PathLike[str] | None
) -> tuple[Settings, str, list[str]]:
    """The network's settings are only in its base model's `config.json`. Also gives their source, and any notice."""
    name = os.fspath(given or config.base_model_path or _BASE)
    roots = [Path()] if given else [folder, folder.parent, Path()]
    places = (root / typed_path(name) for root in roots)
    files = (place if place.suffix == ".json" else place / "config.json" for place in places)
    path = next((file for file in files if file.is_file()), None) or cached_file(name, "config.json")
    notices = []
    if path is None and not re.search(r"gr00t[-_]n1\.7-3b(/snapshots/\w+)?/?$", name, re.IGNORECASE):
        raise (InputError if given else CheckpointError)(
            f"the base model of {folder} is {name}, whose config.json is not on this machine. "
            f"Pass base= with its folder, which needs only that file, or base={_BASE!r} if it has that one's sizes"
        )
    if path is None and name != _BASE:
        notices.append(f"The base model, {name}, is not on this machine. Assuming the settings of {_BASE}.")
    saved = _RELEASED | (read_object(path) if path else {})
    if path and read_object(path).get("model_type") != _RELEASED["model_type"]:
        raise CheckpointError(f"{path} is not the config of an N1.7 model in NVIDIA's layout")
    if config.num_inference_timesteps:
        saved["num_inference_timesteps"] = config.num_inference_timesteps
    return validated(Settings, saved, str(path)), str(path or _BASE), notices


def _joints(config: _Config, before: GrootSteps, after: GrootSteps, most_steps: int) -> GroupedJoints:
    state, action = config.input_features.get(STATE), config.output_features.get(ACTION)
    if not state or not action or len(state.shape) != 1 or len(action.shape) != 1:
        found = {key: each.shape for key, each in (config.input_features | config.output_features).items()}
        raise CheckpointError(f"{before.path.parent}: config.json must have flat {STATE} and {ACTION}, found {found}")
    limits = [most_steps, config.chunk_size, config.n_action_steps, before.need(Pack).valid_action_horizon]
    if (grouped := after.find(DecodeGroups)) and grouped.modality_config.action:
        limits.append(len(grouped.modality_config.action.delta_indices))
    transform = config.action_decode_transform
    libero = transform == "libero" or (transform == "auto" and config.embodiment_tag == "libero_sim")
    joints = read_joints(before, after, (state.shape[0], action.shape[0]), min(limits), libero=libero)
    if config.use_relative_actions and not joints.relative:
        raise CheckpointError(
            f"{before.path.parent}: config.json has use_relative_actions, but no saved step is relative"
        )
    return joints


def _camera_keys(config: _Config, before: GrootSteps) -> tuple[dict[str, str], dict[str, str]]:
    """The robot's observation keys by short name: those that the network reads, in its order, and those it ignores."""
    renames = (before.find(Rename) or Rename()).rename_map
    robots: dict[str, str] = {}
    for key in (key for key, feature in config.input_features.items() if feature.type == "VISUAL"):
        # The features are named as before the renaming, or as after it if they were inherited from a base policy.
        for source in [source for source, target in renames.items() if target == key] or [key]:
            if robots.setdefault(renames.get(source, source), source) != source:
                raise CheckpointError(
                    f"{before.path}: rename_map sends several cameras to {renames.get(source, source)}"
                )
    offered = sorted(key for key in robots if key.startswith(_IMAGES)) or [key for key in robots if key == _IMAGES[:-1]]
    if not offered:
        raise CheckpointError(f"{before.path.parent}: config.json has no camera among {list(config.input_features)}")
    matched = []
    for key in before.need(Pack).video_modality_keys or ():
        # LeRobot's LIBERO data sets have their own name for the wrist's camera.
        spellings = [f"{_IMAGES}.{each}" for each in (key, *["image2"] * (key == "wrist_image"))]
        matched += [each for each in spellings if each in offered][:1]
    short = {key: source.removeprefix("observation.").removeprefix("images.") for key, source in robots.items()}
    if len(set(short.values())) < len(short):
        short = robots
    used = matched or offered
    return {short[key]: robots[key] for key in used}, {short[key]: robots[key] for key in robots if key not in used}


def _modalities(pack: Pack, cameras: list[str], joints: GroupedJoints) -> Modalities:
    """NVIDIA's description of this robot."""
    saved, frames = pack.modality_config or Groups(), pack.video_horizon or 1
    earlier = saved.video.delta_indices[:-1] if saved.video else []
    if len(earlier) != frames - 1 or 0 in earlier:
        earlier = list(range(1 - frames, 0))
    action = Modality(modality_keys=list(joints.action_groups), delta_indices=list(range(joints.horizon)))
    if saved.action and saved.action.modality_keys == action.modality_keys:
        action = action.model_copy(update={"action_configs": saved.action.action_configs})
    return Modalities(
        video=Modality(modality_keys=cameras, delta_indices=[*earlier, 0]),
        state=Modality(modality_keys=list(joints.state_groups)),
        action=action,
        language=saved.language or Modality(modality_keys=["task"]),
    )
