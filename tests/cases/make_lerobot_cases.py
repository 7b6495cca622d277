"""Write three of the golden cases by running LeRobot itself on small random models.

    python tests/cases/make_lerobot_cases.py FOLDER

Run it where `lerobot[pi]==0.6.1` is installed. FOLDER holds the unpacked wheel of LeRobot 0.4.4, whose resize and
prompt step one case uses.
"""

import ast
import importlib
import importlib.metadata
import json
import os
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from lerobot.configs.types import FeatureType, NormalizationMode, PolicyFeature
from lerobot.policies.common.vla_utils import pad_vector
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors
from lerobot.policies.pi05 import processor_pi05
from PIL import Image
from safetensors.torch import save_file

ROOT = Path(__file__).resolve().parent
TOKENIZER = ROOT / "pi05-lerobot-so101" / "tokenizer"
VOCABULARY, LANGUAGE, EXPERT = 412, 56, 32
ARM = [f"{name}.pos" for name in ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "Gripper")]
PROMPTS = ["pick up the red cube", " Stack_the_Red_Mug in the café bowl\n"]
KEY = "observation.images."

CASES = {
    "pi0-lerobot-relative": {
        "notes": "Four cameras, three of them renamed, and an empty one; relative actions but for the gripper; "
        "mean and deviation; left padding; 6 denoising steps; n_action_steps below chunk_size.",
        "slots": ["right_wrist_0_rgb", "base_0_rgb", "side", "left_wrist_0_rgb"],
        "renames": {"top": "base_0_rgb", "left": "left_wrist_0_rgb", "right": "right_wrist_0_rgb"},
        "frames": [
            {"top": (481, 641), "left": (97, 53), "right": (224, 224), "side": (300, 1001)},
            {"top": (225, 223), "left": (224, 100), "right": (720, 1280), "side": (31, 31)},
        ],
        "widths": (6, 6),
        "modes": ("MEAN_STD", "MEAN_STD"),
        "padding_side": "left",
        "config": {
            "chunk_size": 12,
            "n_action_steps": 5,
            "num_inference_steps": 6,
            "empty_cameras": 1,
            "use_relative_actions": True,
            "action_feature_names": ARM,
        },
    },
    "pi05-lerobot-one-camera": {
        "notes": "One camera; a state of 9 by minimum and maximum, one column of it constant; 7 actions by deciles, "
        "all relative because they have no names.",
        "slots": ["front"],
        "frames": [{"front": (359, 637)}, {"front": (113, 64)}],
        "widths": (9, 7),
        "modes": ("MIN_MAX", "QUANTILE10"),
        "config": {"chunk_size": 7, "n_action_steps": 7, "use_relative_actions": True},
    },
    "pi05-lerobot-0.4": {
        "notes": "LeRobot 0.4.4's resize and prompt step, taken from its source, around the network of 0.6.1.",
        "slots": ["front", "wrist"],
        "frames": [{"front": (480, 640), "wrist": (224, 224)}, {"front": (200, 121), "wrist": (90, 160)}],
        "widths": (6, 6),
        "modes": ("QUANTILES", "QUANTILES"),
        "config": {"chunk_size": 10, "n_action_steps": 10, "action_feature_names": ARM},
        "load": {"lerobot_version": "0.4"},
    },
}


def shrink(module):
    """Patches that make the policy small. No config option does."""
    whole, expert = module.PaliGemmaForConditionalGenerationWithPiGemma, module.PiGemmaForCausalLM

    def small_whole(config):
        config.text_config.vocab_size = VOCABULARY
        vision = config.vision_config
        vision.hidden_size, vision.intermediate_size, vision.num_hidden_layers = 64, 72, 1
        vision.projection_dim = LANGUAGE
        return whole(config=config)

    def small_expert(config):
        config.vocab_size = VOCABULARY
        return expert(config=config)

    def sizes(variant):
        return module.GemmaConfig(*((LANGUAGE, 2, 104) if variant == "gemma_2b" else (EXPERT, 2, 56)), 8, 1, 16)

    return patch.multiple(
        module,
        PaliGemmaForConditionalGenerationWithPiGemma=small_whole,
        PiGemmaForCausalLM=small_expert,
        get_gemma_config=sizes,
    )


def randomise(policy):
    """Values that are exact in bfloat16, so that the file can be half the size."""
    for name, parameter in policy.named_parameters():
        spread = 0.2 if parameter.ndim == 1 or "embed_tokens" in name else parameter[0].numel() ** -0.5
        spread *= 0.4 if ".dense." in name else 4 if "position_embedding" in name else 1
        centre = float("vision_tower" in name and "norm" in name and name.endswith("weight"))
        parameter.data = (centre + spread * torch.randn(parameter.shape)).bfloat16().float()


def from_old_release(path, name, namespace):
    """The last definition of a function in one of the old release's files."""
    tree = ast.parse((Path(OLD_RELEASE) / "lerobot/policies/pi05" / path).read_text())
    function = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == name][-1]
    namespace = {**namespace, "F": torch.nn.functional, "pad_vector": pad_vector}
    exec(ast.unparse(function), namespace)
    return namespace[name]


def statistics(rng, width):
    centre, spread = rng.uniform(-40, 40, width), rng.uniform(5, 30, width)
    if width > 8:
        spread[8] = 0
    offsets = {"mean": 0, "min": -3, "max": 2.8, "q01": -2.3, "q99": 2.2, "q10": -1.3, "q90": 1.2}
    values = {name: centre + offset * spread for name, offset in offsets.items()} | {"std": spread}
    return {name: torch.tensor(vector, dtype=torch.float32) for name, vector in values.items()}


def picture(rng, height, width):
    """Coloured blocks under fine stripes, which compress well and tell resize filters apart."""
    blocks = Image.fromarray(rng.integers(0, 180, (5, 6, 3), np.uint8)).resize((width, height), Image.NEAREST)
    stripes = (np.arange(height)[:, None] % 3 == 0) * 40 + (np.arange(width) % 2) * 35
    return (np.asarray(blocks) + stripes[..., None]).astype(np.uint8)


def save_checkpoint(folder, kind, case, stats):
    features = {"observation.state": PolicyFeature(FeatureType.STATE, case["widths"][:1])}
    features |= {KEY + slot: PolicyFeature(FeatureType.VISUAL, (3, 480, 640)) for slot in case["slots"]}
    modes = dict(zip(("VISUAL", "STATE", "ACTION"), map(NormalizationMode, ("IDENTITY", *case["modes"])), strict=True))
    actions = {"action": PolicyFeature(FeatureType.ACTION, case["widths"][1:])}
    config = make_policy_config(
        kind, input_features=features, output_features=actions, normalization_mapping=modes, **case["config"]
    )
    policy = get_policy_class(kind)(config).eval()
    randomise(policy)
    before, after = make_pre_post_processors(config, dataset_stats=stats)
    for step in before.steps:
        if hasattr(step, "rename_map"):
            step.rename_map = {KEY + source: KEY + slot for source, slot in case.get("renames", {}).items()}
        if hasattr(step, "padding_side"):
            step.padding_side = case.get("padding_side", "right")
    for part in (config, before, after):
        part.save_pretrained(folder)
    tensors = {name: tensor.bfloat16() for name, tensor in policy.state_dict().items() if "lm_head" not in name}
    save_file(tensors, folder / "model.safetensors")
    return policy


def make(name, case, seed):
    folder, kind = ROOT / name, name.split("-")[0]
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(TOKENIZER, folder / "tokenizer")
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    stats = {"observation.state": statistics(rng, case["widths"][0]), "action": statistics(rng, case["widths"][1])}
    module = importlib.import_module(f"lerobot.policies.{kind}.modeling_{kind}")
    with ExitStack() as patches:
        patches.enter_context(shrink(module))
        if "lerobot_version" in case.get("load", {}):
            resize = from_old_release("modeling_pi05.py", "resize_with_pad_torch", vars(module))
            prompt = from_old_release("processor_pi05.py", "__call__", vars(processor_pi05))
            patches.enter_context(patch.object(module, "resize_with_pad_torch", resize))
            patches.enter_context(
                patch.object(processor_pi05.Pi05PrepareStateTokenizerProcessorStep, "__call__", prompt)
            )
        policy = save_checkpoint(folder / "checkpoint", kind, case, stats)
        before, after = make_pre_post_processors(policy.config, pretrained_path=str(folder / "checkpoint"))
        calls = []
        for index, (prompt, sizes) in enumerate(zip(PROMPTS, case["frames"], strict=True)):
            mean, spread = (stats["observation.state"][key] for key in ("mean", "std"))
            state = mean + 2 * spread * torch.randn(len(mean))
            observation = {"observation.state": state, "task": prompt}
            files = {camera: f"call{index}_{camera}.png" for camera in sizes}
            for camera, size in sizes.items():
                frame = picture(rng, *size)
                Image.fromarray(frame).save(folder / files[camera], optimize=True)
                observation[KEY + camera] = torch.from_numpy(frame).permute(2, 0, 1) / 255
            batch, noise = before(observation), torch.randn(1, policy.config.chunk_size, 32)
            np.save(folder / f"call{index}_noise.npy", noise[0].numpy())
            np.save(
                folder / f"call{index}_actions.npy", after(policy.predict_action_chunk(batch, noise=noise))[0].numpy()
            )
            tokens = batch["observation.language.tokens"][batch["observation.language.attention_mask"]]
            arrays = {key: f"call{index}_{key}.npy" for key in ("noise", "actions")}
            calls.append(
                {"prompt": prompt, "images": files, "state": state.tolist(), **arrays, "token_ids": tokens.tolist()}
            )
    record = {
        "made_with": {package: importlib.metadata.version(package) for package in ("lerobot", "torch", "transformers")},
        "load": {"tokenizer": "tokenizer", **case.get("load", {})},
        "calls": calls,
        # A ten-thousandth of the actions' scale. The resize is exact, so one bound serves for both.
        "tolerance": 0.005,
        "tolerance_exact_resize": 0.005,
        "notes": f"Random weights, written by make_lerobot_cases.py. {case['notes']}",
    }
    (folder / "case.json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    OLD_RELEASE = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        # transformers takes a folder of the tokenizer's name over the Hub's copy.
        shutil.copytree(TOKENIZER, Path(scratch) / "google/paligemma-3b-pt-224")
        os.chdir(scratch)
        for seed, (name, case) in enumerate(CASES.items()):
            make(name, case, seed)
