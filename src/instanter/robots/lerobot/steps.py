"""LeRobot's saved processor pipelines: the steps that we implement, and the settings that each may have."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveFloat, PositiveInt

from instanter.checkpoints.files import read_json
from instanter.errors import CheckpointError
from instanter.robots.validation import validated

PREPROCESSOR, POSTPROCESSOR = "policy_preprocessor.json", "policy_postprocessor.json"

NormalizationMode = Literal["IDENTITY", "MEAN_STD", "MIN_MAX", "QUANTILES", "QUANTILE10"]


class Feature(BaseModel):
    type: str
    shape: list[PositiveInt]


class Step(BaseModel):
    """A setting that we do not know could change the result, so it is refused."""

    model_config = ConfigDict(extra="forbid", frozen=True)


StepT = TypeVar("StepT", bound=BaseModel)


class Batch(Step):
    pass


class Device(Step):
    device: str | None = None
    float_dtype: Literal["float32", "float"] | None = None


class Rename(Step):
    rename_map: dict[str, str] = {}


class Relative(Step):
    enabled: bool = False
    exclude_joints: list[str] | None = None
    action_names: list[str] | list[list[str]] | None = None

    def columns(self, width: int) -> tuple[int, ...]:
        """All but those whose name contains an excluded one. A column without a name is never excluded.

        Some data sets nest their names in a second list. LeRobot then takes each inner list for one column's name.
        """
        excluded = [part.lower() for part in self.exclude_joints or () if part]
        names = [str(name).lower() for name in self.action_names or ()]
        absolute = {column for column, name in enumerate(names) if any(part in name for part in excluded)}
        return tuple(column for column in range(width) if self.enabled and column not in absolute)


class Absolute(Step):
    enabled: bool = False


class Normalizer(Step):
    eps: PositiveFloat = 1e-8
    features: dict[str, Feature] = {}
    norm_map: dict[str, NormalizationMode] = {}
    normalize_observation_keys: list[str] | None = None


class NewLine(Step):
    pass


class StatePrompt(Step):
    max_state_dim: PositiveInt = 32
    task_key: Literal["task"] = "task"


class FastPrompt(StatePrompt):
    pass


class TokenizeActions(Step):
    """It runs only in training, and so records what the model learnt to write."""

    action_tokenizer_name: str | None = None
    fast_skip_tokens: NonNegativeInt | None = None
    paligemma_tokenizer_name: str | None = None
    max_action_tokens: PositiveInt = 256
    allow_truncation: bool = True
    trust_remote_code: bool = True


class Tokenize(Step):
    tokenizer_name: str | None = None
    max_length: PositiveInt = 512
    task_key: Literal["task"] = "task"
    # Padding is masked and takes no position, so its side and amount change nothing.
    padding_side: Literal["left", "right"] = "right"
    padding: Literal["max_length", "longest", "do_not_pad"] | bool = "max_length"
    truncation: bool = True


_STEPS: dict[str, dict[str, type[Step]]] = {
    PREPROCESSOR: {
        "rename_observations_processor": Rename,
        "to_batch_processor": Batch,
        "relative_actions_processor": Relative,
        "delta_actions_processor": Relative,  # Its name in LeRobot 0.5.1.
        "normalizer_processor": Normalizer,
        "pi0_new_line_processor": NewLine,
        "smolvla_new_line_processor": NewLine,
        "pi05_prepare_state_tokenizer_processor_step": StatePrompt,
        "pi0_fast_prepare_state_tokenizer_processor_step": FastPrompt,
        "tokenizer_processor": Tokenize,
        "action_tokenizer_processor": TokenizeActions,
        "device_processor": Device,
    },
    POSTPROCESSOR: {
        "unnormalizer_processor": Normalizer,
        "absolute_actions_processor": Absolute,
        "device_processor": Device,
    },
}

_ORDER: dict[str, list[tuple[type[Step], type[Step]]]] = {
    PREPROCESSOR: [
        (Rename, Relative),
        (Rename, Normalizer),
        (Rename, StatePrompt),
        (Relative, Normalizer),
        (Normalizer, StatePrompt),
        (StatePrompt, Tokenize),
        (NewLine, Tokenize),
        (Rename, FastPrompt),
        (Normalizer, FastPrompt),
        (FastPrompt, Tokenize),
        (Normalizer, TokenizeActions),
    ],
    POSTPROCESSOR: [(Normalizer, Absolute)],
}
"""The pairs whose order matters, in the order that we implement. All others commute."""


class _Entry(BaseModel):
    registry_name: str | None = None
    config: dict[str, Any] = {}
    state_file: str | None = None
    model_config = ConfigDict(extra="allow")

    @property
    def name(self) -> str:
        """A step that LeRobot has not registered is saved by its import path."""
        return self.registry_name or str(getattr(self, "class", "without a name"))


class _File(BaseModel):
    steps: list[_Entry]


def check_implemented(folder: Path, saved_config: Mapping[str, Any], switches: Collection[str]) -> None:
    """LeRobot adds features under the prefix `use_`, switched off. One that is on and unknown may change anything."""
    if unknown := [key for key, on in saved_config.items() if on and key.startswith("use_") and key not in switches]:
        raise CheckpointError(f"{folder}: config.json switches on {unknown}, which is not implemented")


class StepsFile:
    """One of a folder's two pipelines, checked, without the steps that do nothing. `known` are those it may have."""

    def __init__(self, path: Path, names: list[str], known: Mapping[str, type[BaseModel]]) -> None:
        self.path, self.names, self._known = path, names, known
        self.statistics: Path | None = None
        """The file that the normalising step names."""
        self._steps: dict[type[BaseModel], Any] = {}

    def find(self, kind: type[StepT]) -> StepT | None:
        return self._steps.get(kind)

    def need(self, kind: type[StepT]) -> StepT:
        if kind not in self._steps:
            name = next(name for name, known in self._known.items() if known is kind)
            raise CheckpointError(f"{self.path}: expected a step {name!r}, found only {self.names}")
        return self._steps[kind]

    def source_of(self, key: str) -> str:
        """What the robot and its data set call the feature that the renaming step delivers as `key`."""
        renames = (self.find(Rename) or Rename()).rename_map
        sources = [source for source, target in renames.items() if target == key]
        if len(sources) > 1 or (not sources and key in renames):
            raise CheckpointError(f"{self.path}: expected rename_map to send one feature to {key}, found {sources}")
        return sources[0] if sources else key


class SavedSteps(StepsFile):
    def __init__(self, path: Path) -> None:
        entries = validated(_File, read_json(path), str(path)).steps
        super().__init__(path, [entry.name for entry in entries], _STEPS[path.name])
        names: dict[type[Step], str] = {}
        for entry in entries:
            kind = _STEPS[path.name].get(entry.name)
            if kind is None:
                raise CheckpointError(
                    f"{path}: the step {entry.name!r} is not implemented, and leaving it out could change the actions. "
                    f"Implemented here: {', '.join(_STEPS[path.name])}"
                )
            step = validated(kind, entry.config, f"{path}: step {entry.name}")
            if kind in (Batch, Device) or not getattr(step, "enabled", True) or step == Rename():
                continue
            if kind in names:
                raise CheckpointError(f"{path}: the step {entry.name!r} appears twice, which is not implemented")
            for earlier, later in _ORDER[path.name]:
                if kind is earlier and later in names:
                    raise CheckpointError(
                        f"{path}: expected the step {entry.name!r} before {names[later]!r}, not after"
                    )
            self._steps[kind], names[kind] = step, entry.name
            if kind is Normalizer and entry.state_file:
                self.statistics = path.parent / entry.state_file
