"""Write `guided.json` into two golden cases by running LeRobot's real-time chunking on their checkpoints.

    python tests/cases/make_guidance_cases.py

Run it where `lerobot[pi]==0.6.1` is installed. Each case's second observation continues its first chunk.
"""

import importlib
import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from lerobot.configs import PreTrainedConfig, RTCAttentionSchedule
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from lerobot.policies.rtc import RTCConfig, reanchor_relative_rtc_prefix
from lerobot.processor import NormalizerProcessorStep, RelativeActionsProcessorStep
from make_lerobot_cases import KEY, ROOT, TOKENIZER, shrink
from PIL import Image
from safetensors.torch import load_file

SETTINGS = [
    {"executed": 1, "delay": 2, "horizon": 5, "schedule": "linear", "max_weight": 10.0},
    {"executed": 3, "delay": 1, "horizon": 50, "schedule": "exp", "max_weight": 3.0},
    {"executed": 0, "delay": 0, "horizon": 4, "schedule": "ones", "max_weight": 5.0},
    {"executed": 5, "delay": 9, "horizon": 10, "schedule": "zeros", "max_weight": 10.0},
]


def guide(folder, setting):
    config = PreTrainedConfig.from_pretrained(folder / "checkpoint")
    schedule = RTCAttentionSchedule(setting["schedule"].upper())
    config.rtc_config = RTCConfig(True, schedule, setting["max_weight"], setting["horizon"])
    with shrink(importlib.import_module(f"lerobot.policies.{config.type}.modeling_{config.type}")):
        policy = get_policy_class(config.type)(config).eval()
    missing, extra = policy.load_state_dict(load_file(folder / "checkpoint/model.safetensors"), strict=False)
    assert not extra and all("lm_head" in name for name in missing)
    before, after = make_pre_post_processors(config, pretrained_path=str(folder / "checkpoint"))
    first, second = json.loads((folder / "case.json").read_text())["calls"]
    state = torch.tensor(second["state"])
    observation = {"observation.state": state, "task": second["prompt"]}
    for camera, file in second["images"].items():
        observation[KEY + camera] = torch.from_numpy(np.array(Image.open(folder / file))).permute(2, 0, 1) / 255
    batch = before(observation)
    relative, normaliser = (
        next(step for step in before.steps if isinstance(step, kind))
        for kind in (RelativeActionsProcessorStep, NormalizerProcessorStep)
    )
    previous = torch.from_numpy(np.load(folder / first["actions"]))[setting["executed"] :]
    actions = policy.predict_action_chunk(
        batch,
        noise=torch.from_numpy(np.load(folder / second["noise"]))[None],
        prev_chunk_left_over=reanchor_relative_rtc_prefix(previous, state, relative, normaliser, "cpu"),
        inference_delay=setting["delay"],
    )
    return {**setting, "actions": after(actions)[0].double().numpy().round(5).tolist()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(TOKENIZER, Path(scratch) / "google/paligemma-3b-pt-224")
        os.chdir(scratch)
        for case in (ROOT / "pi0-lerobot-relative", ROOT / "pi05-lerobot-one-camera"):
            (case / "guided.json").write_text(json.dumps([guide(case, setting) for setting in SETTINGS]) + "\n")
