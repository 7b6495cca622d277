"""Our framing against the websockets library's."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from websockets.frames import CloseCode, Frame, Opcode
from websockets.protocol import Protocol, Side

from instanter.client.frames import FrameError, FrameReader, clear_frame, client_frame, server_frame

LENGTHS = st.sampled_from([0, 1, 3, 125, 126, 65_535, 65_536, 131_073, 300_001])


def noise(length):
    return np.random.default_rng(length).bytes(length)


def read(reader, data, step=1 << 20):
    frames = []
    while data:
        room = reader.room()
        count = min(len(room), len(data), step)
        room[:count], data = data[:count], data[count:]
        reader.filled(count)
        frames += iter(reader.take, None)
    return [frame for frame in frames if frame[0] is not Opcode.CONT]


@settings(max_examples=40, deadline=None, database=None, derandomize=True)
@given(st.lists(LENGTHS, max_size=4))
def test_the_library_reads_what_either_end_writes(lengths):
    parts = [noise(length) for length in lengths]
    whole = b"".join(parts)
    written = [
        (Side.SERVER, b"".join(client_frame(Opcode.BINARY, parts))),
        (Side.SERVER, b"".join(clear_frame(Opcode.BINARY, parts))),
        (Side.CLIENT, server_frame(Opcode.BINARY, whole)),
    ]
    for side, data in written:
        peer = Protocol(side, max_size=None)
        peer.receive_data(data)
        assert [(frame.opcode, frame.data) for frame in peer.events_received()] == [(Opcode.BINARY, whole)]


@settings(max_examples=60, deadline=None, database=None, derandomize=True)
@given(st.lists(st.lists(LENGTHS, min_size=1, max_size=3), max_size=3), st.booleans(), st.integers(5_000, 200_000))
def test_fragments_with_pings_between_them_are_read_however_they_arrive(messages, masked, step):
    frames, expected = [], []
    for lengths in messages:
        for index, length in enumerate(lengths):
            fragment = Frame(Opcode.CONT if index else Opcode.BINARY, noise(length), fin=index == len(lengths) - 1)
            frames += [Frame(Opcode.PING, b"hi"), fragment]
        expected += [(Opcode.PING, b"hi")] * len(lengths) + [(Opcode.BINARY, b"".join(map(noise, lengths)))]
    data = b"".join(frame.serialize(mask=masked) for frame in frames)
    assert read(FrameReader(1 << 20, masked=masked), data, step) == expected


def test_a_byte_at_a_time():
    data = Frame(Opcode.TEXT, noise(300)).serialize(mask=True) * 2
    assert read(FrameReader(300, masked=True), data, step=1) == [(Opcode.TEXT, noise(300))] * 2


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (b"\x82\x80mask", CloseCode.PROTOCOL_ERROR),
        (b"\xc2\x00", CloseCode.PROTOCOL_ERROR),
        (b"\x83\x00", CloseCode.PROTOCOL_ERROR),
        (b"\x80\x00", CloseCode.PROTOCOL_ERROR),
        (b"\x02\x00\x82\x00", CloseCode.PROTOCOL_ERROR),
        (b"\x09\x00", CloseCode.PROTOCOL_ERROR),
        (b"\x89\x7e", CloseCode.PROTOCOL_ERROR),
        (b"\x82\x7f" + b"\xff" * 8, CloseCode.MESSAGE_TOO_BIG),
        (b"\x02\x06abcdef\x80\x06", CloseCode.MESSAGE_TOO_BIG),
    ],
    ids=["masked", "compressed", "unknown", "stray", "interrupted", "split ping", "long ping", "huge", "too long"],
)
def test_what_the_standard_forbids_is_refused(data, code):
    with pytest.raises(FrameError) as refusal:
        read(FrameReader(10, masked=False), data)
    assert refusal.value.code == code


def test_the_room_for_a_huge_message_is_given_back():
    reader = FrameReader(1 << 30, masked=False)
    read(reader, server_frame(Opcode.BINARY, bytes(9 << 20)))
    assert len(reader.room()) < 1 << 20
