"""The sites of `Project`."""

from dataclasses import dataclass, replace
from math import log, prod
from typing import Any

import torch
from torch import Tensor

from instanter.kernels.layout import align_weight
from instanter.kernels.sites.matrices import randomise
from instanter.kernels.sites.shared import Example, is_differentiated, normal, size_class
from instanter.ops import (
    HeadNorm,
    Modulation,
    Norm,
    Project,
    RotatedHeads,
    Rotation,
    Stream,
    WideNorm,
    rotation_at,
)
from instanter.ops.fp8 import Fp8Project
from instanter.ops.fp8_rows import RowFp8Project
from instanter.ops.matrix import DENSE, PackedProject, Storage
from instanter.ops.project import Activation, NormKind, groups_in

VECTOR_ROWS = 2
"""The most rows that count as vectors. They share one tiling, so a speculative step sums as a plain one does."""
_MANY_ROWS = (*range(256, 1025, 128), 2048, 4096, 8192)
_FILLING_ROWS = 2048
"""From this height a product has tiles enough for the whole GPU, and more rows hardly change its best tiling."""


@dataclass(frozen=True)
class ProjectSite:
    rows: int
    inputs: int
    outputs: int
    bias: bool = False
    norm: NormKind | None = None
    modulated: bool = False
    activation: Activation | None = None
    gated: bool = False
    rotated: RotatedHeads | None = None
    residual: bool = False
    gate: bool = False
    per_sample: bool = False
    """Whether the modulation or the gate differs within the batch."""
    differentiated: bool = False
    fp8: bool = False
    head_norm: int = 0
    """How many query heads there are, if the rotated heads are normed."""
    head_offset: int = 0
    unturned: int = 0
    """How many pairs of each rotated head are left as they are."""
    storage: Storage = DENSE
    wide_norm: tuple[int, int] | None = None
    """Its parts and their width."""
    grouped: bool = False
    """Whether the modulation or the gate differs between groups of tokens."""
    by_row: bool = False
    """Whether FP8's scales are each row's own."""

    @classmethod
    def of(
        cls,
        op: Project,
        x: Stream,
        *,
        modulation: Modulation | None = None,
        rotation: Rotation | None = None,
        residual: Stream | None = None,
        gate: Tensor | None = None,
    ) -> "ProjectSite":
        vectors = [*(modulation or ()), *(() if gate is None else (gate,))]
        return cls(
            rows=prod(x.shape[:-1]),
            inputs=op.inputs,
            outputs=op.outputs,
            bias=op.bias is not None,
            norm=None if op.norm is None else op.norm.kind,
            modulated=modulation is not None,
            activation=op.activation,
            gated=op.gated,
            rotated=op.rotated,
            residual=residual is not None,
            gate=gate is not None,
            per_sample=any(vector.numel() != prod(vector.shape[-2:]) for vector in vectors),
            differentiated=is_differentiated(x, residual),
            fp8=isinstance(op, Fp8Project | RowFp8Project),
            head_norm=0 if op.head_norm is None else op.head_norm.queries,
            head_offset=0 if op.head_norm is None else op.head_norm.offset,
            unturned=op.rotated.size // 2 - rotation.cos.shape[-1] if op.rotated and rotation else 0,
            storage=op.matrix.storage if isinstance(op, PackedProject) else DENSE,
            wide_norm=None if op.wide_norm is None else (op.wide_norm.parts, op.wide_norm.width),
            grouped=any(groups_in(vector) > 1 for vector in vectors),
            by_row=isinstance(op, RowFp8Project),
        )

    @property
    def beyond_kernels(self) -> str | None:
        """What the kernels before and after any product cannot do here."""
        if self.per_sample:
            return "the modulation differs within the batch"
        if self.wide_norm and (self.unturned or self.wide_norm[1] % (self.rotated.size if self.rotated else 2)):
            return "its wide norm is not of whole heads, all turned"
        return None

    @property
    def weight_rows(self) -> int:
        return 2 * self.outputs if self.gated else self.outputs

    @property
    def operations(self) -> int:
        return 2 * self.rows * self.weight_values

    @property
    def weight_values(self) -> int:
        return self.inputs * self.weight_rows

    @property
    def weight_bytes(self) -> int:
        if self.storage != DENSE:
            return self.storage.size(self.weight_rows, self.inputs)
        return self.weight_values * self.value_bytes

    @property
    def value_bytes(self) -> int:
        """Of each value as it is multiplied."""
        return 1 if self.fp8 else 2

    @property
    def key(self) -> str:
        """The site's name in tuning tables."""
        epilogue = "gated" if self.gated else "rotated" if self.rotated else "residual" if self.residual else "plain"
        rows = VECTOR_ROWS if self.rows <= VECTOR_ROWS else size_class(self.rows)
        weights = " fp8" * self.fp8 if self.storage == DENSE else f" stored {self.storage}"
        return f"project {rows}x{self.inputs}x{self.outputs} {epilogue}{weights}" + " by row" * self.by_row

    @property
    def similar_keys(self) -> list[str]:
        """The names of this site at other heights whose tilings suit it too, nearest first.

        They are within a factor of two. Models share widths, and the splits that suit a policy's few hundred rows would
        cost a video's gigabytes of partial sums.
        """
        if self.rows <= VECTOR_ROWS and self.storage == DENSE:
            return [replace(self, rows=size_class(self.rows)).key]
        heights = sorted(_MANY_ROWS if self.rows > 128 else (), key=lambda rows: abs(log(rows / self.rows)))
        own = min(size_class(self.rows), _FILLING_ROWS)
        return [replace(self, rows=rows).key for rows in heights if own / 2 <= min(rows, _FILLING_ROWS) <= own * 2]

    @property
    def without_lengths(self) -> "ProjectSite":
        return replace(self, rows=0)

    def __str__(self) -> str:
        return f"{self.rows} x {self.inputs} -> {self.outputs}"

    def example(self, device: str, dtype: torch.dtype) -> Example:
        randn = normal(device)
        with torch.device(device), torch.no_grad():
            norm = None if self.norm is None else Norm(self.norm, self.inputs)
            options: dict[str, Any] = {name: getattr(self, name) for name in ("bias", "activation", "gated", "rotated")}
            if self.rotated and self.head_norm:
                options["head_norm"] = HeadNorm(self.head_norm, self.rotated, offset=self.head_offset)
            if self.wide_norm:
                options["wide_norm"] = WideNorm(*self.wide_norm)
            op = Project(self.inputs, self.outputs, norm=norm, **options).requires_grad_(False).to(dtype)
            for parameter in op.parameters():
                randn(parameter.shape, out=parameter).mul_(self.inputs**-0.5 if parameter.ndim == 2 else 0.5)
            keywords: dict[str, Any] = {}
            groups = next((n for n in range(2, self.rows) if self.rows % n == 0), self.rows) if self.grouped else 1
            if self.modulated:
                keywords["modulation"] = Modulation(*(randn(1, groups, 2 * self.inputs) / 2).chunk(2, -1))
            if self.rotated:
                turned = self.rotated.size - 2 * self.unturned
                keywords["rotation"] = rotation_at(torch.arange(self.rows)[None] + 3, turned, 10_000)
            if self.residual:
                keywords["residual"] = randn(1, self.rows, self.outputs, dtype=dtype)
            if self.gate:
                keywords["gate"] = randn(1, groups, self.outputs)
            if self.by_row:
                op = RowFp8Project(op)
            elif self.fp8:
                op = Fp8Project(op, 4 + 12 * normal("cpu")(self.inputs).abs())
            if self.storage != DENSE:
                op = PackedProject(op, self.storage, dtype)
                randomise(op.matrix, randn)
            align_weight(op)
            return op, (randn(1, self.rows, self.inputs, dtype=dtype) + 0.25,), keywords
