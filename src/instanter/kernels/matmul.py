"""The Triton matrix product behind `Project`, with its epilogues fused."""

import triton
import triton.language as tl

from instanter.kernels.chain import admit_next, await_inputs, prefetch
from instanter.kernels.epilogues import activate, pair_column


@triton.jit
def _load(
    rows: tl.tensor,
    valid: tl.tensor,
    start: tl.tensor,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
    EVICT: tl.constexpr,
) -> tl.tensor:
    """`DEPTH` columns of the given rows."""
    k = start + tl.arange(0, DEPTH)[None, :]
    mask = valid[:, None]
    if RAGGED:
        mask = mask & (k < INPUTS)
    return tl.load(rows[:, None] + k, mask, 0, eviction_policy=EVICT)


@triton.jit(do_not_specialize=["rows"])
def matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ROTATED: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHUNKS: tl.constexpr,
    RESIDENT: tl.constexpr,
    PREFETCH: tl.constexpr,
    EVICT: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program gives ROWS x COLUMNS of `x @ weight.T` over CHUNKS x DEPTH inputs, into `out[split]`.

    RESIDENT loads all of the program's weights before waiting for `x`; otherwise PREFETCH lines of each weight row
    are brought to L2 and the loop is pipelined.
    """
    admit_next(CHAINED)
    m = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    split = tl.program_id(2)
    start = split * (CHUNKS * DEPTH)
    RAGGED: tl.constexpr = INPUTS % (CHUNKS * DEPTH) != 0

    # Columns that an epilogue combines are interleaved, which puts each pair in one thread's registers.
    lane = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    if GATED:
        n, has_n = lane // 2 + lane % 2 * OUTPUTS, lane < 2 * OUTPUTS
    elif ROTATED > 0:
        n, has_n = pair_column(lane // 2, HEAD) + lane % 2 * (HEAD // 2), lane < OUTPUTS
    else:
        n, has_n = lane, lane < OUTPUTS
    if OUTPUTS % COLUMNS == 0:
        has_n = tl.full([COLUMNS], True, tl.int1)
    weight_rows, x_rows, has_m = weight + n.to(tl.int64) * INPUTS, x + m.to(tl.int64) * INPUTS, m < rows

    if RESIDENT:
        slabs = ()
        for chunk in tl.static_range(CHUNKS):
            slabs += (_load(weight_rows, has_n, start + chunk * DEPTH, INPUTS, DEPTH, RAGGED, EVICT),)  # type: ignore[assignment]
    elif PREFETCH > 0:
        lines = tl.minimum(start + tl.minimum(tl.arange(0, PREFETCH) * 64, CHUNKS * DEPTH - 1), INPUTS - 1)
        prefetch(weight + tl.where(has_n, n, 0)[:, None] * INPUTS + lines[None, :], CHAINED)
    if bias is not None:
        offset = tl.load(bias + n, has_n & (split == 0), 0).to(tl.float32)
    await_inputs(CHAINED)

    pair = tl.program_id(1) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
    if ROTATED > 0:
        angle = m[:, None] * (HEAD // 2) + (pair % (HEAD // 2))[None, :]
        turned = has_m[:, None] & (pair < ROTATED * HEAD // 2)[None, :]
        c, s = tl.load(cos + angle, turned, 1), tl.load(sin + angle, turned, 0)
    y = tl.zeros([ROWS, COLUMNS], tl.float32)
    if RESIDENT:
        parts = ()
        for chunk in tl.static_range(CHUNKS):
            parts += (_load(x_rows, has_m, start + chunk * DEPTH, INPUTS, DEPTH, RAGGED, ""),)  # type: ignore[assignment]
        for chunk in tl.static_range(CHUNKS):
            y = tl.dot(parts[chunk].to(weight.dtype.element_ty), tl.trans(slabs[chunk]), y)
    else:
        for chunk in range(CHUNKS):
            part = _load(x_rows, has_m, start + chunk * DEPTH, INPUTS, DEPTH, RAGGED, "")
            slab = _load(weight_rows, has_n, start + chunk * DEPTH, INPUTS, DEPTH, RAGGED, EVICT)
            y = tl.dot(part.to(slab.dtype), tl.trans(slab), y)
    if bias is not None:
        y += offset[None, :]

    out_rows = out + (split * rows + m).to(tl.int64)[:, None] * OUTPUTS
    if GATED:
        gate, value = tl.split(tl.reshape(y, [ROWS, COLUMNS // 2, 2]))
        tl.store(
            out_rows + pair[None, :], activate(gate, ACTIVATION) * value, has_m[:, None] & (pair < OUTPUTS)[None, :]
        )
    elif ROTATED > 0:
        first, second = tl.split(tl.reshape(y, [ROWS, COLUMNS // 2, 2]))
        at, inside = out_rows + pair_column(pair, HEAD)[None, :], has_m[:, None] & (pair < OUTPUTS // 2)[None, :]
        tl.store(at, first * c - second * s, inside)
        tl.store(at + HEAD // 2, second * c + first * s, inside)
    else:
        if ACTIVATION is not None:
            y = activate(y, ACTIVATION)
        tl.store(out_rows + n[None, :], y, has_m[:, None] & has_n[None, :])
