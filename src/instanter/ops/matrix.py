"""Weights as they are stored, perhaps quantised. Only weights are: what multiplies them keeps its type."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from instanter.ops.project import Modulation, Project, prologue
from instanter.ops.rotary import Rotation
from instanter.ops.stream import Stream, settle

NVFP4_BLOCK = 16
_UNPACKED = 1 << 26
"""The most weights that are unpacked at once. Each takes 16 bytes of scratch, and a head can have 500 million."""


class Storage(NamedTuple):
    format: Literal["dense", "fp8", "nvfp4"] = "dense"
    block: tuple[int, int] | None = None
    """For FP8, the rows and columns that share a scale. With `None`, each row has one."""

    def __str__(self) -> str:
        return self.format + ("" if self.block is None else " {}x{}".format(*self.block))

    def size(self, rows: int, columns: int) -> int:
        """The bytes of one matrix with its scales. Dense weights count as 16 bits."""
        if self.format == "dense":
            return 2 * rows * columns
        if self.format == "nvfp4":
            return rows * (columns // 2 + columns // NVFP4_BLOCK + 4)
        tall, wide = self.block or (1, columns)
        return rows * columns + 4 * -(-rows // tall) * -(-columns // wide)


DENSE = Storage()


class Matrix(nn.Module):
    """[rows, columns], or a stack of such, uninitialised. A weight is the product of all that is not `None`.

    | Storage | `values` | `blocks` | `row_scales` |
    |---|---|---|---|
    | dense | a parameter | | |
    | fp8 | e4m3 as uint8 | | float32 [rows] |
    | fp8 in blocks | e4m3 as uint8 | float32, one for each block, rounded up | |
    | nvfp4 | two codes to a uint8, the even column low | e4m3 as uint8 [rows, columns / 16] | float32 [rows] |
    """

    values: Tensor
    blocks: Tensor | None
    row_scales: Tensor | None

    def __init__(self, *shape: int, storage: Storage = DENSE) -> None:
        super().__init__()
        self.shape, self.storage = shape, storage
        *stack, rows, columns = shape
        self.register_buffer("blocks", None)
        self.register_buffer("row_scales", None)
        if storage.format == "dense":
            self.values = nn.Parameter(torch.empty(shape))
            return
        if storage.format == "nvfp4":
            if columns % NVFP4_BLOCK:
                raise ValueError(f"NVFP4 needs a multiple of {NVFP4_BLOCK} columns, not {columns}")
            self.blocks = nn.Buffer(torch.empty(*stack, rows, columns // NVFP4_BLOCK, dtype=torch.uint8))
            columns //= 2
        self.values = nn.Buffer(torch.empty(*stack, rows, columns, dtype=torch.uint8))
        if storage.block is None:
            self.row_scales = nn.Buffer(torch.empty(*stack, rows, dtype=torch.float32))
        else:
            counts = (-(-length // side) for length, side in zip((rows, columns), storage.block, strict=True))
            self.blocks = nn.Buffer(torch.empty(*stack, *counts, dtype=torch.float32))

    def unpacked(self, dtype: torch.dtype, index: int | None = None) -> Tensor:
        """The weights, or those of one matrix of the stack."""
        values, blocks, row_scales = (
            each if each is None or index is None else each[index]
            for each in (self.values, self.blocks, self.row_scales)
        )
        assert values is not None
        (rows, columns), tall = self.shape[-2:], self.storage.block[0] if self.storage.block else 1
        if self.storage == DENSE or rows <= (band := max(1, _UNPACKED // (columns * tall)) * tall):
            return unpack(self.storage, values, blocks, row_scales).to(dtype)
        weights = values.new_empty(*values.shape[:-1], columns, dtype=dtype)
        for top in range(0, rows, band):
            part = slice(top, top + band)
            weights[..., part, :] = unpack(
                self.storage,
                values[..., part, :],
                None if blocks is None else blocks[..., top // tall : (top + band) // tall, :],
                None if row_scales is None else row_scales[..., part],
            )
        return weights


def unpack(storage: Storage, values: Tensor, blocks: Tensor | None, row_scales: Tensor | None) -> Tensor:
    """The weights that a `Matrix`'s parts stand for: in float32, unless they are dense."""
    if storage.format == "dense":
        return values
    if storage.format == "fp8":
        weights = values.view(torch.float8_e4m3fn).float()
        if blocks is not None and storage.block is not None:
            (rows, columns), (tall, wide) = weights.shape[-2:], storage.block
            weights *= blocks.repeat_interleave(tall, -2)[..., :rows, :].repeat_interleave(wide, -1)[..., :columns]
    else:
        assert blocks is not None
        codes = torch.stack([values & 15, values >> 4], -1).view(*blocks.shape, NVFP4_BLOCK)
        level = (codes & 7).float()  # It stands for 0, 0.5, 1, 1.5, 2, 3, 4 or 6. The top bit is the sign.
        magnitudes = torch.maximum(torch.maximum(level / 2, level - 2), 2 * level - 8)
        weights = magnitudes.where(codes < 8, -magnitudes) * blocks.view(torch.float8_e4m3fn).float()[..., None]
        weights = weights.flatten(-2)
    return weights if row_scales is None else weights * row_scales[..., None]


class PackedProject(Project):
    """`op` with a quantised `matrix`, uninitialised, in place of its weight. It computes in `dtype`."""

    def __init__(self, op: Project, storage: Storage, dtype: torch.dtype) -> None:
        with torch.device("meta"):
            super().__init__(op.inputs, op.outputs, **op.options)
        with op.weight.device:
            self.matrix = Matrix(*op.weight.shape, storage=storage)
        self.bias, self._result_type = op.bias, dtype
        del self.weight

    @property
    def result_type(self) -> torch.dtype:
        return self._result_type

    def forward(
        self,
        x: Stream,
        *,
        modulation: Modulation | None = None,
        rotation: Rotation | None = None,
        residual: Stream | None = None,
        gate: Tensor | None = None,
    ) -> Stream:
        x = prologue(self.norm, settle(x), modulation).to(self.result_type)
        return self.epilogue(F.linear(x, self.matrix.unpacked(x.dtype), self.bias), rotation, residual, gate)
