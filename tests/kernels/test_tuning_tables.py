import json
from dataclasses import replace

import pytest
import torch

from instanter import HardwareError
from instanter.kernels.selection import choose
from instanter.kernels.sites import ProjectSite
from instanter.kernels.target import Target
from instanter.kernels.tuning_tables import SHIPPED, read_tables, table_for, user_path, write_tables

SITE = ProjectSite(500, 64, 64)
TILING = {
    "rows": 16,
    "columns": 32,
    "depth": 64,
    "splits": 1,
    "stages": 2,
    "warps": 4,
    "swapped": 0,
    "admits": 0,
    "fetch": 4,
    "bulk": 0,
}
ENTRY = ("triton matmul", TILING)


@pytest.fixture
def own(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA H100 (PCIe)")
    assert user_path("sm90") == tmp_path / "instanter/tuning/NVIDIA-H100-PCIe.json"
    return user_path("sm90")


def chosen(site, table):
    choice = choose(site, Target.of("sm90"), table)
    return choice.implementation.name, choice.tiling


def test_an_entry_serves_its_own_height_and_the_nearest_untuned_ones():
    taller = ("triton matmul", TILING | {"rows": 128})
    table = {SITE.key: ENTRY, replace(SITE, rows=4096).key: taller}
    assert [chosen(replace(SITE, rows=rows), table) for rows in (512, 130, 1000, 3000)] == [ENTRY] * 3 + [taller]
    assert chosen(SITE, {}) == ("cublas", {})
    assert all(chosen(other, table) != ENTRY for other in (replace(SITE, rows=64), replace(SITE, fp8=True)))


@pytest.mark.parametrize(
    ("tuned", "rows", "serves"),
    [(384, 768, True), (384, 769, False), (384, 27_280, False), (2048, 512, False), (4096, 27_280, True)],
)
def test_an_entry_does_not_reach_another_models_far_taller_or_shorter_product(tuned, rows, serves):
    assert (chosen(replace(SITE, rows=rows), {replace(SITE, rows=tuned).key: ENTRY}) == ENTRY) == serves


def test_only_a_decoding_model_takes_the_matrix_vector_product_whatever_the_table_says():
    site, target = replace(SITE, rows=1), Target.of("sm90")
    default = choose(site, target, {site.key: ENTRY}, decoding=True)
    entry = (default.implementation.name, default.tiling | {"ahead": 3})
    assert entry[0] == "triton gemv"
    assert choose(site, target, {site.key: entry}, decoding=True).tiling == entry[1]
    assert chosen(site, {site.key: entry, replace(site, rows=16).key: ENTRY}) == ENTRY


def test_the_users_entries_lie_over_the_shipped_ones_on_that_gpu_only(own):
    shipped = read_tables(SHIPPED / "sm90.json")
    assert table_for("sm90", "bf16") == shipped["bf16"]
    known = next(key for key in shipped["bf16"] if key.startswith("project"))
    write_tables(own, {"bf16": {known: ENTRY}, "fp8": {SITE.key: ENTRY}})
    assert table_for("sm90", "bf16") == shipped["bf16"] | {known: ENTRY}
    assert table_for("sm90", "fp8") == shipped["bf16"] | {known: ENTRY} | shipped["fp8"] | {SITE.key: ENTRY}
    assert table_for("rtx_sm89", "fp8") == {}


def stored(entry=ENTRY, version=1):
    return json.dumps({"version": version, "bf16": {SITE.key: entry}, "fp8": {}})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (stored()[:-20], "line 1"),
        ("[]", 'expected "version"'),
        (stored(version=2), "format version 1, found 2"),
        (stored(["triton matmul"]), "a name and a tiling"),
        (stored(["fastest", {}]), "unknown implementation 'fastest'"),
        (stored(["triton matmul", {"rows": 16}]), "should give rows, columns"),
        (stored(["triton matmul", TILING | {"splits": 0}]), "cannot have splits 0"),
    ],
)
def test_a_damaged_table_is_refused_by_name(own, text, message):
    own.parent.mkdir(parents=True)
    own.write_text(text)
    with pytest.raises(HardwareError, match=f"{own.name} is not a usable tuning table.*{message}.*Delete it"):
        table_for("sm90", "bf16")


def test_a_table_saved_by_a_windows_editor_opens(own):
    own.parent.mkdir(parents=True)
    own.write_bytes(b"\xef\xbb\xbf" + stored().replace(", ", ",\r\n").encode())
    assert table_for("sm90", "bf16")[SITE.key] == ENTRY


def test_a_cache_that_cannot_be_written_is_named(own):
    own.parents[1].write_text("a file in the folder's place")
    with pytest.raises(HardwareError, match="cannot write the tuning table"):
        write_tables(own, read_tables(own))
