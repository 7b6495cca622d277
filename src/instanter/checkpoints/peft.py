"""A LoRA adapter as PEFT saves it."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError, field_validator

from instanter.checkpoints.files import read_object
from instanter.checkpoints.locate import locate
from instanter.checkpoints.shards import Shards
from instanter.errors import CheckpointError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."

# Fields that only training or bookkeeping reads, or that qualify an option which is itself refused.
_INERT = {
    *("auto_mapping", "peft_version", "task_type", "inference_mode", "runtime_config", "lora_dropout", "bias"),
    *("megatron_core", "qalora_group_size", "eva_config", "layers_pattern"),
}


class _Settings(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    peft_type: Literal["LORA"]
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt
    lora_alpha: float
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    modules_to_save: list[str] | None = None
    # PiSSA, OLoRA, CorDA and LoftQ also change the base's weights, and do not save that change.
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal"] = True

    @field_validator("rank_pattern", "alpha_pattern", "target_modules", "exclude_modules")
    @classmethod
    def _compiles(cls, value: Any) -> Any:
        try:
            for pattern in value if isinstance(value, dict) else [value] if isinstance(value, str) else []:
                re.compile(pattern)
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return value


class Update(NamedTuple):
    """Adds `scale * b @ a` to a weight. `a` and `b` are stored names."""

    a: str
    b: str
    rank: int
    scale: float


class Adapter:
    """`updates` and `replacements` are keyed by the name that the tensor had in the model that was trained."""

    def __init__(self, folder: Path) -> None:
        self._config = folder / CONFIG
        self._settings = _read_settings(self._config)
        if not (folder / WEIGHTS).exists() and (folder / "adapter_model.bin").exists():
            raise CheckpointError(f"{folder / 'adapter_model.bin'} is a pickle, which is never loaded. Save {WEIGHTS}.")
        self.shards = Shards(folder / WEIGHTS)
        self.updates: dict[str, Update] = {}
        self.replacements: dict[str, str] = {}
        for stored in self.shards.entries:
            name = stored.removeprefix(_PREFIX)
            if match := re.fullmatch(r"(.*)\.lora_[AB]\.weight", name):
                self.updates[f"{match[1]}.weight"] = self._update(match[1])
            else:
                self.replacements[name.replace(".base_layer.", ".")] = stored

    def base(self, given: str | Path | None) -> Path:
        """The folder of the checkpoint that the adapter was trained on."""
        if given is not None:
            return locate(given)
        name, revision = self._settings.base_model_name_or_path, self._settings.revision
        advice = "Say where the base checkpoint is with the option `base`."
        if not name:
            raise CheckpointError(f"{self._config} names no base checkpoint. {advice}")
        try:
            return locate(f"{name}@{revision}" if revision and not Path(name).exists() else name)
        except CheckpointError as error:
            raise CheckpointError(f"{self._config} names the base checkpoint {name}. {error} {advice}") from None

    def promised(self, name: str, *, matrix: bool) -> list[str]:
        """The stored names that the adapter's config implies for the model's tensor `name`."""
        settings, module = self._settings, name.rpartition(".")[0]
        if any(f".{saved}." in f".{name}" for saved in settings.modules_to_save or ()):
            return [_PREFIX + name]
        if not matrix or not _selects(settings.target_modules, module) or _selects(settings.exclude_modules, module):
            return []
        layers = settings.layers_to_transform
        layers = [layers] if isinstance(layers, int) else layers
        if layers and not any(f".{layer}." in module for layer in layers):
            return []
        return list(self._update(module)[:2])

    def _update(self, module: str) -> Update:
        settings = self._settings
        rank = _override(settings.rank_pattern, module, settings.r)
        alpha = _override(settings.alpha_pattern, module, settings.lora_alpha)
        scale = alpha / (math.sqrt(rank) if settings.use_rslora else rank)
        return Update(f"{_PREFIX}{module}.lora_A.weight", f"{_PREFIX}{module}.lora_B.weight", rank, scale)


def _read_settings(path: Path) -> _Settings:
    try:
        settings = _Settings.model_validate(read_object(path))
    except ValidationError as error:
        fault = error.errors()[0]
        found = "missing" if fault["type"] == "missing" else repr(fault["input"])
        raise CheckpointError(f"{path}: `{fault['loc'][0]}` is {found}. {fault['msg']}.") from None
    for field, value in (settings.model_extra or {}).items():
        if value and field not in _INERT:
            raise CheckpointError(
                f"{path} sets `{field}` to {value!r}, but only plain LoRA is implemented. "
                "Merge the adapter with PEFT's `merge_and_unload`, and load the result."
            )
    return settings


def _selects(modules: str | list[str] | None, module: str) -> bool:
    if isinstance(modules, str):
        return re.fullmatch(modules, module) is not None
    return any(f".{module}".endswith(f".{ending}") for ending in modules or ())


def _override(patterns: dict[str, Any] | None, module: str, default: Any) -> Any:
    """The value of the first pattern that matches the end of `module`."""
    return next((value for key, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)
