"""Activation and rotation as kernels of their own, to follow a library's matrix product."""

import triton
import triton.language as tl
from torch import Tensor

from instanter.kernels.chain import admit_next, await_inputs
from instanter.kernels.epilogues import activate, pair_column
from instanter.kernels.target import Target
from instanter.ops import Project, RotatedHeads, Rotation


@triton.jit
def _activate(
    y: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    admit_next(CHAINED)
    # The product's last columns are the likeliest to be still in L2, so start with them.
    row = tl.program_id(0).to(tl.int64)
    column = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    source = y + row * (2 * WIDTH if GATED else WIDTH) + column
    await_inputs(CHAINED)
    result = activate(tl.load(source, inside, eviction_policy="evict_first").to(tl.float32), ACTIVATION)
    if GATED:
        result *= tl.load(source + WIDTH, inside, eviction_policy="evict_first").to(tl.float32)
    tl.store(out + row * WIDTH + column, result, inside)


@triton.jit
def _rotate(
    y: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    admit_next(CHAINED)
    row, pair = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = pair < HEADS * HEAD // 2
    at, angle = y + row * WIDTH + pair_column(pair, HEAD), row * (HEAD // 2) + pair % (HEAD // 2)
    await_inputs(CHAINED)
    first, second = tl.load(at, inside).to(tl.float32), tl.load(at + HEAD // 2, inside).to(tl.float32)
    c, s = tl.load(cos + angle), tl.load(sin + angle)
    tl.debug_barrier()  # Threads may hold copies of one element: none may write it before all have read it.
    tl.store(at, first * c - second * s, inside)
    tl.store(at + HEAD // 2, second * c + first * s, inside)


def activated(target: Target, op: Project, y: Tensor) -> Tensor:
    """`op`'s activation of its product `y` [rows, weight rows]."""
    out = y.new_empty(len(y), op.outputs)
    block = min(2048, triton.next_power_of_2(op.outputs))
    grid = (len(y), triton.cdiv(op.outputs, block))
    target.launch(_activate, grid, y, out, WIDTH=op.outputs, BLOCK=block, ACTIVATION=op.activation, GATED=op.gated)
    return out


def rotate_in_place(target: Target, rotated: RotatedHeads, y: Tensor, rotation: Rotation) -> None:
    block = triton.next_power_of_2(rotated.heads * rotated.size // 2)
    target.launch(
        _rotate,
        (len(y),),
        y,
        *rotation,
        WIDTH=y.shape[1],
        HEADS=rotated.heads,
        HEAD=rotated.size,
        BLOCK=block,
        num_warps=8,
    )
