"""Writes a trained network as a LeRobot folder."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from instanter.demo import camera
from instanter.demo.world import JOINTS
from instanter.models.pi import torch_names
from instanter.models.pi.model import Pi
from training.examples import MAX_TOKENS, Examples
from training.network import STEPS
from training.vocabulary import Vocabulary

_INPUTS = {
    "observation.state": {"type": "STATE", "shape": [len(JOINTS)]},
    f"observation.images.{camera.NAME}": {"type": "VISUAL", "shape": [3, camera.SIZE, camera.SIZE]},
}
_OUTPUTS = {"action": {"type": "ACTION", "shape": [len(JOINTS)]}}
_MODES = {"VISUAL": "IDENTITY", "STATE": "MIN_MAX", "ACTION": "MEAN_STD"}


def export(model: Pi, examples: Examples, folder: Path) -> None:
    """`examples` are those that it was trained on, for their statistics."""
    folder.mkdir(parents=True, exist_ok=True)
    save_file(dict(_tensors(model)), folder / "model.safetensors")
    Vocabulary().model.save(str(folder / "tokenizer.json"))
    _write(folder / "config.json", _config(model))
    statistics = {
        "observation.state.min": -torch.ones(len(JOINTS)),
        "observation.state.max": torch.ones(len(JOINTS)),
        "action.mean": examples.action_mean.cpu(),
        "action.std": examples.action_std.cpu(),
    }
    for name, steps in _processors().items():
        entries: list[dict[str, Any]] = [{"registry_name": step, "config": config} for step, config in steps.items()]
        for index, step in enumerate(steps):
            if step.endswith("normalizer_processor"):
                entries[index]["state_file"] = f"{name}_step_{index}_{step}.safetensors"
                save_file(statistics, folder / entries[index]["state_file"])
        _write(folder / f"{name}.json", {"name": name, "steps": entries})


def _tensors(model: Pi) -> Iterator[tuple[str, Tensor]]:
    """The loader's table, read backwards. Tensors that no output depends on are zeros."""
    config = model.config
    sizes = {
        "vocabulary": config.vocabulary,
        "action": config.action_width,
        "keys": config.language.key_heads * config.language.head_size,
        "patch": config.vision.patch,
        "patches": config.vision.tokens,
        "vision": config.vision.width,
        "vision_hidden": config.vision.hidden,
    }
    for name, tower in {"language": config.language, "expert": config.expert}.items():
        sizes |= {name: tower.width, f"{name}_hidden": tower.hidden, f"{name}_queries": tower.heads * tower.head_size}

    def shape_of(pattern: str) -> list[int]:
        return [math.prod(sizes.get(part) or int(part) for part in axis.split("*")) for axis in pattern.split()]

    for target, sources in torch_names.rules("pi05", config.vision.depth, config.language.depth):
        shapes = [shape_of(pattern) for pattern in sources.values()]
        rows = [shape[0] for shape in shapes]
        parts = model.get_parameter(target).detach().split(rows) if target else map(torch.zeros, shapes)
        for name, shape, part in zip(sources, shapes, parts, strict=True):
            stored = part.unflatten(1, (*shape[2:], shape[1])).permute(0, 3, 1, 2) if len(shape) == 4 else part
            yield f"model.{name}", stored.to("cpu", torch.bfloat16, copy=True).contiguous()


def _config(model: Pi) -> dict[str, Any]:
    return {
        "type": "pi05",
        "input_features": _INPUTS,
        "output_features": _OUTPUTS,
        "dtype": "bfloat16",
        "chunk_size": model.horizon,
        "n_action_steps": model.horizon,
        "max_state_dim": model.state_width,
        "max_action_dim": model.action_width,
        "num_inference_steps": STEPS,
        "min_period": model.config.min_period,
        "max_period": model.config.max_period,
        "use_relative_actions": True,
        "action_feature_names": JOINTS,
        "image_resolution": [camera.SIZE, camera.SIZE],
        "tokenizer_max_length": MAX_TOKENS,
        "normalization_mapping": _MODES,
    }


def _processors() -> dict[str, dict[str, Any]]:
    return {
        "policy_preprocessor": {
            "to_batch_processor": {},
            "relative_actions_processor": {"enabled": True, "exclude_joints": [], "action_names": JOINTS},
            "normalizer_processor": {"eps": 1e-8, "features": _INPUTS | _OUTPUTS, "norm_map": _MODES},
            "pi05_prepare_state_tokenizer_processor_step": {},
            "tokenizer_processor": {"max_length": MAX_TOKENS, "tokenizer_name": "tokenizer.json"},
        },
        "policy_postprocessor": {
            "unnormalizer_processor": {"eps": 1e-8, "features": _OUTPUTS, "norm_map": _MODES},
            "absolute_actions_processor": {"enabled": True},
        },
    }


def _write(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
