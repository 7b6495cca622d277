"""`Letterbox.apply` on the GPU, for frames of any size and memory layout in one launch.

Sizes and addresses come from a table in device memory, so one captured graph serves every frame size.
"""

import triton
import triton.language as tl
from torch import Tensor

from instanter.kernels.chain import await_inputs
from instanter.kernels.target import Target

FRAME_FIELDS = 8
"""int64 values for each frame: the address of its first pixel; its row, column and channel strides; then for rows
and for columns the address of the taps and their count. Taps are 4-byte [size, 1 + count]: `first`, then weights."""


@triton.jit
def _rounded(total: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return tl.minimum((total + (1 << (BITS - 1))) >> BITS, 255)


@triton.jit
def _resample(
    frames: tl.tensor,
    out: tl.tensor,
    FIELDS: tl.constexpr,
    SIZE: tl.constexpr,
    BARS: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """With BITS, weights are fixed-point and each axis rounds to 8 bits, columns first, as Pillow does."""
    await_inputs(CHAINED)
    frame = frames + tl.program_id(1) * FIELDS
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < SIZE * SIZE * 3
    row_stride, column_stride = tl.load(frame + 1), tl.load(frame + 2)
    row_count, column_count = tl.load(frame + 5).to(tl.int32), tl.load(frame + 7).to(tl.int32)
    row_taps = tl.load(frame + 4).to(tl.pointer_type(tl.int32)) + index // (SIZE * 3) * (row_count + 1)
    column_taps = tl.load(frame + 6).to(tl.pointer_type(tl.int32)) + index // 3 % SIZE * (column_count + 1)
    top, left = tl.load(row_taps, inside, -1), tl.load(column_taps, inside, -1)
    pictured = (top >= 0) & (left >= 0)
    corner = tl.load(frame).to(tl.pointer_type(tl.uint8))
    corner += top * row_stride + left * column_stride + index % 3 * tl.load(frame + 3)

    KIND: tl.constexpr = tl.int32 if BITS > 0 else tl.float32
    total = tl.zeros([BLOCK], KIND)
    for y in range(row_count):
        row_weight = tl.load(row_taps + 1 + y, pictured, 0)
        line = tl.zeros([BLOCK], KIND)
        for x in range(column_count):
            weight = tl.load(column_taps + 1 + x, pictured, 0)
            pixel = tl.load(corner + y * row_stride + x * column_stride, (weight != 0) & (row_weight != 0), 0)
            line += pixel.to(KIND) * weight.to(KIND, bitcast=True)
        if BITS > 0:
            line = _rounded(line, BITS)
        total += line * row_weight.to(KIND, bitcast=True)
    if BITS > 0:
        total = _rounded(total, BITS)
    pixels = tl.where(pictured, total.to(tl.float32) / 255 * 2 - 1, BARS)
    tl.store(out + tl.program_id(1) * (SIZE * SIZE * 3) + index, pixels, inside)


def resample(target: Target, frames: Tensor, out: Tensor, *, bars: float, bits: int) -> None:
    """Fill `out` [..., size, size, 3] from the frames that `frames` [..., FRAME_FIELDS] describes."""
    block, size = 512, out.shape[-2]
    target.launch(
        _resample,
        (triton.cdiv(3 * size**2, block), frames.numel() // FRAME_FIELDS),
        frames,
        out,
        FIELDS=FRAME_FIELDS,
        SIZE=size,
        BARS=bars,
        BITS=bits,
        BLOCK=block,
    )
