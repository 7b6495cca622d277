"""How the kernels' operands lie in memory, and results that wait to learn that from their reader."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from instanter.ops import Deferred, Project, Stream, settle
from instanter.ops.fp8 import FP8, Fp8Project


class Form(NamedTuple):
    """What a product takes as its operand: a type, and for FP8 what each channel is multiplied by before rounding."""

    dtype: torch.dtype
    gains: Tensor | None = None

    @classmethod
    def of(cls, op: Project) -> "Form":
        return cls(op.weight.dtype, op.gains if isinstance(op, Fp8Project) else None)


def aligned_matrix(like: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    """An empty matrix whose long rows start on cache lines. Rows of 4304 bytes take half as long again to read."""
    line = 128 // dtype.itemsize
    stride = -(-columns // line) * line if columns > 4 * line else columns
    return like.new_empty(rows, stride, dtype=dtype)[:, :columns]


def align_weight(op: Project) -> None:
    rows, columns = op.weight.shape
    if aligned_matrix(op.weight, 0, columns, op.weight.dtype).stride(0) != op.weight.stride(0):
        op.weight.data = aligned_matrix(op.weight, rows, columns, op.weight.dtype).copy_(op.weight.detach())


def is_packed(*heads: Tensor) -> bool:
    """Whether all are evenly spaced tokens of adjacent heads, as slices of a projection are."""
    _, tokens, _, size = heads[0].shape
    stride = heads[0].stride(1)
    return all(x.stride() == (tokens * stride, stride, size, 1) for x in heads)


def packed(*heads: Tensor) -> tuple[Tensor, ...]:
    return heads if is_packed(*heads) else tuple(x.clone(memory_format=torch.contiguous_format) for x in heads)


class PendingResult(Deferred):
    """`write(form)` launches the result's last kernel, and gives [rows, width]. In FP8 that kernel also quantises."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, write: Callable[[Form], Tensor]) -> None:
        self.shape, self._dtype, self._write = shape, dtype, write
        self._value: Tensor | None = None

    def value(self) -> Tensor:
        if self._value is None:
            self._value = self._write(Form(self._dtype)).view(self.shape)
        return self._value

    def operand(self, form: Form) -> Tensor:
        return self.value().flatten(0, -2) if form.gains is None else self._write(form)


def as_read(result: Stream, device: torch.device, precision: str) -> tuple[Tensor, bool]:
    """`result` in float32, written as for a reader of that precision, and whether that rounded it to FP8."""
    if precision != "fp8" or not isinstance(result, PendingResult):
        return settle(result).float(), False
    gains = torch.linspace(1, 8, result.shape[-1]).to(device)
    return (result.operand(Form(FP8, gains)).float() / gains).view(result.shape), True
