"""`Project` on our own matrix product: its tilings and its launch."""

from collections.abc import Iterator
from itertools import product

from torch import Tensor
from triton import cdiv, next_power_of_2

from instanter.kernels.implementation import Implementation, Tiling
from instanter.kernels.matmul import matmul
from instanter.kernels.sites import ProjectSite, size_class
from instanter.kernels.stream import PendingSum, matmul_operand
from instanter.kernels.target import Target
from instanter.ops import Modulation, Project, Rotation, Stream

PREFETCH_LIMIT = 20 << 20
"""Weights larger than this would push each other, and the activations, out of L2."""


def _tiling(rows: int, columns: int, depth: int, splits: int, stages: int, warps: int) -> Tiling:
    """With no `stages`, a program holds all of its weights before its input is ready."""
    return dict(rows=rows, columns=columns, depth=depth, splits=splits, stages=stages, warps=warps)


def _programs(site: ProjectSite, rows: int, columns: int, splits: int) -> int:
    return cdiv(site.rows, rows) * cdiv(site.weight_rows, columns) * splits


def _for_many_rows(site: ProjectSite) -> Iterator[Tiling]:
    """Large tiles. Split or narrow ones are worth timing only if they run as one wave."""
    shapes = [(64, 128, 3, 4), (128, 64, 6, 4), (128, 128, 3, 4), (128, 128, 5, 8), (128, 256, 4, 8)]
    for (rows, columns, stages, warps), splits in product(shapes, (1, 2, 3, 4) if site.residual else (1,)):
        programs, wave = _programs(site, rows, columns, splits), 264 if stages <= 3 else 132
        if programs >= 72 and (programs <= wave or (splits == 1 and rows * columns > 8192)):
            yield _tiling(rows, columns, 64, splits, stages, warps)


def _for_few_rows(site: ProjectSite) -> Iterator[Tiling]:
    """About one program for each multiprocessor, holding its weights or streaming them."""
    most = size_class(site.rows)
    heights = [rows for rows in (16, 32, 64, 128) if most // 2 <= rows <= most]
    for rows, columns, splits in product(heights, (16, 32, 64, 128), (2, 4, 8, 16) if site.residual else (1,)):
        if not 64 <= _programs(site, rows, columns, splits) <= 160:
            continue
        span = next_power_of_2(cdiv(site.inputs, splits))
        if span * max(rows, columns) <= 65536:
            large = span * (rows + columns) > 49152
            for depth in (span, span // 4) if large else (span,):
                yield _tiling(rows, columns, depth, splits, 0, 8 if large else 4)
        if span >= 512:
            for depth, stages in [(128, 4), (64, 6), (256, 3)] if span >= 1024 else [(128, 4)]:
                yield _tiling(rows, columns, depth, splits, stages, 4)


class TritonProject(Implementation[ProjectSite]):
    name = "triton matmul"

    def declines(self, site: ProjectSite, target: Target) -> str | None:
        if site.per_sample:
            return "the modulation differs within the batch"
        if site.rotated and site.outputs % site.rotated.size:
            return "the output is not a whole number of heads"
        return None

    def default(self, site: ProjectSite, target: Target) -> Tiling:
        rows = min(64, size_class(site.rows))
        columns = 64 if site.residual or site.weight_rows >= 8192 else 32
        splits = 1
        if site.residual:  # Only a sum can be split along the inputs. Aim at 128 programs.
            splits = max(1, min(128 // _programs(site, rows, columns, 1), site.inputs // 256, 8))
        span = max(16, next_power_of_2(cdiv(site.inputs, splits)))
        if site.rows <= 64 and 2 * span * (rows + columns) <= 0.75 * target.shared_memory:
            # Weights reach registers through shared memory. In pieces, they leave room for the next kernel to start.
            depth, warps = (span // 4, 8) if span * columns > 32768 else (span, 4)
            return _tiling(rows, columns, depth, splits, 0, warps)
        return _tiling(rows, columns, min(128, span), splits, 3, 4)

    def candidates(self, site: ProjectSite, target: Target) -> list[Tiling]:
        if site.weight_values < 1 << 19:
            return [self.default(site, target)]
        return [self.default(site, target), *(_for_many_rows if site.rows > 128 else _for_few_rows)(site)]

    def run(
        self,
        target: Target,
        tiling: Tiling,
        op: Project,
        x: Stream,
        *,
        modulation: Modulation | None = None,
        rotation: Rotation | None = None,
        residual: Stream | None = None,
        gate: Tensor | None = None,
    ) -> Stream:
        operand = matmul_operand(target, op, x, modulation)
        rows, depth = len(operand), tiling["depth"]
        chunks = cdiv(op.inputs, depth * (1 if residual is None else tiling["splits"]))
        grid = (cdiv(rows, tiling["rows"]), cdiv(len(op.weight), tiling["columns"]), cdiv(op.inputs, chunks * depth))
        out = op.weight.new_empty(grid[2], rows, op.outputs)
        tables = (None, None) if rotation is None else [table.contiguous() for table in rotation]
        rotated, head = op.rotated or (0, 0)
        target.launch(
            matmul,
            grid,
            *(operand, op.weight, op.bias, *tables, out, rows),
            INPUTS=op.inputs,
            OUTPUTS=op.outputs,
            ACTIVATION=op.activation,
            GATED=op.gated,
            ROTATED=rotated,
            HEAD=head,
            ROWS=tiling["rows"],
            COLUMNS=tiling["columns"],
            DEPTH=depth,
            CHUNKS=chunks,
            RESIDENT=tiling["stages"] == 0,
            PREFETCH=next_power_of_2(cdiv(chunks * depth, 64)) if op.weight.nbytes <= PREFETCH_LIMIT else 0,
            EVICT="evict_first" if grid[0] == 1 else "",
            num_warps=tiling["warps"],
            num_stages=max(1, tiling["stages"]),
        )
        if residual is not None:
            return PendingSum(target, residual, out, gate)
        return out.view(*x.shape[:-1], -1)
