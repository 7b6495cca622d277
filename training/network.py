"""The sizes of the demo's Pi0.5, and its starting weights."""

import math

import torch
from torch import Tensor, nn

from instanter.demo import camera
from instanter.layers.sizes import GemmaSizes, SiglipSizes
from instanter.models.pi.config import PiConfig
from instanter.models.pi.model import Pi
from instanter.ops import Norm, Project
from training.examples import HORIZON
from training.vocabulary import Vocabulary

# LeRobot's files cannot state head counts, and imply 16 for vision and one key head.
_GEMMA = GemmaSizes(width=128, depth=4, hidden=256, heads=4, key_heads=1, head_size=32)
CONFIG = PiConfig(
    vision=SiglipSizes(width=128, depth=2, heads=16, hidden=384, patch=8, image=camera.SIZE),
    language=_GEMMA,
    expert=_GEMMA,
    vocabulary=Vocabulary.size,
    state_width=16,
    action_width=16,
    min_period=0.2,
)
STEPS = 10


@torch.no_grad()
def untrained() -> Pi:
    model = Pi(CONFIG, HORIZON)
    for name, module in model.named_modules():
        if isinstance(module, Project):
            closes_a_branch = name.endswith((".out", ".down"))
            module.weight.normal_(std=(0.3 if closes_a_branch else 1) / math.sqrt(module.inputs))
        if isinstance(module, Project | Norm) and module.bias is not None:
            module.bias.zero_()
        if isinstance(module, Norm) and module.weight is not None:
            module.weight.fill_(module.kind == "layer")
    for modulator in model.modulators:
        assert isinstance(modulator, nn.Linear)
        modulator.weight.zero_()
        modulator.bias.zero_()[-CONFIG.expert.width :] = 1
    # A constant part keeps the norms from erasing the size of the noisy actions.
    model.action_in.get_parameter("bias").normal_(std=1)
    model.action_in.weight.mul_(0.5)

    # An empty patch starts as its position alone.
    patch, side = model.vision.patch, CONFIG.vision.image // CONFIG.vision.patch
    empty = (torch.tensor(camera.BACKGROUND) / 127.5 - 1).repeat(CONFIG.vision.patch**2)
    patch.weight.mul_(2)
    patch.get_parameter("bias").copy_(-patch.weight @ empty)
    # Neighbouring patches and bins start alike, so that what is learnt for one carries over.
    axis = torch.linspace(-1, 1, side)
    model.vision.positions.copy_(0.5 * _waves(torch.cartesian_prod(axis, axis), CONFIG.vision.width))
    model.embedding.normal_()
    bins = model.embedding[Vocabulary.first_bin - 1 :]
    bins.copy_(_waves(torch.linspace(-1, 1, len(bins))[:, None], CONFIG.language.width))
    model.embedding.div_(math.sqrt(CONFIG.language.width))
    return model


def _waves(points: Tensor, width: int) -> Tensor:
    """Smooth random features [points, width] of `points` [points, axes], of about unit size."""
    return math.sqrt(2) * torch.sin(points @ (1.5 * torch.randn(points.shape[1], width)) + math.tau * torch.rand(width))
