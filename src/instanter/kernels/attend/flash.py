"""Tiled softmax attention, for any shape."""

import triton
import triton.language as tl

from instanter.kernels.chain import READY, START, admit_at, await_inputs, prefetch


@triton.jit
def _load(rows: tl.tensor, valid: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    column = FIRST + tl.arange(0, COUNT)[None, :]
    mask = valid[:, None]
    if FIRST + COUNT > SIZE:
        mask = mask & (column < SIZE)
    return tl.load(rows[:, None] + column, mask, 0)


@triton.jit
def _store(
    rows: tl.tensor, valid: tl.tensor, values: tl.tensor, gains: tl.tensor, FIRST: tl.constexpr, SIZE: tl.constexpr
) -> None:
    column = FIRST + tl.arange(0, values.shape[1])[None, :]
    if gains is not None:
        values *= tl.load(gains + column, column < SIZE, 0)
    tl.store(rows[:, None] + column, values, valid[:, None] & (column < SIZE))


@triton.jit(do_not_specialize=["admits", "tokens", "slots", "span"])
def flash(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    lengths: tl.tensor,
    context_k: tl.tensor,
    context_v: tl.tensor,
    context_lengths: tl.tensor,
    key_tiles: tl.tensor,
    value_tiles: tl.tensor,
    gains: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    span: tl.tensor,
    context_stride: tl.tensor,
    admits: tl.tensor,
    Q_STRIDE: tl.constexpr,
    KV_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    LEADING: tl.constexpr,
    CAUSAL: tl.constexpr,
    FIXED: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    ONE_TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program takes ROWS queries over `span` keys: the call's own first, if any, then the context's.

    GROUP query heads of one key head count as rows, so that a few tokens still fill a tile. A head is cut into MAIN
    and TAIL columns, both powers of two: 72 costs 64 + 16, not 128. With `log_sums`, `out` has one result for each
    split. With `key_tiles` and `value_tiles`, the tensor memory accelerator brings the keys and values.
    """
    admit_at(START, admits, CHAINED)
    split, sample = tl.program_id(1), (tl.program_id(2) // (HEADS // GROUP)).to(tl.int64)
    first_head, row = tl.program_id(2) % (HEADS // GROUP) * GROUP, tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token, query_head, head = row // GROUP, first_head + row % GROUP, first_head // (HEADS // KEY_HEADS)
    has_row, begin = token < tokens, split * span
    own = sample * tokens * KV_STRIDE + head * SIZE
    own_slots = 0 if k is None else tokens
    if FIXED:
        filled = tl.load(context_lengths + sample)
    if context_k is not None:
        earlier = sample * slots * context_stride + head * SIZE
        slot = tl.minimum(tl.maximum(begin + tl.arange(0, KEYS) - own_slots, 0), slots - 1)
        lines = slot[:, None] * context_stride + tl.arange(0, (MAIN + 63) // 64)[None, :] * 64
        prefetch(context_k + earlier + lines, CHAINED)
        prefetch(context_v + earlier + lines, CHAINED)
    if gains is not None:
        gains += first_head * SIZE if GROUP == 1 else query_head[:, None] * SIZE
        prefetch(gains + tl.arange(0, (MAIN + 31) // 32)[None, :] * 32, CHAINED)
    await_inputs(CHAINED)
    admit_at(READY, admits, CHAINED)

    own_end = tokens if lengths is None else tl.load(lengths + sample).to(tl.int32)
    if CAUSAL > 0 and k is not None:  # The context follows the last of the own keys that any of these rows sees.
        first_causal = own_end - CAUSAL
        own_end = tl.minimum(own_end, tl.maximum(first_causal, tl.cdiv((tl.program_id(0) + 1) * ROWS, GROUP)))
        own_slots = own_end
    if context_k is not None:
        end = own_slots + (filled if FIXED else tl.load(context_lengths + sample)).to(tl.int32)
    else:
        end = own_end
    q_rows = q + (sample * tokens + token) * Q_STRIDE + query_head * SIZE
    q_main, main = _load(q_rows, has_row, 0, MAIN, SIZE), tl.zeros([ROWS, MAIN], tl.float32)
    if TAIL > 0:
        q_tail, tail = _load(q_rows, has_row, MAIN, TAIL, SIZE), tl.zeros([ROWS, TAIL], tl.float32)
    # A finite floor keeps a split with no valid key free of NaN.
    peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    SCALE: tl.constexpr = 1.4426950408889634 * SIZE**-0.5

    for offset in range(0, KEYS if ONE_TILE else tl.minimum(span, end - begin), KEYS):
        if key_tiles is not None:
            # It cannot mask, so the last tile steps back from the padding, over keys that are already counted.
            top = tl.minimum(begin + offset, end - KEYS)
            key = top + tl.arange(0, KEYS)
            has_key, corner = key >= begin + offset, (sample.to(tl.int32), top, head * SIZE)
            k_main = tl.reshape(key_tiles.load(corner), [KEYS, SIZE])
            v_main = tl.reshape(value_tiles.load(corner), [KEYS, SIZE])
        else:
            key = begin + offset + tl.arange(0, KEYS)
            if context_k is not None:
                at = earlier + (key - own_slots) * context_stride
            if k is None:
                k_rows, v_rows, has_key = context_k + at, context_v + at, key < end
            else:
                k_rows, v_rows, has_key = k + own + key * KV_STRIDE, v + own + key * KV_STRIDE, key < own_end
            if k is not None and context_k is not None:
                k_rows = tl.where(key < own_slots, k_rows, context_k + at)
                v_rows = tl.where(key < own_slots, v_rows, context_v + at)
                has_key = has_key | ((key >= own_slots) & (key < end))
            k_main, v_main = _load(k_rows, has_key, 0, MAIN, SIZE), _load(v_rows, has_key, 0, MAIN, SIZE)
        scores = tl.dot(q_main, tl.trans(k_main))
        if TAIL > 0:
            scores = tl.dot(q_tail, tl.trans(_load(k_rows, has_key, MAIN, TAIL, SIZE)), scores)
        visible = has_key[None, :]
        if LEADING > 0:
            visible = visible & ((token >= LEADING)[:, None] | ((key < LEADING) | (key >= own_slots))[None, :])
        if CAUSAL > 0 and k is not None:
            open_to_all = (key < first_causal) | (key >= own_slots)
            visible = visible & ((key[None, :] <= token[:, None]) | open_to_all[None, :])
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights, decay = tl.exp2(scores * SCALE - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        weights = weights.to(v_main.dtype)
        main = tl.dot(weights, v_main, main * decay[:, None])
        if TAIL > 0:
            tail = tl.dot(weights, _load(v_rows, has_key, MAIN, TAIL, SIZE), tail * decay[:, None])

    total = tl.maximum(total, 1e-30)
    index = ((sample * tokens + token) * HEADS + query_head) * tl.num_programs(1) + split
    _store(out + index * SIZE, has_row, main * (1 / total)[:, None], gains, 0, SIZE)
    if TAIL > 0:
        _store(out + index * SIZE, has_row, tail * (1 / total)[:, None], gains, MAIN, SIZE)
    if log_sums is not None:
        tl.store(log_sums + index, peak + tl.log2(total), has_row)
