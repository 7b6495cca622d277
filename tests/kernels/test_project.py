from dataclasses import replace

import pytest
import torch

from instanter.kernels.project_cublas import CublasProject
from instanter.kernels.project_triton import TritonProject
from instanter.kernels.selection import choose
from instanter.kernels.sites import ProjectSite
from instanter.ops import Deferred, Modulation, RotatedHeads, settle
from tests.device import DEVICE, DTYPE, assert_as_accurate_as_plain, relative_error, target

SITES = {
    "bare": ProjectSite(1, 32, 48),
    "ragged": ProjectSite(37, 588, 50, bias=True),
    "layer norm, gelu": ProjectSite(70, 72, 136, bias=True, norm="layer", activation="gelu_tanh"),
    "silu": ProjectSite(10, 128, 64, bias=True, activation="silu"),
    "gemma norm, gated": ProjectSite(19, 64, 88, norm="gemma", activation="gelu_tanh", gated=True),
    "biased gated silu": ProjectSite(16, 64, 32, bias=True, activation="silu", gated=True),
    "modulated, rotated": ProjectSite(10, 64, 160, norm="unit", modulated=True, rotated=RotatedHeads(9, 16)),
    "odd heads": ProjectSite(5, 40, 72, bias=True, rotated=RotatedHeads(2, 24)),
    "biased residual": ProjectSite(33, 1100, 40, bias=True, residual=True),
    "gated residual": ProjectSite(10, 512, 64, residual=True, gate=True),
}
TILE = {"rows": 16, "columns": 32, "depth": 128, "splits": 4, "stages": 0, "warps": 4}
FORMS = {
    "cublas": (CublasProject(), {}),
    "default": (TritonProject(), None),
    "resident": (TritonProject(), TILE),
    "pipelined": (TritonProject(), TILE | {"rows": 64, "depth": 32, "splits": 3, "stages": 3}),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", SITES)
def test_matches_the_op(name, form):
    site, (implementation, tiling) = SITES[name], FORMS[form]
    op, args, keywords = site.example(DEVICE, DTYPE)
    assert ProjectSite.of(op, *args, **keywords) == site
    tiling = implementation.default(site, target()) if tiling is None else tiling
    assert_as_accurate_as_plain(implementation.run(target(), tiling, op, *args, **keywords), op, args, keywords)


@pytest.mark.parametrize("reader", ["layer norm, gelu", "modulated, rotated", "silu"])
def test_the_next_op_forms_a_deferred_sum_once(reader):
    second = SITES[reader]
    first = replace(SITES["gated residual"], rows=second.rows, outputs=second.inputs)
    writer, args, keywords = first.example(DEVICE, DTYPE)
    op, _, reader_keywords = second.example(DEVICE, DTYPE)
    residual = keywords["residual"].clone()

    stream = TritonProject().run(target(), TILE, writer, *args, **keywords)
    assert isinstance(stream, Deferred)
    result = TritonProject().run(target(), TILE, op, stream, **reader_keywords)

    assert_as_accurate_as_plain(stream, writer, args, keywords)
    assert_as_accurate_as_plain(result, op, (settle(stream),), reader_keywords)
    assert torch.equal(keywords["residual"], residual)


def test_strided_input_and_a_broadcast_residual():
    op, (x,), keywords = SITES["biased residual"].example(DEVICE, DTYPE)
    x = torch.cat([x, -x]).repeat_interleave(2, -1)[..., ::2]
    keywords["residual"] = keywords["residual"].expand(2, -1, -1)
    assert_as_accurate_as_plain(TritonProject().run(target(), TILE, op, x, **keywords), op, (x,), keywords)


def test_large_values_saturate_the_activation():
    op, (x,), _ = SITES["silu"].example(DEVICE, DTYPE)
    assert relative_error(TritonProject().run(target(), TILE, op, 300 * x), op(300 * x)) < 1e-2


def test_a_modulation_for_each_sample_is_declined_with_the_reason():
    op, (x,), keywords = SITES["modulated, rotated"].example(DEVICE, DTYPE)
    keywords["modulation"] = Modulation(*(each.repeat(2, 1, 1) for each in keywords["modulation"]))
    choice = choose(ProjectSite.of(op, x.repeat(2, 1, 1), **keywords), target(), {})
    assert choice.implementation is None
    assert "differs within the batch" in choice.declined["triton matmul"]
