"""NVIDIA's processing, as `processor_config.json`, `statistics.json` and `embodiment_id.json` give it."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, RootModel, StrictInt

from instanter.checkpoints.chat_template import TEMPLATE_FILES
from instanter.checkpoints.files import read_object
from instanter.errors import CheckpointError
from instanter.models.groot import embodiments
from instanter.models.groot.pictures import Fraction, Pictures, PictureSettings, Pixels
from instanter.models.groot.processing import Setup
from instanter.models.groot.settings import Settings
from instanter.robots.frames import Cameras
from instanter.robots.groot.joints import ActionGroup, GroupedJoints, StateGroup
from instanter.robots.groot.modalities import Modalities, Modality
from instanter.robots.groot.scales import GroupStatistics, Scale, read_statistics
from instanter.robots.scaling import Mode
from instanter.robots.validation import validated

_PROCESSOR, _STATISTICS, _SLOTS = "processor_config.json", "statistics.json", "embodiment_id.json"


class _Processing(PictureSettings):
    """The defaults are those of N1.7's processor."""

    model_config = ConfigDict(protected_namespaces=())

    modality_configs: dict[str, Any]
    use_percentiles: bool = False
    clip_outliers: bool = True
    apply_sincos_state_encoding: bool = False
    use_relative_action: bool = False
    exclude_state: bool = False
    formalize_language: bool = True
    shortest_image_edge: Pixels | None = 256
    crop_fraction: Fraction | None = 0.95
    model_name: str | None = None
    use_mean_std: bool = False
    # Padding, which the tensors decide, and what only training reads.
    model_type: Any = None
    max_state_dim: Any = None
    max_action_dim: Any = None
    max_action_horizon: Any = None
    random_rotation_angle: Any = None
    color_jitter_params: Any = None
    extra_augmentation_config: Any = None
    state_dropout_prob: Any = None


class _File(BaseModel):
    processor_class: str | None = None
    processor_kwargs: _Processing


def setup_from_nvidia(
    folder: Path, saved_config: dict[str, Any], embodiment: str | None, letterbox: bool | None
) -> Setup:
    settings = validated(Settings, saved_config, str(folder / "config.json"))
    home = folder / "processor" if (folder / "processor").is_dir() and not (folder / _PROCESSOR).exists() else folder
    file = validated(_File, read_object(home / _PROCESSOR), str(home / _PROCESSOR))
    if file.processor_class not in (None, f"{settings.model_type}Processor"):
        raise CheckpointError(
            f"{home / _PROCESSOR} is for {file.processor_class}, but the model is {settings.model_type}"
        )
    processing, statistics = file.processor_kwargs, read_object(home / _STATISTICS)
    described = sorted(name for name in processing.modality_configs if statistics.get(name))
    if not described:
        raise CheckpointError(
            f"{home} describes no robot in full: {_PROCESSOR} has {list(processing.modality_configs)}, "
            f"and {_STATISTICS} has {list(statistics)}"
        )
    name = embodiments.choose(embodiment, described)
    modalities = validated(Modalities, processing.modality_configs[name], f"{home / _PROCESSOR}: {name}")
    where = f"{home / _STATISTICS}: {name}"
    pictures, notices = _pictures(settings, processing, letterbox, home / _PROCESSOR)
    if processing.use_albumentations and not processing.shortest_image_edge and not pictures.letterbox:
        notices.append(
            "shortest_image_edge is not set. Assuming that frames kept their aspect ratio in training; some of "
            "NVIDIA's code squashes them to image_target_size. If that trained this model, pass them squashed."
        )
    if processing.use_mean_std:
        notices.append("use_mean_std is set and, as in NVIDIA's code, has no effect: only mean_std_embedding_keys has.")
    if (rows := modalities.action.delta_indices) != list(range(len(rows))):
        notices.append(
            f"The rows of a chunk are for the steps {rows}, counted from the observation. "
            "Executing one on each step from now would move the robot wrongly."
        )
    return Setup(
        settings=settings,
        embodiment=name,
        slot=_slot(home / _SLOTS, settings, name),
        modalities=modalities,
        cameras=Cameras(modalities.video.cameras()),
        pictures=pictures,
        joints=_joints(processing, modalities, validated(GroupStatistics, statistics[name], where), where),
        backbone=settings.backbone if settings.version == "groot" else processing.model_name or settings.backbone,
        templates=() if settings.version == "groot" else TEMPLATE_FILES,
        formalise=processing.formalize_language,
        sees_state=not processing.exclude_state,
        notices=tuple(notices),
        origin={"layout": "NVIDIA safetensors", "embodiments": described, "statistics": str(home / _STATISTICS)},
    )


def _joints(processing: _Processing, modalities: Modalities, statistics: GroupStatistics, where: str) -> GroupedJoints:
    state, action, horizon = modalities.state, modalities.action, len(modalities.action.delta_indices)
    ranged: Mode = "quantiles" if processing.use_percentiles else "min_max"

    def scale(modality: Modality, kind: str, key: str, mode: Mode, clip: bool, steps: int = 0) -> Scale:
        mode = "mean_std" if key in (modality.mean_std_embedding_keys or ()) else mode
        pair = read_statistics(getattr(statistics, kind).get(key), mode, f"{where} > {kind} > {key}", steps)
        return Scale.of(mode, *pair, clip=clip, flat="close")

    def action_group(key: str) -> ActionGroup:
        # Actions are clipped whatever `clip_outliers` says, and relative ones never use percentiles.
        absolute = scale(action, "action", key, ranged, True)
        if not processing.use_relative_action or (config := action.relative().get(key)) is None:
            return ActionGroup(key, absolute)
        relative = scale(action, "relative_action", key, "min_max", True, horizon)
        if relative.width != absolute.width:
            raise CheckpointError(
                f"{where}: {key} has {absolute.width} values, but {relative.width} as a relative action"
            )
        return ActionGroup(key, relative, config.state_key or key, config.pose(f"{where} > {key}"))

    angles = (processing.apply_sincos_state_encoding and state.sin_cos_embedding_keys) or ()
    groups = [
        StateGroup(key, scale(state, "state", key, ranged, processing.clip_outliers), key in angles)
        for key in state.modality_keys
    ]
    return GroupedJoints(groups, list(map(action_group, action.modality_keys)), horizon, moments=state.delta_indices)


def _slot(path: Path, settings: Settings, name: str) -> int:
    listed = validated(RootModel[dict[str, StrictInt]], read_object(path), str(path)).root if path.exists() else {}
    if (slot := (embodiments.SLOTS[settings.version] | listed).get(name)) is None:
        raise CheckpointError(f"{path} gives no id for the embodiment {name!r}, which has no built-in one")
    return slot


def _pictures(
    settings: Settings, processing: _Processing, given: bool | None, path: Path
) -> tuple[Pictures, list[str]]:
    saved, stated, old = processing.letter_box_transform, processing.model_fields_set, settings.version == "groot"
    if old and "shortest_image_edge" not in stated:
        processing = processing.model_copy(update={"shortest_image_edge": 512})
    if old and "letter_box_transform" not in stated:
        # Until there was a flag, the path through torchvision always letterboxed.
        saved = not processing.use_albumentations
    pictures = Pictures(processing, "NVIDIA", saved if given is None else given, path)
    if saved or given is not None:
        return pictures, []
    when = "from February to June 2026" if old else "at N1.7's release"
    return pictures, [
        "Assuming that frames were not letterboxed in training, as NVIDIA's current code does when "
        f"letter_box_transform is not set. Its code {when} always letterboxed, and the files do not tell which trained "
        "this model. If it was that, pass letterbox=True (--letterbox). Square frames are not affected."
    ]
