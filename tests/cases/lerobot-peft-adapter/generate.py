"""Writes this folder: a LoRA adapter over `pi05-lerobot-so101`, and the unmerged model's actions for fixed inputs.

Run it from the repository's root, offline, in an environment with LeRobot 0.6.1 and PEFT.
"""

from pathlib import Path

import numpy as np
import torch
from lerobot.configs.policies import PreTrainedConfig
from lerobot.policies.pi05 import modeling_pi05 as pi05
from safetensors.torch import load_file

HERE, BASE = Path(__file__).parent, "tests/cases/pi05-lerobot-so101/checkpoint"


def shrunken(build, edit):
    def make(config):
        edit(config)
        return build(config=config)

    return make


def edit_paligemma(config):
    config.text_config.vocab_size = 412
    config.text_config.pad_token_id = 0
    vision = config.vision_config
    vision.hidden_size, vision.intermediate_size, vision.num_hidden_layers, vision.projection_dim = 64, 72, 2, 56


sizes = {"gemma_2b": (56, 104), "gemma_300m": (32, 56)}
pi05.get_gemma_config = lambda name: pi05.GemmaConfig(sizes[name][0], 2, sizes[name][1], 8, 1, 16)
pi05.PaliGemmaForConditionalGenerationWithPiGemma = shrunken(
    pi05.PaliGemmaForConditionalGenerationWithPiGemma, edit_paligemma
)
pi05.PiGemmaForCausalLM = shrunken(pi05.PiGemmaForCausalLM, lambda config: setattr(config, "vocab_size", 412))

config = PreTrainedConfig.from_pretrained(BASE)
config.pretrained_path = BASE
policy = pi05.PI05Policy(config)
policy.load_state_dict(load_file(f"{BASE}/model.safetensors"))
targets = (
    r".*\.gemma_expert\..*\.(q|v)_proj|.*\.language_model\..*\.(k|up)_proj|.*\.fc1|.*\.patch_embedding"
    r"|.*\.input_layernorm\.dense|.*\.lm_head|model\.action_in_proj"
)
settings = {"target_modules": targets, "r": 2, "lora_alpha": 3, "use_rslora": True}
settings |= {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {r"layers\.1\.self_attn\.q_proj": 5}}
adapted = policy.wrap_with_peft(peft_cli_overrides=settings | {"full_training_modules": ["action_out_proj"]}).eval()
torch.manual_seed(0)
for parameter in adapted.parameters():
    if parameter.requires_grad:
        parameter.data += 0.05 * torch.randn_like(parameter)
adapted.save_pretrained(HERE / "checkpoint", save_embedding_layers=False)
config.save_pretrained(HERE / "checkpoint")
(HERE / "checkpoint" / "README.md").unlink()

random = np.random.RandomState(0)
pixels = torch.tensor(random.uniform(-1, 1, (1, 2, 224, 224, 3))).float()
tokens = torch.tensor(random.randint(3, 400, (1, 9)))
noise = torch.tensor(random.randn(1, 50, 32)).float()
images, present = list(pixels.permute(1, 0, 4, 2, 3)), [torch.tensor([True])] * 2
np.save(HERE / "actions.npy", policy.model.sample_actions(images, present, tokens, tokens > 0, noise=noise).numpy())
