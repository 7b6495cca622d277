"""The SigLIP vision tower, without its pooling head."""

import torch
from torch import Tensor, nn

from instanter.layers.sizes import SiglipSizes
from instanter.ops import Attend, Norm, Project, Stream


class SiglipBlock(nn.Module):
    def __init__(self, sizes: SiglipSizes) -> None:
        super().__init__()
        width, self.heads = sizes.width, sizes.heads
        self.qkv = Project(width, 3 * width, bias=True, norm=Norm("layer", width))
        self.attend = Attend()
        self.out = Project(width, width, bias=True)
        self.up = Project(width, sizes.hidden, bias=True, norm=Norm("layer", width), activation="gelu_tanh")
        self.down = Project(sizes.hidden, width, bias=True)

    def forward(self, x: Stream) -> Stream:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        x = self.out(self.attend(q, k, v), residual=x)
        return self.down(self.up(x), residual=x)


class Siglip(nn.Module):
    """The tower and a linear map to `outputs`. `patch.weight` reads each patch by row, then column, then channel."""

    def __init__(self, sizes: SiglipSizes, outputs: int) -> None:
        super().__init__()
        self.sizes = sizes
        self.patch = Project(3 * sizes.patch**2, sizes.width, bias=True)
        self.positions = nn.Parameter(torch.empty(sizes.tokens, sizes.width))
        self.blocks = nn.ModuleList(SiglipBlock(sizes) for _ in range(sizes.depth))
        self.head = Project(sizes.width, outputs, bias=True, norm=Norm("layer", sizes.width))

    def forward(self, pixels: Tensor) -> Tensor:
        """[pictures, image, image, 3] in -1..1 to [pictures, tokens, outputs]."""
        pictures, patch = pixels.shape[0], self.sizes.patch
        side = self.sizes.image // patch
        patches = pixels.reshape(pictures, side, patch, side, 3 * patch).transpose(2, 3)
        x = self.patch(patches.reshape(pictures, side * side, -1), residual=self.positions.expand(pictures, -1, -1))
        for block in self.blocks:
            x = block(x)
        return self.head(x)
