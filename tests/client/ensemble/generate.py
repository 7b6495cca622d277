"""Write what LeRobot's temporal ensembler makes of random chunks. Run it where `lerobot==0.6.1` is installed."""

from pathlib import Path

import numpy as np
import torch
from lerobot.policies.act.modeling_act import ACTTemporalEnsembler

chunks = np.random.default_rng(0).standard_normal((25, 8, 2), np.float32)
actions = {}
for decay in (0.01, 0.5, 0.0, -0.3):
    ensembler = ACTTemporalEnsembler(decay, chunks.shape[1])
    actions[str(decay)] = torch.cat([ensembler.update(chunk[None]) for chunk in torch.tensor(chunks)]).numpy()
np.savez(Path(__file__).with_name("lerobot.npz"), chunks=chunks, **actions)
