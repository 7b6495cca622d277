import pytest
import torch

from instanter.kernels.attend_triton import TritonAttend
from instanter.kernels.sites import AttendSite
from tests.device import DEVICE, DTYPE, assert_as_accurate_as_plain, target

SITES = {
    "heads of 72": AttendSite(2, 70, 2, 2, 72),
    "heads of 4": AttendSite(1, 33, 3, 3, 4),
    "padded, grouped": AttendSite(2, 45, 4, 2, 32, padded=True),
    "context": AttendSite(3, 10, 8, 1, 16, slots=150),
    "leading token": AttendSite(1, 11, 8, 1, 32, slots=40, leading=1),
    "everything": AttendSite(2, 40, 4, 2, 48, slots=70, padded=True, leading=2),
}
TILE = {"rows": 32, "keys": 32, "tiles": 0, "stages": 2, "warps": 4}
TILINGS = {"default": None, "whole": TILE, "split": TILE | {"tiles": 1, "stages": 1}, "long split": TILE | {"tiles": 2}}


def poison_padding(k, v, lengths):
    for sample, length in enumerate(lengths.tolist()):
        k[sample, length:] = v[sample, length:] = float("nan")


@pytest.mark.parametrize("tiling", TILINGS)
@pytest.mark.parametrize("name", SITES)
def test_matches_the_op_whatever_the_padding_holds(name, tiling):
    site, implementation = SITES[name], TritonAttend()
    tiling = TILINGS[tiling] or implementation.default(site, target())
    torch.manual_seed(0)
    op, args, keywords = site.example(DEVICE, DTYPE)
    torch.manual_seed(0)
    _, (q, k, v), poisoned = site.example(DEVICE, DTYPE)
    assert AttendSite.of(op, *args, **keywords) == site
    if site.padded:
        poison_padding(k, v, poisoned["lengths"])
    if site.slots:
        poison_padding(*poisoned["context"])
    assert_as_accurate_as_plain(implementation.run(target(), tiling, op, q, k, v, **poisoned), op, args, keywords)


def test_heads_first_layout_and_sharp_scores():
    op, args, _ = SITES["heads of 72"].example(DEVICE, DTYPE)
    args = tuple((6 * x).transpose(1, 2).contiguous().transpose(1, 2) for x in args)
    assert_as_accurate_as_plain(TritonAttend().run(target(), TILINGS["split"], op, *args), op, args, {})
