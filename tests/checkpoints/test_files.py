import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from instanter.checkpoints.files import read_arrays, read_json, read_object
from instanter.errors import CheckpointError
from tests.weights import LFS_POINTER


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_json_as_any_editor_saves_it(tmp_path, encoding):
    (path := tmp_path / "a.json").write_bytes('{\r\n"robot": ["bräu", 1]\r\n}\r\n'.encode(encoding))
    assert read_json(path) == {"robot": ["bräu", 1]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "is missing"),
        (LFS_POINTER, "LFS pointer"),
        (b"", "not valid JSON"),
        (b'{"a": 1,\n', "not valid JSON.*line 2"),
        (b'{"a": "\xe4"}', "not valid JSON"),
        (b'{"a": {"b": 1, "c": 1, "b": 2}}', "duplicate key, 'b'"),
        (b"[1]", "should hold a JSON object"),
    ],
)
def test_bad_json_is_named(tmp_path, data, message):
    if data is not None:
        (tmp_path / "a.json").write_bytes(data)
    with pytest.raises(CheckpointError, match=f"a.json.*{message}"):
        read_object(tmp_path / "a.json")


def test_arrays_keep_their_values(tmp_path):
    tensors = {
        "brain": torch.randn(3, 5).bfloat16(),
        "half": torch.randn(3).half(),
        "double": torch.randn(2).double(),
        "count": torch.tensor(2**40),
        "mask": torch.tensor([True, False]),
        "empty": torch.empty(0, 2),
    }
    save_file(tensors, tmp_path / "a.safetensors")
    arrays = read_arrays(tmp_path / "a.safetensors")
    assert arrays.keys() == tensors.keys()
    for name, tensor in (tensors | {"brain": tensors["brain"].float()}).items():
        np.testing.assert_array_equal(arrays[name], tensor.numpy(), strict=True)


def with_header(header):
    text = json.dumps(header).encode()
    return lambda data: len(text).to_bytes(8, "little") + text + bytes(8)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:5], "truncated"),
        (lambda data: data[:20], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data + b"more", "damaged"),
        (lambda data: bytes(len(data)), "not a safetensors file"),
        (lambda data: LFS_POINTER, "LFS pointer"),
        (lambda data: b"<!DOCTYPE html><html>", "not a safetensors file"),
        (lambda data: b"PK\x03\x04" + bytes(40), "pickle"),
        (with_header({"a": 1}), "damaged"),
        (with_header({"a": {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}}), "damaged"),
        (with_header({"a": {"dtype": "F8_E4M3", "shape": [8], "data_offsets": [0, 8]}}), "float8"),
    ],
)
def test_damaged_safetensors_are_named(tmp_path, damage, message):
    save_file({"a": torch.ones(9)}, path := tmp_path / "a.safetensors")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CheckpointError, match=f"a.safetensors.*{message}"):
        read_arrays(path)
