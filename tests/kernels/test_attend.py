from dataclasses import replace

import pytest
import torch

from instanter.kernels.attend.general import TritonAttend
from instanter.kernels.attend.step import FixedAttend
from instanter.kernels.sites import AttendSite
from instanter.ops import CAUSAL
from tests.device import GPU, assert_as_accurate_as_plain, assert_quantises_for_its_reader, example, synchronise, target

SITES = {
    "heads of 72": AttendSite(2, 70, 2, 2, 72),
    "heads of 4": AttendSite(1, 33, 3, 3, 4),
    "padded, grouped": AttendSite(2, 45, 4, 2, 32, padded=True),
    "context": AttendSite(3, 10, 8, 1, 16, slots=150),
    "leading token": AttendSite(1, 11, 8, 1, 32, slots=40, leading=1),
    "everything": AttendSite(2, 40, 4, 2, 48, slots=70, padded=True, leading=2),
    "causal": AttendSite(2, 70, 4, 2, 16, causal=CAUSAL),
    "causal ending": AttendSite(2, 45, 4, 1, 16, padded=True, causal=3),
    "causal after a context": AttendSite(1, 9, 2, 1, 16, slots=40, causal=CAUSAL, fixed=True),
    "a chunk after a context": AttendSite(2, 150, 2, 1, 16, slots=50, padded=True, causal=CAUSAL),
    "causal ending after a context": AttendSite(2, 45, 4, 1, 16, slots=50, padded=True, causal=20),
    "context alone": AttendSite(2, 41, 2, 2, 48, slots=70, fixed=True, own=False),
}
TILE = {"rows": 32, "keys": 32, "tiles": 0, "stages": 2, "warps": 4, "tma": 0, "admits": 0}
TILINGS = {"default": None, "whole": TILE, "split": TILE | {"tiles": 1, "stages": 1}, "long split": TILE | {"tiles": 2}}


def poison_padding(k, v, lengths):
    for sample, length in enumerate(lengths.tolist()):
        k[sample, length:] = v[sample, length:] = float("nan")


def assert_matches_whatever_the_padding_holds(site, implementation, tiling):
    assert implementation.declines(site, target()) is None
    tiling = tiling or implementation.default(site, target())
    torch.manual_seed(0)
    op, args, keywords = example(site)
    torch.manual_seed(0)
    _, (q, *own), poisoned = example(site)
    assert AttendSite.of(op, *args, **keywords) == site
    if site.padded:
        poison_padding(*own, poisoned["lengths"])
    if site.slots:
        poison_padding(*poisoned["context"])
    synchronise()
    assert_as_accurate_as_plain(implementation.run(target(), tiling, op, q, *own, **poisoned), op, args, keywords)


@pytest.mark.parametrize("tiling", TILINGS)
@pytest.mark.parametrize("name", SITES)
def test_flash(name, tiling):
    assert_matches_whatever_the_padding_holds(SITES[name], TritonAttend(), TILINGS[tiling])


@pytest.mark.gpu
def test_one_tile_with_a_tail_which_compiles_wrongly_unless_pipelined():
    tiling = TILE | {"rows": 64, "keys": 128, "tiles": 1, "stages": 1}
    assert_matches_whatever_the_padding_holds(AttendSite(1, 256, 16, 16, 72), TritonAttend(), tiling)


@pytest.mark.parametrize("tiles", [0, 2])
@pytest.mark.parametrize(
    "site",
    [
        AttendSite(3, 131, 4, 2, 64, padded=True),
        AttendSite(2, 96, 2, 1, 128, leading=3),
        AttendSite(2, 140, 2, 1, 64, padded=True, causal=70),
    ],
    ids=str,
)
def test_flash_with_tma(site, tiles):
    assert_matches_whatever_the_padding_holds(site, TritonAttend(), TILE | {"rows": 64, "tiles": tiles, "tma": 1})


@pytest.mark.parametrize("tiling", [None, {"keys": 32, "columns": 16, "admits": 1}], ids=["default", "narrow"])
@pytest.mark.parametrize(
    "site", [SITES["context"], SITES["leading token"], AttendSite(2, 37, 4, 2, 64, slots=70, leading=2)], ids=str
)
def test_step_attention(site, tiling):
    assert_matches_whatever_the_padding_holds(replace(site, fixed=True), FixedAttend(), tiling)


@pytest.mark.parametrize("size", [128, 256] if GPU else [16])
def test_a_token_after_a_long_context(size):
    site = AttendSite(1, 1, 8, 2, size, slots=12_288 if GPU else 2048, fixed=True)
    assert TritonAttend().default(site, target())["tiles"] > 0
    assert_matches_whatever_the_padding_holds(site, TritonAttend(), None)


def test_only_a_fixed_context_is_read_early():
    op, args, keywords = example(replace(SITES["context"], fixed=True))
    strided = type(keywords["context"])(*(part.repeat_interleave(2, -1)[..., ::2] for part in keywords["context"]))
    changed = keywords["context"]._replace(keys=keywords["context"].keys)
    for site in (SITES["context"], *(AttendSite.of(op, *args, context=each) for each in (strided, changed))):
        assert "no fixed context" in FixedAttend().declines(site, target())


@pytest.mark.parametrize("tiling", ["whole", "split"])
@pytest.mark.parametrize("name", ["heads of 72", "everything"])
def test_the_result_is_quantised_by_the_kernel_that_makes_it(name, tiling):
    op, args, keywords = example(SITES[name])
    assert_quantises_for_its_reader(TritonAttend().run(target(), TILINGS[tiling], op, *args, **keywords))


def test_heads_first_layout_and_sharp_scores():
    op, args, _ = example(SITES["heads of 72"])
    args = tuple((6 * x).transpose(1, 2).contiguous().transpose(1, 2) for x in args)
    assert_as_accurate_as_plain(TritonAttend().run(target(), TILINGS["split"], op, *args), op, args, {})


def test_lengths_that_the_batch_shares():
    op, args, keywords = example(replace(SITES["everything"], fixed=True))
    context = keywords["context"]
    shared = {
        "lengths": keywords["lengths"][:1].expand(2),
        "context": type(context)(*context[:2], context.lengths[:1].expand(2)),
    }
    assert not AttendSite.of(op, *args, **shared).fixed
    assert_as_accurate_as_plain(TritonAttend().run(target(), TILE, op, *args, **shared), op, args, shared)
