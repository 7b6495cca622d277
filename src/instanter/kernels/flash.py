"""The Triton kernels behind `Attend`: tiled softmax attention, and the merging of its splits."""

import triton
import triton.language as tl

from instanter.kernels.chain import admit_next, await_inputs, prefetch


@triton.jit
def _load(rows: tl.tensor, valid: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    column = FIRST + tl.arange(0, COUNT)[None, :]
    mask = valid[:, None]
    if FIRST + COUNT > SIZE:
        mask = mask & (column < SIZE)
    return tl.load(rows[:, None] + column, mask, 0)


@triton.jit
def _store(rows: tl.tensor, valid: tl.tensor, values: tl.tensor, FIRST: tl.constexpr, SIZE: tl.constexpr) -> None:
    column = FIRST + tl.arange(0, values.shape[1])[None, :]
    tl.store(rows[:, None] + column, values, valid[:, None] & (column < SIZE))


@triton.jit(do_not_specialize=["tokens", "slots", "span"])
def flash(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    lengths: tl.tensor,
    context_k: tl.tensor,
    context_v: tl.tensor,
    context_lengths: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    span: tl.tensor,
    context_stride: tl.tensor,
    Q_STRIDE: tl.constexpr,
    KV_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    LEADING: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    ONE_TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program takes ROWS queries of one key head over `span` keys: the call's own first, then the context's.

    The GROUP query heads of a key head count as rows, so they share its loads. A head is cut into MAIN and TAIL
    columns, both powers of two: 72 costs 64 + 16, not 128. With `log_sums`, `out` has one result for each split.
    """
    admit_next(CHAINED)
    split, sample, head = tl.program_id(1), (tl.program_id(2) // KEY_HEADS).to(tl.int64), tl.program_id(2) % KEY_HEADS
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token, query_head = row // GROUP, head * GROUP + row % GROUP
    has_row, begin = token < tokens, split * span
    own = sample * tokens * KV_STRIDE + head * SIZE
    if context_k is not None:
        earlier = sample * slots * context_stride + head * SIZE
        slot = tl.minimum(tl.maximum(begin + tl.arange(0, KEYS) - tokens, 0), slots - 1)
        lines = slot[:, None] * context_stride + tl.arange(0, (MAIN + 63) // 64)[None, :] * 64
        prefetch(context_k + earlier + lines, CHAINED)
        prefetch(context_v + earlier + lines, CHAINED)
    await_inputs(CHAINED)

    own_end = tokens if lengths is None else tl.load(lengths + sample)
    end = own_end if context_k is None else tokens + tl.load(context_lengths + sample)
    q_rows = q + (sample * tokens + token) * Q_STRIDE + query_head * SIZE
    q_main, main = _load(q_rows, has_row, 0, MAIN, SIZE), tl.zeros([ROWS, MAIN], tl.float32)
    if TAIL > 0:
        q_tail, tail = _load(q_rows, has_row, MAIN, TAIL, SIZE), tl.zeros([ROWS, TAIL], tl.float32)
    # A finite floor keeps a split with no valid key free of NaN.
    peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)

    for offset in range(0, KEYS if ONE_TILE else tl.minimum(span, end - begin), KEYS):
        key = begin + offset + tl.arange(0, KEYS)
        k_rows, v_rows, has_key = k + own + key * KV_STRIDE, v + own + key * KV_STRIDE, key < own_end
        if context_k is not None:
            at = earlier + (key - tokens) * context_stride
            k_rows = tl.where(key < tokens, k_rows, context_k + at)
            v_rows = tl.where(key < tokens, v_rows, context_v + at)
            has_key = has_key | ((key >= tokens) & (key < end))
        k_main, v_main = _load(k_rows, has_key, 0, MAIN, SIZE), _load(v_rows, has_key, 0, MAIN, SIZE)
        scores = tl.dot(q_main, tl.trans(k_main))
        if TAIL > 0:
            scores = tl.dot(q_tail, tl.trans(_load(k_rows, has_key, MAIN, TAIL, SIZE)), scores)
        visible = has_key[None, :]
        if LEADING > 0:
            visible = visible & ((token >= LEADING)[:, None] | ((key < LEADING) | (key >= tokens))[None, :])
        scores = tl.where(visible, scores * (1.4426950408889634 * SIZE**-0.5), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        weights = weights.to(v_main.dtype)
        main = tl.dot(weights, v_main, main * decay[:, None])
        if TAIL > 0:
            tail = tl.dot(weights, _load(v_rows, has_key, MAIN, TAIL, SIZE), tail * decay[:, None])

    total = tl.maximum(total, 1e-30)
    index = ((sample * tokens + token) * (KEY_HEADS * GROUP) + query_head) * tl.num_programs(1) + split
    _store(out + index * SIZE, has_row, main * (1 / total)[:, None], 0, SIZE)
    if TAIL > 0:
        _store(out + index * SIZE, has_row, tail * (1 / total)[:, None], MAIN, SIZE)
    if log_sums is not None:
        tl.store(log_sums + index, peak + tl.log2(total), has_row)


@triton.jit(do_not_specialize=["splits"])
def merge(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program weighs one query's `parts` [splits, SIZE] by their share of the softmax's denominator."""
    admit_next(CHAINED)
    query, split, column = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS)[:, None], tl.arange(0, BLOCK)
    index = query * splits + split
    await_inputs(CHAINED)
    logs = tl.load(log_sums + index, split < splits, float("-inf"))
    values = tl.load(parts + index * SIZE + column[None, :], (split < splits) & (column < SIZE)[None, :], 0)
    shares = tl.exp2(logs - tl.max(logs, 0)[None, :])
    tl.store(out + query * SIZE + column, tl.sum(values.to(tl.float32) * shares, 0) / tl.sum(shares, 0), column < SIZE)
