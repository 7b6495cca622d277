"""`Attend` on our flash kernel: its tilings and its launch."""

from itertools import product

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from instanter.kernels.flash import flash, merge
from instanter.kernels.implementation import Implementation, Tiling
from instanter.kernels.sites import AttendSite
from instanter.kernels.target import Target
from instanter.ops import Attend, Context


def _tiling(rows: int, keys: int, tiles: int, stages: int, warps: int) -> Tiling:
    """Keys are split among programs, `tiles` tiles each, unless that is 0."""
    return dict(rows=rows, keys=keys, tiles=tiles, stages=stages, warps=warps)


def _packed(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The tensors, copied unless they are evenly spaced tokens of adjacent heads, as slices of a projection are."""
    _, tokens, _, size = tensors[0].shape
    stride = tensors[0].stride(1)
    if all(x.stride() == (tokens * stride, stride, size, 1) for x in tensors):
        return tensors
    return tuple(x.clone(memory_format=torch.contiguous_format) for x in tensors)


class TritonAttend(Implementation[AttendSite]):
    name = "triton flash"

    def declines(self, site: AttendSite, target: Target) -> str | None:
        return "heads are wider than 256" if site.size > 256 else None

    def default(self, site: AttendSite, target: Target) -> Tiling:
        keys = 64 if site.size <= 128 or target.shared_memory > 200_000 else 32
        rows = 16 if site.rows <= 128 else 64
        programs = site.batch * site.key_heads * cdiv(site.rows, rows)
        if programs > 48 or site.tokens + site.slots <= 4 * keys:
            return _tiling(rows, keys, 0, 2, 4)
        # Few queries over many keys: split the keys to fill the chip.
        tiles = next_power_of_2(cdiv(cdiv(site.tokens + site.slots, keys), min(32, 132 // programs)))
        return _tiling(rows, keys, tiles, min(tiles, 2), 4)

    def candidates(self, site: AttendSite, target: Target) -> list[Tiling]:
        tilings = [self.default(site, target)]
        for rows, keys, tiles in product((16, 32, 64, 128), (32, 64, 128), (0, 1, 2, 4, 8)):
            splits = cdiv(site.tokens + site.slots, keys * tiles) if tiles else 1
            programs = site.batch * site.key_heads * cdiv(site.rows, rows) * splits
            few = site.tokens <= 64
            if tiles and (not 40 <= programs <= 140 or splits == 1 or (keys == 32 and tiles > 1)):
                continue
            if (rows < 64 and not few) or (tiles == 0 and programs < 48):
                continue
            stages = (1,) if tiles == 1 else (2,) if few else (2, 3)
            warps = (8,) if rows == 128 else (4, 8) if few else (4,)
            tilings += [_tiling(rows, keys, tiles, *rest) for rest in product(stages, warps)]
        return tilings

    def run(
        self,
        target: Target,
        tiling: Tiling,
        op: Attend,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        lengths: Tensor | None = None,
        context: Context | None = None,
    ) -> Tensor:
        batch, tokens, heads, size = q.shape
        (q,), (k, v), key_heads = _packed(q), _packed(k, v), k.shape[2]
        earlier: tuple[Tensor | None, ...] = (None, None, None)
        slots = context_stride = 0
        if context is not None:
            keys, values = _packed(context.keys, context.values)
            earlier, slots, context_stride = (keys, values, context.lengths), keys.shape[1], keys.stride(1)
        span = tiling["tiles"] * tiling["keys"] or tokens + slots
        splits = cdiv(tokens + slots, span)
        parts = out = q.new_empty(batch, tokens, heads * size)
        log_sums = None
        if splits > 1:
            parts = q.new_empty(batch * tokens * heads, splits, size)
            log_sums = q.new_empty(parts.shape[:2], dtype=torch.float32)
        main = max(16, 1 << (size.bit_length() - 1))
        target.launch(
            flash,
            (cdiv(tokens * heads // key_heads, tiling["rows"]), splits, batch * key_heads),
            *(q, k, v, lengths, *earlier, parts, log_sums, tokens, slots, span, context_stride),
            Q_STRIDE=q.stride(1),
            KV_STRIDE=k.stride(1),
            KEY_HEADS=key_heads,
            GROUP=heads // key_heads,
            SIZE=size,
            MAIN=main,
            TAIL=max(16, next_power_of_2(size - main)) if size > main else 0,
            LEADING=op.leading,
            ROWS=tiling["rows"],
            KEYS=tiling["keys"],
            ONE_TILE=tiling["tiles"] == 1,
            num_warps=tiling["warps"],
            num_stages=tiling["stages"],
        )
        if splits > 1:
            sizes = dict(SIZE=size, BLOCK=next_power_of_2(size), SPLITS=next_power_of_2(splits))
            target.launch(merge, (len(parts),), parts, log_sums, out, splits, **sizes, num_warps=1)
        return out
