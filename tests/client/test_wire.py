import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpi_client import msgpack_numpy as openpi

from instanter import InputError
from instanter.client.wire import pack, pack_parts, unpack

BLOCK = np.arange(24).reshape(2, 3, 4)
VALUES = [
    *(BLOCK.astype(dtype) for dtype in ("u1", "<i8", "<f2", ">f4", "<f8", "?")),
    BLOCK.transpose(2, 0, 1),
    BLOCK[..., ::-2],
    np.arange(6)[::2],
    np.zeros((0, 3)),
    np.asarray(1.5),
    np.asarray("fold it"),
    np.float32(0.1),
    np.int16(-3),
    np.True_,
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: f"{value.dtype}{value.shape}")
def test_the_bytes_are_openpis_and_come_back_unchanged(value):
    data = pack({"key": [value]})
    assert data == openpi.packb({"key": [value]})
    (back,) = unpack(data)["key"]
    assert type(back) is type(value)
    np.testing.assert_array_equal(back, value, strict=True)


def test_an_array_is_a_view():
    flags = unpack(pack(BLOCK)).flags
    assert not flags.owndata and not flags.writeable


def array(dtype="<f4", shape=(2,), data=bytes(8)):
    return msgpack.packb({b"__ndarray__": True, b"dtype": dtype, b"shape": shape, b"data": data})


def scalar(dtype, data):
    return msgpack.packb({b"__npgeneric__": True, b"dtype": dtype, b"data": data})


@pytest.mark.parametrize(
    ("data", "error"),
    [
        *((array(dtype, (1,)), "found the dtype") for dtype in ("|O", "|V8", "<c8", "f4,f4", "<M8[s]", None)),
        (array(data=bytes(7)), "expected 8 bytes"),
        (array(data=bytes(12)), "expected 8 bytes"),
        (array(data="12345678"), "found str"),
        (array(shape=(-1,)), "a list of sizes"),
        (array(shape=(0, 2**63), data=b""), "cannot be read"),
        (scalar("|u1", 300), "a scalar of uint8"),
        (scalar("<i4", 1.5), "a scalar of int32"),
        (scalar("|S1", 10**9), "a scalar of"),
        (msgpack.packb({b"nd": True, b"type": "<f4"}), "msgpack-numpy"),
        (msgpack.packb(msgpack.ExtType(5, b"x")), "extension of type 5"),
        (msgpack.packb([[[]] * 1000] * 1000), "send arrays, not lists"),
        (b"\x91" * 5000, "cannot be read"),
        (array()[:-1], "cannot be read"),
        (array() + b"\x00", "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read(data, error):
    with pytest.raises(InputError, match=error):
        unpack(data)


@given(st.integers(0, len(array()) - 1), st.integers(0, 255))
def test_a_damaged_message_raises_only_input_error(place, byte):
    data = bytearray(array())
    data[place] = byte
    try:
        value = unpack(bytes(data))
    except InputError:
        return
    assert not isinstance(value, np.ndarray) or value.nbytes == 8


@pytest.mark.parametrize(
    "value", [np.array([None]), np.ones(2, complex), np.ma.masked_all(2), {1, 2}, 2**70], ids=range(5)
)
def test_what_cannot_be_sent(value):
    with pytest.raises(InputError):
        pack(value)


def test_large_arrays_are_sent_from_where_they_lie():
    frame = np.random.default_rng(0).integers(0, 256, (201, 203, 3), np.uint8)
    message = {"a": frame, "state": np.ones(3), "b": [frame[::-1], "end"]}
    parts = pack_parts(message)
    assert np.shares_memory(np.asarray(parts[1]), frame)
    assert b"".join(parts) == openpi.packb(message)
