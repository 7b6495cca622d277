"""What our own matrix products share around their kernel: the operand, the arguments, and the form of the result."""

from abc import abstractmethod
from typing import Any

from torch import Tensor
from triton import cdiv, next_power_of_2

from instanter.kernels.chain import END
from instanter.kernels.implementation import Implementation, Tiling
from instanter.kernels.layout import aligned_matrix, spread
from instanter.kernels.pending import Form, PendingResult
from instanter.kernels.sites import ProjectSite
from instanter.kernels.stream import PendingSum, matmul_operand
from instanter.kernels.target import Target
from instanter.ops import Modulation, Project, Rotation, Stream
from instanter.ops.fp8 import Fp8Project

PREFETCH_LIMIT = 20 << 20
"""Weights larger than this would push each other, and the activations, out of L2."""

Grid = tuple[int, int, int]
"""Tiles of rows, tiles of columns, and splits of the inputs."""


def programs(site: ProjectSite, rows: int, columns: int, splits: int) -> int:
    return cdiv(site.rows, rows) * cdiv(site.weight_rows, columns) * splits


def residents(rows: int, columns: int, stages: int) -> int:
    """How many programs of a tall tiling share a multiprocessor, as its shared memory allows."""
    return 2 if stages * (rows + columns) <= 768 else 1


def least_fill(site: ProjectSite) -> float:
    """The share of the multiprocessors below which a tiling of many rows is not worth timing."""
    return 0.7 if site.residual and site.inputs >= 4096 else 0.45


def admitting(site: ProjectSite, tiling: Tiling) -> Tiling:
    """A sum is followed by a small kernel, which may start at once. Other tall products are followed by large ones."""
    return tiling if site.residual or site.rows <= 128 else {**tiling, "admits": END.value}


class FusedProject(Implementation[ProjectSite]):
    def declines(self, site: ProjectSite, target: Target) -> str | None:
        if site.per_sample:
            return "the modulation differs within the batch"
        if site.rotated and site.outputs % site.rotated.size:
            return "the output is not a whole number of heads"
        return None

    @abstractmethod
    def launch(
        self, target: Target, tiling: Tiling, op: Project, grid: Grid, operand: Tensor, *args: Any, **constants: Any
    ) -> None:
        """`args` and `constants` are those that all the kernels take, from the weight on."""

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
        operand, weight = matmul_operand(target, op, x, modulation), op.weight
        rows, depth = len(operand), tiling["depth"]
        chunks = cdiv(op.inputs, depth * (1 if residual is None else tiling["splits"]))
        grid = (cdiv(rows, tiling["rows"]), cdiv(len(weight), tiling["columns"]), cdiv(op.inputs, chunks * depth))
        tables = (None, None) if rotation is None else [spread(table, *x.shape[:-1], -1) for table in rotation]
        row_scales = op.row_scales if isinstance(op, Fp8Project) else None
        rotated, head = op.rotated or (0, 0)
        lines = next_power_of_2(cdiv(chunks * depth * weight.itemsize, 128))

        def write(out: Tensor, gains: Tensor | None = None) -> Tensor:
            self.launch(
                target,
                tiling,
                op,
                grid,
                operand,
                *(weight, row_scales, op.bias, gains, *tables, out, rows, tiling["admits"]),
                INPUTS=op.inputs,
                OUTPUTS=op.outputs,
                WEIGHT_STRIDE=weight.stride(0),
                OUT_STRIDE=out.stride(-2),
                ACTIVATION=op.activation,
                GATED=op.gated,
                ROTATED=rotated,
                HEAD=head,
                ROWS=tiling["rows"],
                COLUMNS=tiling["columns"],
                DEPTH=depth,
                CHUNKS=chunks,
                PREFETCH=lines if weight.nbytes <= PREFETCH_LIMIT else 0,
                num_warps=tiling["warps"],
                num_stages=max(1, tiling["stages"]),
            )
            return out

        def activation(form: Form) -> Tensor:
            return write(aligned_matrix(weight, rows, op.outputs, form.dtype), form.gains)

        shape = (*x.shape[:-1], op.outputs)
        if op.activation is not None:
            return PendingResult(shape, op.result_type, activation, operand)
        parts = write(weight.new_empty(grid[2], rows, op.outputs, dtype=op.result_type))
        return parts.view(shape) if residual is None else PendingSum(target, shape, residual, parts, gate)
