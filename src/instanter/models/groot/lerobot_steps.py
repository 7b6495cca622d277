"""The processor steps that LeRobot saves for N1.7, and the settings that each may have."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt

from instanter.checkpoints.files import read_json
from instanter.errors import CheckpointError
from instanter.models.groot.pictures import PictureSettings
from instanter.models.groot.settings import COSMOS
from instanter.robots.groot.modalities import Modality
from instanter.robots.groot.scales import GroupStatistics
from instanter.robots.lerobot.steps import (
    POSTPROCESSOR,
    PREPROCESSOR,
    Absolute,
    Batch,
    Device,
    Relative,
    Rename,
    Step,
    StepsFile,
)
from instanter.robots.validation import validated


class Groups(BaseModel):
    """What LeRobot keeps of NVIDIA's description of the robot. It reads no embedding keys."""

    video: Modality | None = None
    state: Modality | None = None
    action: Modality | None = None
    language: Modality | None = None


class Pack(Step):
    """Orders the cameras and normalises the state."""

    embodiment_tag: str = "new_embodiment"
    embodiment_mapping: dict[str, int] | None = None
    state_horizon: Literal[1] = 1
    valid_action_horizon: PositiveInt = 40
    video_horizon: PositiveInt | None = None
    video_modality_keys: list[str] | None = None
    language_key: Literal["task"] = "task"
    formalize_language: bool = True
    normalize_min_max: bool = True
    clip_outliers: bool = True
    raw_stats: GroupStatistics | None = None
    modality_config: Groups | None = None
    # Padding, which the tensors decide, and what only training reads.
    action_horizon: Any = None
    max_state_dim: Any = None
    max_action_dim: Any = None
    use_percentiles: Any = None
    state_dropout_prob: Any = None


class Encode(PictureSettings):
    model_config = ConfigDict(protected_namespaces=())

    model_name: str = COSMOS
    device: str | None = None


class DecodeGroups(Step):
    env_action_dim: NonNegativeInt = 0
    raw_stats: GroupStatistics
    modality_config: Groups
    use_percentiles: bool = False
    use_relative_action: bool = False
    action_decode_transform: Any = None
    """Loading replaces it with that of `config.json`."""


class DecodeFlat(Step):
    env_action_dim: NonNegativeInt = 0
    normalize_min_max: bool = True
    clip_normalized_action: bool = False
    # Loading replaces these too.
    libero_gripper_action: Any = None
    libero_gripper_binarize: Any = None


_IDLE: dict[str, type[BaseModel]] = {"to_batch_processor": Batch, "device_processor": Device}
_STEPS: dict[str, dict[str, type[BaseModel]]] = {
    PREPROCESSOR: {
        "rename_observations_processor": Rename,
        "relative_actions_processor": Relative,
        "groot_n1_7_pack_inputs_v1": Pack,
        "groot_n1_7_vlm_encode_v1": Encode,
    },
    POSTPROCESSOR: {
        "groot_n1_7_action_decode_v1": DecodeGroups,
        "groot_action_unpack_unnormalize_v2": DecodeFlat,
        "absolute_actions_processor": Absolute,
    },
}
"""In the order that is implemented."""
_N15 = ("groot_pack_inputs_v3", "groot_eagle_encode_v3", "groot_action_unpack_unnormalize_v1")


class _Entry(BaseModel):
    registry_name: str = "without a registry_name"
    config: dict[str, Any] = {}
    state_file: str | None = None


class _File(BaseModel):
    steps: list[_Entry]


class GrootSteps(StepsFile):
    def __init__(self, path: Path) -> None:
        entries, known = validated(_File, read_json(path), str(path)).steps, _STEPS[path.name]
        super().__init__(path, [entry.registry_name for entry in entries], known)
        active = []
        for entry in entries:
            if (name := entry.registry_name) in _N15:
                raise CheckpointError(f"{path} is for GR00T N1.5, which is not implemented; N1.6 and N1.7 are")
            if (kind := (known | _IDLE).get(name)) is None:
                raise CheckpointError(
                    f"{path}: the step {name!r} is not implemented, and leaving it out could change the actions. "
                    f"Implemented for GR00T: {', '.join(known | _IDLE)}"
                )
            step = validated(kind, entry.config, f"{path}: step {name}")
            if name in known and getattr(step, "enabled", True):
                self._steps[kind] = step
                active.append(name)
            if kind in (Pack, DecodeFlat) and entry.state_file:
                self.statistics = path.parent / entry.state_file
        if active != (order := [name for name in known if name in active]):
            raise CheckpointError(f"{path}: expected the steps {order}, once each and in that order, found {active}")
