"""How a message goes out, to this machine and to another."""

import socket
import time
from contextlib import closing, suppress

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.uri import parse_uri

from instanter.client import connection
from tests.client.test_remote import serving


def echo(link):
    with suppress(ConnectionClosed):
        for message in link:
            link.send(message)


@pytest.mark.parametrize(("peer", "masked"), [("127.0.0.1", False), ("::1", False), ("192.0.2.1", True)])
@pytest.mark.parametrize(
    "lengths", [[5], [70_000, 0, 3, 12_000_001, 9], [7] * 2000], ids=["short", "past the buffers", "many parts"]
)
def test_a_message_arrives_whole_and_is_masked_if_it_leaves_the_machine(monkeypatch, peer, masked, lengths):
    frames, client_frame = [], connection.client_frame
    monkeypatch.setattr(connection, "client_frame", lambda *given: frames.append(given) or client_frame(*given))
    monkeypatch.setattr(socket.socket, "getpeername", lambda _: (peer, 1))  # Only the name: it is still loopback.
    parts, deadline = [np.random.default_rng(length).bytes(length) for length in lengths], time.monotonic() + 60
    with serving(echo, max_size=None) as url, closing(connection.Connection(parse_uri(url), None, deadline)) as link:
        link.send(parts, deadline)
        assert link.receive(deadline) == b"".join(parts)
        assert bool(frames) == masked
