"""One kernel for all that happens to the residual stream between two matrix products: sum, norm, modulation, FP8.

The stream stays in float32. Split products arrive as partial sums and are added in a fixed order, with no atomics,
so results repeat bit for bit.
"""

from math import prod
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from instanter.kernels.chain import admit_next, await_inputs, prefetch
from instanter.kernels.layout import spread
from instanter.kernels.pending import Form, PendingResult, watching
from instanter.kernels.project.fp8_rows import PendingActivation, ScaledRows, scale_row
from instanter.kernels.target import Target
from instanter.ops import Deferred, Modulation, Norm, Project, Stream, settle
from instanter.ops.project import groups_in

_PREFETCHERS = tl.constexpr(64)
"""How many rows prefetch the vectors that all share. Requests for one line queue at one slice of L2."""


@triton.jit(do_not_specialize=["rows", "gate_span", "modulation_span"])
def _stream(
    base: tl.tensor,
    parts: tl.tensor,
    gate: tl.tensor,
    total: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    gains: tl.tensor,
    operand: tl.tensor,
    rows: tl.tensor,
    gate_span: tl.tensor,
    modulation_span: tl.tensor,
    row_scales: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
    NORM: tl.constexpr,
    EPS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A span is how many rows share one vector, if not all do. With `row_scales`, each row has its own FP8 scale."""
    admit_next(CHAINED)
    if gate_span is not None:
        gate += (tl.program_id(0) // gate_span).to(tl.int64) * WIDTH
    if modulation_span is not None:
        scale += (tl.program_id(0) // modulation_span).to(tl.int64) * WIDTH
        shift += (tl.program_id(0) // modulation_span).to(tl.int64) * WIDTH
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    if weight is not None:
        norm_weight = tl.load(weight + column, inside, 0).to(tl.float32)
    if bias is not None:
        norm_bias = tl.load(bias + column, inside, 0).to(tl.float32)
    if gains is not None:
        gain = tl.load(gains + column, inside, 0)
    if tl.program_id(0) < _PREFETCHERS:
        lines = tl.minimum(tl.arange(0, (BLOCK + 31) // 32) * 32, WIDTH - 1)
        if gate is not None:
            prefetch(gate + lines, CHAINED)
        if scale is not None:
            prefetch(scale + lines, CHAINED)
            prefetch(shift + lines, CHAINED)
    await_inputs(CHAINED)

    x = tl.load(base + at, inside, 0).to(tl.float32)
    if scale is not None:
        row_scale, row_shift = tl.load(scale + column, inside, 0), tl.load(shift + column, inside, 0)
    if PARTS > 0:
        row_gate = 1.0 if gate is None else tl.load(gate + column, inside, 0)
        branch = tl.zeros([BLOCK], tl.float32)
        for part in tl.static_range(PARTS):
            branch += tl.load(parts + part * rows * WIDTH + at, inside, 0).to(tl.float32)
        x += branch * row_gate
        tl.store(total + at, x, inside)
    if operand is not None:
        if NORM == "layer" or NORM == "centred":
            x = tl.where(inside, x - tl.sum(x) / WIDTH, 0)
        if NORM is not None:
            x *= tl.rsqrt(tl.sum(x * x) / WIDTH + EPS)
        if weight is not None:
            x *= norm_weight + (1 if NORM == "gemma" else 0)
        if bias is not None:
            x += norm_bias
        if scale is not None:
            x = x * (1 + row_scale) + row_shift
        if gains is not None:
            x *= gain
        if row_scales is not None:
            x = scale_row(x, row_scales)
        tl.store(operand + at, x, inside)


class Terms(NamedTuple):
    """What tells one compiled sum from another."""

    base: torch.dtype
    parts: int
    gated: bool
    grouped: bool = False


class PendingSum(Deferred):
    """`base + gate * parts.sum(0)`, where `parts` is [splits, rows, width]."""

    def __init__(
        self, target: Target, shape: tuple[int, ...], base: Stream, parts: Tensor, gate: Tensor | None
    ) -> None:
        self.target, self.base = target, spread(settle(base), *shape)
        self.parts: Tensor | None = parts
        self.gate = None if gate is None else gate.contiguous()
        self.shape, self.unchanged = shape, watching(self.base)

    @property
    def terms(self) -> Terms | None:
        """`None` once the sum is formed."""
        if self.parts is None:
            return None
        grouped = self.gate is not None and groups_in(self.gate) > 1
        return Terms(self.base.dtype, len(self.parts), self.gate is not None, grouped)

    def value(self) -> Tensor:
        if self.parts is not None:
            _launch(self.target, self)
        return self.base


def matmul_operand(target: Target, op: Project, x: Stream, modulation: Modulation | None) -> Tensor:
    """What `op` multiplies by its weight, [rows, inputs]. With no prologue and no FP8 it keeps its type."""
    form = Form.of(op)
    if op.norm is None and modulation is None:
        if isinstance(x, PendingResult):
            return x.operand(form)
        if form.gains is None:
            return settle(x).reshape(-1, op.inputs).contiguous()
    return formed_operand(target, x, op.norm, modulation, form)


def formed_operand(target: Target, x: Stream, norm: Norm | None, modulation: Modulation | None, form: Form) -> Tensor:
    """`x`, normed and modulated, as new rows of the given form."""
    like = x.base if isinstance(x, PendingSum) else settle(x)
    operand = like.new_empty(x.shape, dtype=form.dtype).view(-1, x.shape[-1])
    _launch(target, x, norm, modulation, form.gains, operand)
    return operand


def scaled_operand(target: Target, op: Project, x: Stream, modulation: Modulation | None) -> ScaledRows:
    """What a `RowFp8Project` multiplies by its weight."""
    if isinstance(x, PendingActivation) and op.norm is None and modulation is None:
        return x.scaled()
    result = ScaledRows.empty(x.base if isinstance(x, PendingSum) else settle(x), prod(x.shape[:-1]), op.inputs)
    _launch(target, x, op.norm, modulation, None, *result)
    return result


def _spanned(vector: Tensor | None, like: Tensor) -> tuple[Tensor | None, int | None]:
    """A gate, scale or shift as the kernel reads it, and its span."""
    if vector is None or (groups := groups_in(vector)) == 1:
        return None if vector is None else vector.contiguous(), None
    if like.shape[-2] % groups:
        raise ValueError(f"{like.shape[-2]} tokens do not fall into {groups} equal groups")
    return spread(vector, *like.shape[:-2], groups, -1), like.shape[-2] // groups


def _launch(
    target: Target,
    x: Stream,
    norm: Norm | None = None,
    modulation: Modulation | None = None,
    gains: Tensor | None = None,
    operand: Tensor | None = None,
    row_scales: Tensor | None = None,
) -> None:
    if isinstance(x, PendingSum) and x.parts is not None:
        x.unchanged()
        base, parts, gate = x.base, x.parts, x.gate
        total = x.base = torch.empty_like(base, dtype=torch.float32)
        x.parts = x.gate = None
    else:
        base, parts, gate, total = settle(x).contiguous(), None, None, None
    width = base.shape[-1]
    rows, block = base.numel() // width, triton.next_power_of_2(width)
    norm_vectors = (None, None) if norm is None else (norm.weight, norm.bias)
    gate, gate_span = _spanned(gate, base)
    vectors = (None, None) if modulation is None else torch.broadcast_tensors(*modulation)
    (scale, span), (shift, _) = (_spanned(vector, base) for vector in vectors)
    target.launch(
        _stream,
        (rows,),
        *(base, parts, gate, total, *norm_vectors, scale, shift, gains, operand, rows, gate_span, span, row_scales),
        WIDTH=width,
        BLOCK=block,
        PARTS=0 if parts is None else len(parts),
        NORM=None if norm is None else norm.kind,
        EPS=0.0 if norm is None else norm.eps,
        num_warps=max(1, min(8, block // (128 if rows <= 128 else 256))),
    )
