"""`Project` in FP8 (e4m3), simulated in plain PyTorch: the scheme's definition.

Each input channel has a static scale, so whatever produces an operand can quantise it value by value, with no
reduction over the row. The scale folds into the weight's column, and the product is an ordinary FP8 one.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from instanter.ops.project import Modulation, Norm, Project, prologue
from instanter.ops.stream import Stream, settle

LARGEST = torch.finfo(torch.float8_e4m3fn).max


@dataclass(frozen=True)
class Scheme:
    """How calibrated magnitudes become scales. `benchmarks/fp8_scheme.py` measures the alternatives."""

    exponent: float = 0.5
    """The part of a channel's size that moves to the weights. At 0, one scale serves the whole tensor."""
    headroom: float = 16.0
    """Every channel may grow at least this many times past its calibrated magnitude before it saturates."""
    floor: float = 0.5
    """Channels below this quantile are scaled as if they reached it, since other inputs may wake them."""

    def scales(self, magnitudes: Tensor) -> Tensor:
        """What each channel is divided by, float32 [inputs], from the largest magnitude that it was seen to take."""
        live = magnitudes[magnitudes > 0].float()
        if not len(live):
            live = torch.ones(1, device=magnitudes.device)
        peak, least = live.max(), live.quantile(self.floor)
        return (magnitudes.float().clamp(min=least) / peak) ** self.exponent * (peak * self.headroom / LARGEST)


SCHEME = Scheme()


def e4m3(x: Tensor) -> Tensor:
    """The nearest e4m3 values, as float32. They saturate, where a bare cast may give NaN."""
    return x.clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn).float()


def rounded_weight(weight: Tensor, scales: Tensor) -> Tensor:
    """`r * e4m3(weight * scales / r)` in float32, where `r` brings each row's largest value to e4m3's largest."""
    folded = weight.float() * scales
    rows = (folded.abs().amax(1, keepdim=True) / LARGEST).clamp(min=torch.finfo(torch.float32).tiny)
    return e4m3(folded / rows) * rows


def operand(norm: Norm | None, x: Stream, modulation: Modulation | None) -> Tensor:
    """What a `Project` with this prologue multiplies by its weight, in float32."""
    return prologue(norm, settle(x).float(), modulation)


class SimulatedProject(nn.Module):
    """`op` with both sides of its product rounded to e4m3. The sum and the epilogue are in float32.

    As on the kernels, a residual stream stays in float32, and any other result has the type of `op`'s weights.
    """

    def __init__(self, op: Project, magnitudes: Tensor, scheme: Scheme = SCHEME) -> None:
        super().__init__()
        self.norm, self.result_type = op.norm, op.weight.dtype
        self.scales = nn.Buffer(scheme.scales(magnitudes).to(op.weight.device))
        with torch.device("meta"):
            self.rest = Project(op.inputs, op.outputs, activation=op.activation, gated=op.gated, rotated=op.rotated)
        self.rest.weight = nn.Parameter(rounded_weight(op.weight, self.scales), requires_grad=False)
        self.rest.bias = None if op.bias is None else nn.Parameter(op.bias.float(), requires_grad=False)

    def forward(self, x: Stream, *, modulation: Modulation | None = None, **epilogue: Any) -> Tensor:
        y = self.rest(e4m3(operand(self.norm, x, modulation) / self.scales), **epilogue)
        return y.to(self.result_type) if epilogue.get("residual") is None else y
