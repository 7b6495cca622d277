"""GR00T's description of a robot: which cameras, state groups and action groups it has, and at which moments."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from instanter.errors import CheckpointError
from instanter.robots.groot.joints import at_moment
from instanter.robots.groot.poses import Form

_FORMS: dict[str, Form] = {"DEFAULT": "matrix", "XYZ_ROT6D": "xyz+rot6d", "XYZ_ROTVEC": "xyz+rotvec"}
_BY_NAME = BeforeValidator(lambda value: value.upper().replace("+", "_") if isinstance(value, str) else value)
"""Upstream saves an enumeration's names. LeRobot also reads its values."""


class Strict(BaseModel):
    """An unknown setting could change the result, so it is refused, unless it is unset or a feature that is off."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _without_idle_settings(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        idle = [key for key, value in data.items() if value is None or (value is False and key.startswith("use_"))]
        return {key: value for key, value in data.items() if key in cls.model_fields or key not in idle}


class ActionConfig(Strict):
    rep: Annotated[Literal["RELATIVE", "DELTA", "ABSOLUTE"], _BY_NAME]
    """`DELTA` only labels what the data set holds. Like `ABSOLUTE`, it is not converted."""
    type: Annotated[Literal["EEF", "NON_EEF"], _BY_NAME]
    format: Annotated[Literal["DEFAULT", "XYZ_ROT6D", "XYZ_ROTVEC"], _BY_NAME]
    state_key: str | None = None

    def pose(self, where: str) -> Form | None:
        """The form of a relative group, if it is a pose."""
        if self.type == "NON_EEF" and self.format != "DEFAULT":
            raise CheckpointError(f"{where}: a relative NON_EEF group must have the format DEFAULT, not {self.format}")
        return _FORMS[self.format] if self.type == "EEF" else None


class Modality(Strict):
    delta_indices: list[int] = Field(default=[0], min_length=1)
    modality_keys: list[str] = Field(min_length=1)
    sin_cos_embedding_keys: list[str] | None = None
    mean_std_embedding_keys: list[str] | None = None
    action_configs: list[ActionConfig] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        keys = self.modality_keys
        if len(set(keys)) < len(keys):
            raise ValueError(f"modality_keys names a key twice: {keys}")
        if self.delta_indices != sorted(set(self.delta_indices)):
            raise ValueError(f"delta_indices must rise, found {self.delta_indices}")
        if self.action_configs is not None and len(self.action_configs) != len(keys):
            raise ValueError(f"{len(keys)} modality_keys have {len(self.action_configs)} action_configs")
        return self

    def relative(self) -> dict[str, ActionConfig]:
        """The groups that are marked as relative."""
        configs = zip(self.modality_keys, self.action_configs or (), strict=False)
        return {key: config for key, config in configs if config.rep == "RELATIVE"}

    def cameras(self) -> tuple[str, ...]:
        """In the network's order."""
        return tuple(at_moment(key, moment) for moment in self.delta_indices for key in self.modality_keys)


class Modalities(Strict):
    video: Modality
    state: Modality
    action: Modality
    language: Modality
    # Only training reads these.
    mask: Any = Field(default=None, exclude=True)
    rl_info: Any = Field(default=None, exclude=True)
