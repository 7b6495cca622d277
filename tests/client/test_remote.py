"""`connect` against the real server, and against a scripted one for the faults that the real one does not have."""

import gc
import socket
import threading
import weakref
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

import instanter
from instanter import Guidance, InputError, InstanterError
from instanter.client import Controller, SimulatedClock, UnavailableError
from instanter.client.wire import pack, unpack
from instanter.serve import running
from tests import golden
from tests.client.rig import Ramp, Rig
from tests.serve.fakes import PATIENCE, until

CASE = golden.ROOT / "pi05-lerobot-one-camera"
IMAGES = {"top": np.zeros((4, 4, 3), np.uint8)}
connect = partial(instanter.client.connect, timeout=PATIENCE)


@pytest.fixture(scope="module")
def local():
    return instanter.load_model(CASE / "checkpoint", hardware="cpu", **golden.load_options(CASE))


@pytest.fixture(scope="module")
def url(local):
    with running(local, port=0) as url:
        yield url


@pytest.fixture
def call():
    return next(golden.calls(CASE))


def test_a_served_policy_answers_as_the_local_one(local, url, call):
    arguments, expected = call
    with connect(url) as remote:
        assert (remote.spec, remote.fingerprint) == (local.spec, local.fingerprint)
        actions = remote.predict(**arguments)
        np.testing.assert_allclose(actions, expected, atol=5e-3)
        assert actions.dtype == np.float32 and actions.flags.writeable
        frame = arguments["images"]["front"]
        for change in (
            {"noise": None, "seed": np.int64(3)},
            {"guidance": Guidance(expected[2:] + 5, np.int64(2), 4, "exp", np.float32(5))},
            {"images": {"front": Image.fromarray(frame)}, "state": arguments["state"].tolist()},
            {"images": {"front": frame[::-1].transpose(2, 0, 1)}},
        ):
            np.testing.assert_array_equal(remote.predict(**arguments | change), local.predict(**arguments | change))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": IMAGES}, "expected the cameras"),
        ({"state": [1]}, "state"),
        ({"prompt": object()}, "cannot be sent"),
        ({"guidance": {}}, "expected an instanter.Guidance"),
    ],
)
def test_a_bad_request_is_an_input_error_and_harms_nothing(url, call, change, message):
    with connect(url) as remote:
        with pytest.raises(InputError, match=message):
            remote.predict(**call[0] | change)
        np.testing.assert_allclose(remote.predict(**call[0]), call[1], atol=5e-3)


def test_a_controller_gives_the_same_actions_served_or_not(local, url, call):
    def actions(policy):
        predict, arguments = policy.predict, call[0]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(policy, "predict", lambda *given, **options: predict(*given, seed=0, **options))
            options = {"rate": 50, "hold": "repeat", "prompt": "go", "timeout": 60, "clock": SimulatedClock(0.03)}
            with Controller(policy, lambda: (arguments["images"], arguments["state"]), **options) as controller:
                return [controller.next_action() for _ in range(8)]

    with connect(url) as remote:
        np.testing.assert_array_equal(actions(remote), actions(local))


def test_it_resumes_after_a_restart(local, call):
    with running(local, port=0) as url:
        remote = connect(url)
    with remote:
        with pytest.raises(UnavailableError):
            remote.predict(**call[0])
        for _ in range(2):
            with running(local, port=urlsplit(url).port):
                np.testing.assert_allclose(remote.predict(**call[0]), call[1], atol=5e-3)


def test_a_call_to_a_server_that_is_away_leaves_nothing_for_the_collector(local, call):
    with running(local, port=0) as url:
        remote = connect(url)
    gc.disable()
    try:
        with remote, pytest.raises(UnavailableError):
            remote.predict(**call[0])
        kept = weakref.ref(remote)
        del remote
        assert kept() is None
    finally:
        gc.enable()


def test_a_wrong_key_is_not_retried(local):
    with running(local, port=0, api_key="right") as url:
        for key in (None, "wrong"):
            with pytest.raises(InputError, match="api_key"):
                connect(url, api_key=key, timeout=600)
        with connect(url, api_key="right") as remote:
            assert remote.spec == local.spec


def test_a_request_over_the_servers_limit_is_not_retried(local):
    with running(local, port=0, max_message_mb=0.1) as url, connect(url) as remote:
        frame = np.zeros((2000, 2000, 3), np.uint8)
        with pytest.raises(InputError, match="takes 100000"):
            remote.predict({"front": frame}, "go", np.zeros(9))


def test_proxy_settings_are_ignored(local, url, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for name in ("ws_proxy", "http_proxy", "https_proxy", "all_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with connect(url.replace("ws:", "http:")) as remote:
            assert remote.spec == local.spec


class Script:
    """Serves `Ramp`. Each of `faults` takes over one request, given the connection and the right reply."""

    def __init__(self, *faults):
        self.faults, self.requests, self.connections = list(faults), [], 0
        self.greeting = {"protocol": 1, "spec": asdict(Ramp().spec) | {"new": 1}, "fingerprint": "old"}

    def __call__(self, link):
        self.connections += 1
        with suppress(ConnectionClosed):
            link.send(pack(self.greeting))
            for request in map(unpack, link):
                self.requests.append(request)
                reply = {
                    "id": request["id"],
                    "actions": Ramp().predict({}, None, request["state"]),
                    "fingerprint": "new",
                }
                self.faults.pop(0)(link, reply) if self.faults else link.send(pack(reply))


@contextmanager
def serving(script, **options):
    with serve(script, "127.0.0.1", 0, **options) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"


def first(remote, state, **options):
    return remote.predict(IMAGES, "up", [state, state], **options)[0, 0]


def test_a_late_reply_is_never_taken_for_the_next():
    arrived, given_up, sent = threading.Event(), threading.Event(), threading.Event()

    def late(link, reply):
        arrived.set()
        given_up.wait()
        with suppress(ConnectionClosed):
            link.send(pack(reply))
        sent.set()

    # On a busy machine a call may time out before it is sent, or arrive after the next one was made.
    with serving(Script(*[late] * 1000)) as url, connect(url) as remote:
        while not arrived.wait(0.1):
            with pytest.raises(UnavailableError, match=r"no answer within 0\.05 s"):
                first(remote, 10, timeout=0.05)
        given_up.set()
        sent.wait()
        assert first(remote, 20) == 21


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda link, reply: link.send("busy: the queue is full"), UnavailableError, "the queue is full"),
        (lambda link, reply: link.send("not ready: warming"), UnavailableError, "warming"),
        (lambda link, reply: link.send("server error: oops"), UnavailableError, "oops"),
        (lambda link, reply: link.send("bad request: no"), InputError, "^no$"),
        (lambda link, reply: link.send("Traceback"), InstanterError, "Traceback"),
        (lambda link, reply: link.close(), UnavailableError, "closed"),
        (lambda link, reply: link.close(1009), InputError, "larger than the server accepts"),
        (lambda link, reply: link.send(pack(reply | {"id": 0})), UnavailableError, "answered request 0, not 1"),
        (lambda link, reply: link.send(pack(reply | {"actions": np.ones((30, 1))})), InstanterError, r"\[30, 2\]"),
        (lambda link, reply: link.send(pack(reply | {"actions": reply["actions"] * np.nan})), InstanterError, "NaN"),
        (lambda link, reply: link.send(pack(reply)[:-3]), InstanterError, "cannot be read"),
    ],
)
def test_each_fault_has_its_error_and_the_next_call_works(fault, error, message):
    with serving(Script(fault)) as url, connect(url) as remote:
        with pytest.raises(InstanterError, match=message) as caught:
            first(remote, 10)
        assert type(caught.value) is error
        assert first(remote, 20) == 21


def test_pings_and_fragments_are_understood_and_the_fingerprint_follows():
    def in_pieces(link, reply):
        link.ping().wait()
        link.send([pack(reply)[:9], pack(reply)[9:]])

    with serving(script := Script(in_pieces)) as url, connect(url) as remote:
        assert remote.fingerprint == "old"
        assert [first(remote, 1), first(remote, 2)] == [2, 3]
        assert (remote.fingerprint, script.connections) == ("new", 1)


def test_a_server_that_comes_back_with_other_joints_gets_no_request():
    with serving(script := Script(lambda link, reply: link.close())) as url, connect(url) as remote:
        script.greeting["spec"] = asdict(replace(remote.spec, joint_names=("y", "x")))
        with pytest.raises(InstanterError, match=r"expected joint_names \('x', 'y'\), found \('y', 'x'\)"):
            Rig(policy=remote, timeout=60).run(1)
        with pytest.raises(InstanterError, match="another kind of policy"):
            first(remote, 0)
    assert len(script.requests) == 1


def test_a_controller_rides_out_faults_and_tells_the_server_its_deadline():
    good, cut = (lambda link, reply: link.send(pack(reply))), (lambda link, reply: link.close())
    with (
        serving(script := Script(good, cut, lambda link, reply: link.send("busy: later"))) as url,
        connect(url) as remote,
    ):
        rig = Rig(2, remote, every=10, timeout=60)
        assert rig.run(50)[:, 0].tolist() == list(range(1, 51))
    assert rig.controller.counters.failures == 2
    assert script.requests[1]["deadline_ms"] == 400


def test_sending_to_a_server_that_has_stopped_reading_times_out():
    done = threading.Event()

    def frozen(link):
        link.recv_flow_control.acquire()
        link.send(pack(Script().greeting))
        done.wait()
        link.recv_flow_control.release()

    with serving(frozen, max_size=None) as url, connect(url) as remote:
        with pytest.raises(UnavailableError, match="no answer"):
            remote.predict({"top": np.zeros((3000, 3000, 3), np.uint8)}, timeout=0.3)
        done.set()


def test_closing_ends_a_call_that_is_waiting():
    with serving(Script(lambda link, reply: remote.close())) as url:
        remote = connect(url, timeout=600)
        with pytest.raises(UnavailableError):
            first(remote, 0)
        with pytest.raises(InputError, match="has been closed"):
            first(remote, 0)


@pytest.mark.parametrize("answer", [b"", b"not HTTP\r\n\r\n", b"HTTP/1.1 503 Busy\r\nContent-Length: 0\r\n\r\n"])
def test_a_handshake_that_fails_for_the_moment_is_tried_again(answer):
    answers = [answer]

    def once(link, request):
        if answers:
            link.socket.sendall(answers.pop())
            link.socket.shutdown(socket.SHUT_RDWR)

    with serving(Script(), process_request=once) as url, connect(url, timeout=60) as remote:
        assert (first(remote, 1), answers) == (2, [])


def test_other_servers_and_addresses_are_refused():
    script = Script()
    script.greeting = {}
    with serving(script) as url, pytest.raises(InstanterError, match="expected Instanter's protocol 1"):
        connect(url)
    refuse = {"process_request": lambda link, request: link.respond(404, "nothing here")}
    with serving(script, **refuse) as url, pytest.raises(InputError, match="HTTP 404"):
        connect(url)
    for address in ("localhost:8000", "ws://localhost:port", None):
        with pytest.raises(InputError, match="expected a URL"):
            connect(address)


def test_a_port_that_refuses_is_named_once_the_timeout_has_passed():
    def named():
        with pytest.raises(UnavailableError, match=r"refused|no answer") as caught:
            connect(f"ws://127.0.0.1:{deaf.getsockname()[1]}", timeout=0.3)
        return "refused" in str(caught.value)  # On a busy machine the last try may not be made in time.

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        until(named)


@pytest.mark.parametrize("poll_ms", [0.001, 1e9])
def test_a_call_that_polls_is_answered_times_out_and_can_be_closed(poll_ms):
    def ping_first(link, reply):
        link.ping().wait()
        link.send(pack(reply))

    with serving(script := Script(ping_first)) as url:
        remote = connect(url, timeout=600, poll_ms=poll_ms)
        assert [first(remote, 1), first(remote, 2)] == [2, 3]
        script.faults.append(lambda link, reply: remote.close())
        with pytest.raises(UnavailableError):
            first(remote, 0)
        script.faults.append(lambda link, reply: None)
        with connect(url, poll_ms=poll_ms) as mute, pytest.raises(UnavailableError, match="no answer"):
            first(mute, 0, timeout=0.05)


@pytest.mark.parametrize("poll_ms", [-1, float("nan"), "2", True, None])
def test_a_bad_time_to_poll_for_is_refused(url, poll_ms):
    with pytest.raises(InputError, match="poll_ms"):
        connect(url, poll_ms=poll_ms)
