"""A socket's life: the contract, errors, limits, and peers that stall or vanish."""

import socket

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from websockets.client import ClientProtocol
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect
from websockets.uri import parse_uri

import instanter
from instanter.client.wire import pack, unpack
from instanter.serve import Settings, running
from instanter.serve.server import Server
from tests.golden import ROOT, calls, load_options
from tests.serve.fakes import PATIENCE, enqueue, hold, http, json_request, metric, request, until


def test_the_contract_comes_first(serve, join):
    url = serve(max_queue=5, max_batch=2)
    contract = join(url + "/any/path").contract
    assert (contract["protocol"], contract["fingerprint"], contract["spec"]["cameras"]) == (1, "weights-0", ["front"])
    assert contract["limits"] == {"max_batch": 2, "max_connections": 64, "max_queue": 5, "max_message_bytes": 32e6}
    assert http("GET", url, "/spec").json() == contract


def test_errors_are_text_and_the_connection_survives(serve, join):
    robot = join(url := serve())
    for message, start in [
        (b"\xc1", "bad request: the message cannot be read"),
        ('{"prompt": "go"}', "bad request: expected a binary frame"),
        ([1, 2], "bad request: expected a map"),
        (request(state=[1]), "bad request: expected a state"),
        (request("nan"), "server error: the actions came out as NaN"),
        (request("bug"), "server error: the request could not be handled"),
    ]:
        reply = robot.ask(message)
        assert reply.startswith(start) and "private" not in reply and "Traceback" not in reply
        assert robot.ask(request(value=7))["actions"].tolist() == [[7, 0]] * 3
    counts = [metric(url, "requests_total", outcome=outcome) for outcome in ("ok", "bad request", "server error")]
    assert counts == [6, 4, 2] and http("GET", url, "/healthz").text == "OK\n"


def test_requests_sent_together_are_answered_in_order(serve, join):
    robot = join(serve())
    for index in range(6):
        robot.send(request(value=index, id=index, deadline_ms=100 - index) if index != 3 else b"")
    replies = [robot.receive() for _ in range(6)]
    assert replies.pop(3).startswith("bad request")
    assert [(each["id"], each["actions"][0, 0]) for each in replies] == [(index, index) for index in (0, 1, 2, 4, 5)]


def test_a_running_batch_blocks_no_handshake_ping_or_check(policy, serve, join):
    robot = join(url := serve())
    hold(policy, robot)
    assert robot.socket.ping().wait(PATIENCE)
    assert join(url).ask(b"").startswith("bad request")
    assert [http("GET", url, path).status_code for path in ("/healthz", "/readyz", "/metrics")] == [200] * 3
    policy.gate.set()
    assert robot.receive()["actions"].shape == (3, 2)


def test_while_loading_it_is_healthy_but_not_ready_and_robots_wait(policy):
    with Server(Settings(port=0)) as server, connect(server.url) as early:
        assert [http("GET", server.url, path).status_code for path in ("/healthz", "/readyz")] == [200, 503]
        reply = http("POST", server.url, "/infer", json=json_request())
        assert (reply.status_code, reply.json()) == (503, {"error": "not ready: the model is loading"})
        assert metric(server.url, "ready") == 0
        server.service.install(policy)
        assert unpack(early.recv(PATIENCE))["protocol"] == 1
        assert http("GET", server.url, "/readyz").status_code == 200


def test_a_full_queue_refuses_at_once(policy, serve, join):
    url = serve(max_queue=1)
    first, second, third = (join(url) for _ in range(3))
    hold(policy, first)
    enqueue(url, second, request())
    assert third.ask(request()).startswith("busy: 1 requests are waiting")
    policy.gate.set()
    assert "actions" in second.receive() and "actions" in third.ask(request())


def test_a_robot_that_leaves_gives_up_its_place_and_its_request(policy, serve, join):
    url = serve(max_connections=2)
    first, second = join(url), join(url)
    hold(policy, first)
    enqueue(url, second, request("abandoned"))
    with pytest.raises(InvalidStatus, match="503") as refused:
        join(url)
    assert refused.value.response.body.startswith(b"busy: 2 clients")
    second.socket.socket.shutdown(socket.SHUT_RDWR)
    until(lambda: metric(url, "connections") == 1)
    enqueue(url, join(url), request("next"))
    policy.gate.set()
    assert policy.next_batch() == ["next"]


def test_the_size_limit(serve, join):
    robot = join(serve(max_message_mb=0.001), compression=None)
    assert robot.ask(bytes(1001)) == "bad request: the request is over the limit of 0.001 MB"
    assert "actions" in robot.ask(request())
    with pytest.raises(ConnectionClosed, match="1009"):
        robot.ask(bytes(2001))


def test_a_large_request_is_answered(serve, join):
    reply = join(serve()).ask(request(value=3, images={"front": np.zeros((1080, 1920, 3), np.uint8)}))
    assert reply["actions"][0, 0] == 3


def deaf_peer(url, *messages):
    """Connects and sends, and never reads."""
    address = parse_uri(url)
    protocol, peer = ClientProtocol(address), socket.create_connection((address.host, address.port), PATIENCE)
    protocol.send_request(protocol.connect())
    peer.sendall(b"".join(protocol.data_to_send()))
    while not protocol.events_received():
        protocol.receive_data(peer.recv(1))
    for message in messages:
        protocol.send_binary(pack(message))
    peer.sendall(b"".join(protocol.data_to_send()))
    return peer


def test_a_silent_peer_is_dropped_but_not_after_two_minutes(serve):
    assert Settings().silence_s > 120
    with deaf_peer(url := serve(silence_s=0.1)):
        until(lambda: metric(url, "connections") == 0)


def test_a_peer_that_takes_no_replies_delays_nobody(policy, serve, join, monkeypatch):
    run, huge = policy.run, np.zeros(5_000_000, np.float32)
    monkeypatch.setattr(policy, "run", lambda requests: [huge if each[0, 0] else each for each in run(requests)])
    with deaf_peer(url := serve(), *[request("deaf")] * 10):
        assert policy.next_batch() == ["deaf"]
        robot = join(url)
        assert all(robot.ask(request(value=0, id=index))["id"] == index for index in range(20))
        assert list(policy.batches.queue) == [["go"]] * 20


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text(max_size=4)
    | st.binary(max_size=4)
    | st.builds(
        np.ones, st.lists(st.sampled_from([0, 1, 3, 8]), max_size=4), st.sampled_from(["u1", ">f4", "?", "U1", "S1"])
    ),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["previous", "delay", "max_weight", "schedule", "image", b"x"]), inner)
    ),
    max_leaves=4,
)


def test_no_value_of_any_key_is_a_server_error(join, monkeypatch):
    case = ROOT / "pi05-openpi-torch-libero"
    real = instanter.load_model(case / "checkpoint", hardware="cpu", **load_options(case))
    monkeypatch.setattr(real, "run", lambda requests: [np.zeros(1)])
    call, frame = next(calls(case))[0], np.zeros((4, 5, 3), np.uint8)
    native = {"images": dict.fromkeys(call["images"], frame), "state": call["state"], "prompt": "go"}
    own = {"observation/image": frame, "observation/wrist_image": frame, "prompt": "go"}
    keys = [*native, *own, "observation/state", "task", "seed", "noise", "guidance", "deadline_ms", "id", b"id"]
    with running(real) as url:
        robot = join(url)

        @settings(max_examples=300, deadline=None, database=None, suppress_health_check=list(HealthCheck))
        @given(st.sampled_from([native, own]), st.sampled_from(keys), VALUES)
        def check(message, key, value):
            reply = robot.ask(message | {key: value})
            assert reply.startswith("bad request: ") if isinstance(reply, str) else "actions" in reply

        check()
