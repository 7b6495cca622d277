import json

import pytest
import torch
from safetensors.torch import save_file

from instanter.checkpoints.shards import Shards
from instanter.errors import CheckpointError
from tests.weights import assert_same

FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"
TENSORS = {"a": torch.arange(6.0).view(2, 3), "b": torch.arange(3).bfloat16(), "c": torch.tensor(0.5).half()}


def write_index(folder, **homes):
    (folder / INDEX).write_text(json.dumps({"weight_map": {"a": FIRST, "b": SECOND, "c": SECOND} | homes}))


@pytest.fixture
def folder(tmp_path):
    save_file({"a": TENSORS["a"]}, tmp_path / FIRST)
    save_file({"b": TENSORS["b"], "c": TENSORS["c"]}, tmp_path / SECOND)
    write_index(tmp_path)
    return tmp_path


def test_tensors_come_in_the_order_asked(folder):
    assert_same(list(Shards.find(folder).read("cab")), [TENSORS[name] for name in "cab"])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / SECOND).unlink(), f"{SECOND} is missing"),
        (lambda folder: (folder / INDEX).unlink(), f"{INDEX} is missing"),
        (lambda folder: (folder / INDEX).write_text("{}"), "no `weight_map`"),
        (lambda folder: write_index(folder, d=FIRST), "disagree on whether that holds d"),
        (lambda folder: write_index(folder, a=f"../{FIRST}"), "outside its folder"),
        (lambda folder: save_file(TENSORS, folder / FIRST), "disagree on whether that holds b, c"),
        (lambda folder: save_file(TENSORS, folder / "model.safetensors"), "Remove the stale one"),
    ],
)
def test_shards_that_do_not_add_up_are_refused(folder, damage, message):
    damage(folder)
    with pytest.raises(CheckpointError, match=message):
        Shards.find(folder)


def test_a_file_cut_after_opening_is_refused(folder):
    shards = Shards.find(folder)
    (folder / FIRST).write_bytes((folder / FIRST).read_bytes()[:-4])
    with pytest.raises(CheckpointError, match=f"{FIRST} is truncated"):
        list(shards.read("a"))


def test_a_lone_file_may_have_any_name(tmp_path):
    save_file(TENSORS, tmp_path / "policy_preprocessor_step_3_normalizer_processor.safetensors")
    assert Shards.find(tmp_path) is None
    save_file(TENSORS, tmp_path / "towel.safetensors")
    assert Shards.find(tmp_path).path.name == "towel.safetensors"
