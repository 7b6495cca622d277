import os
import shutil

import pytest
import tensorstore as ts
import torch

from instanter.checkpoints import orbax
from instanter.checkpoints.orbax import Orbax
from instanter.errors import CheckpointError
from tests.weights import LFS_POINTER, ORBAX, assert_same, copy, edit_json, read_orbax, write_orbax

TENSORS = {"attention/value/kernel": torch.randn(3, 40, 7), "bias": torch.randn(9).bfloat16(), "zero": torch.zeros(4)}


@pytest.mark.parametrize("zarr3", [False, True])
@pytest.mark.parametrize("ocdbt", [False, True])
@pytest.mark.parametrize(("value", "split"), [(False, True), (True, False)])
def test_every_storage_format_gives_the_same_arrays(tmp_path, zarr3, ocdbt, value, split):
    write_orbax(tmp_path / "params", TENSORS, zarr3=zarr3, ocdbt=ocdbt, value=value, split=split)
    assert_same(read_orbax(tmp_path), TENSORS)


def test_an_array_is_read_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(orbax, "_PIECE", 2 * 40 * 7 * 4)
    name = "attention/value/kernel"
    groups = Orbax(write_orbax(tmp_path / "params", TENSORS)).read([[name]])
    array = next(groups)[name]
    assert_same(array.whole("cpu"), TENSORS[name])
    assert_same(list(array.rows([2, 0], "cpu")), [TENSORS[name][2], TENSORS[name][0]])


@pytest.mark.parametrize("zarr3", [False, True])
@pytest.mark.parametrize("ocdbt", [False, True])
def test_a_lost_chunk_is_not_read_as_zeros(tmp_path, zarr3, ocdbt):
    folder = write_orbax(tmp_path / "params", TENSORS, zarr3=zarr3, ocdbt=ocdbt, split=True)
    store = ts.KvStore.open({"driver": "ocdbt", "base": f"file://{folder}/"} if ocdbt else f"file://{folder}/").result()
    del store["params.bias.value/c/1" if zarr3 else "params.bias.value/1"]
    with pytest.raises(CheckpointError, match=r"bias in .* is missing"):
        read_orbax(tmp_path)


def test_zeros_that_the_writer_left_out_are_zeros(tmp_path):
    folder = write_orbax(tmp_path / "params", TENSORS, zarr3=True)
    del ts.KvStore.open({"driver": "ocdbt", "base": f"file://{folder}/"}).result()["params.zero.value/c/0"]
    edit_json(folder / "_METADATA", {"store_array_data_equal_to_fill_value": False})
    assert_same(read_orbax(tmp_path), TENSORS)


@pytest.mark.parametrize("zarr3", [False, True])
@pytest.mark.parametrize(("cut", "message"), [(True, r"kernel in .* truncated"), (False, "LFS pointer")])
def test_a_damaged_chunk_file_is_refused(tmp_path, zarr3, cut, message):
    folder = write_orbax(tmp_path / "params", TENSORS, zarr3=zarr3, ocdbt=False)
    chunk = folder / "params.attention.value.kernel.value" / ("c/0/0/0" if zarr3 else "0.0.0")
    chunk.write_bytes(chunk.read_bytes()[:-10] if cut else LFS_POINTER)
    with pytest.raises(CheckpointError, match=message):
        read_orbax(tmp_path)


@pytest.mark.parametrize("pattern", ["_METADATA", "manifest.ocdbt", "d/*", "ocdbt.process_0/d/*"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]), "is (truncated|not valid JSON)"),
        (lambda path: path.write_bytes(LFS_POINTER), "is a Git LFS pointer"),
    ],
)
def test_a_damaged_file_is_named_on_opening(tmp_path, pattern, damage, message):
    folder = copy(ORBAX, tmp_path) / "params"
    damage(path := max(folder.glob(pattern), key=lambda path: path.stat().st_size))
    with pytest.raises(CheckpointError, match=f"{path.name} {message}"):
        Orbax(folder)


def test_a_folder_of_links_is_read(tmp_path):
    """The Hugging Face cache keeps each file as a link."""
    shutil.copytree(ORBAX.absolute(), tmp_path / "a b%20", copy_function=os.symlink)
    assert_same(read_orbax(tmp_path / "a b%20"), read_orbax(ORBAX))
