import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from instanter import CheckpointError
from instanter.serve import running
from tests.serve.fakes import PATIENCE, SPEC, FakePolicy, enqueue, hold, http, metric, request, until

KEY = {"Authorization": "Api-Key secret"}


def swap(url, checkpoint, headers=KEY):
    return http("POST", url, "/swap", json={"checkpoint": checkpoint}, headers=headers)


def answer(reply):
    return reply["fingerprint"], reply["actions"][0, 0]


def test_requests_finish_on_the_policy_that_prepared_them(policy, serve, join):
    loading, go_on = threading.Event(), threading.Event()

    def load(checkpoint):
        loading.set()
        assert go_on.wait(PATIENCE)
        return FakePolicy(int(checkpoint))

    url = serve(api_key="secret", load=load)
    first, second, third = (join(url, additional_headers=KEY) for _ in range(3))
    with ThreadPoolExecutor() as pool:
        swapped = pool.submit(swap, url, "100")
        assert loading.wait(PATIENCE) and swap(url, "200").status_code == 409
        assert answer(first.ask(request())) == ("weights-0", 1) and policy.next_batch()
        hold(policy, first)
        enqueue(url, second, request(value=2))
        go_on.set()
        until(lambda: http("GET", url, "/spec", headers=KEY).json()["fingerprint"] == "weights-100")
        enqueue(url, third, request(value=3, deadline_ms=0))
        policy.gate.set()
    answers = [answer(robot.receive()) for robot in (first, second, third)]
    assert answers == [("weights-0", 1), ("weights-0", 2), ("weights-100", 103)]
    assert swapped.result().json() == {"fingerprint": "weights-100"}


def test_old_policies_are_freed_while_their_robots_stay_connected(join):
    made = []

    def load(checkpoint):
        policy = FakePolicy(len(made), spec=replace(SPEC, horizon=int(checkpoint)))
        policy.cycle = policy
        made.append(weakref.ref(policy))
        return policy

    with running(load(3), api_key="secret", load=load) as url:
        served, refused = (join(url, additional_headers=KEY) for _ in range(2))
        assert "actions" in served.ask(request()) and refused.ask(request("nan")).startswith("server error")
        assert [swap(url, horizon).status_code for horizon in ("3", "4")] == [200, 400]
        assert [each() is not None for each in made] == [False, True, False]
        assert answer(served.ask(request())) == ("weights-1", 2)


@pytest.mark.parametrize(
    ("outcome", "status", "message"),
    [
        (CheckpointError("the file is damaged"), 400, "the file is damaged"),
        (KeyError("private"), 500, "the server's log has the cause"),
        (replace(SPEC, joint_names=("b", "a")), 400, "joint_names is ('b', 'a'), not ('a', 'b')"),
        (replace(SPEC, default_prompt="wave"), 400, "default_prompt is wave, not None"),
    ],
)
def test_a_failed_swap_keeps_the_old_policy(serve, join, outcome, status, message):
    def load(_):
        if isinstance(outcome, Exception):
            raise outcome
        return FakePolicy(100, spec=outcome)

    reply = swap(url := serve(api_key="secret", load=load), "new")
    assert reply.status_code == status and message in reply.json()["error"] and "private" not in reply.text
    assert answer(join(url, additional_headers=KEY).ask(request())) == ("weights-0", 1)
    assert metric(url, "swaps_total", outcome="failed") == 1


def test_a_swap_needs_the_key_and_a_clear_order(serve):
    asked = []
    assert swap(serve(load=asked.append), "new").status_code == 403
    url = serve(api_key="secret", load=asked.append)
    assert swap(url, "new", headers={}).status_code == 401
    for body in ({"checkpoint": ""}, {"path": "new"}, {"checkpoint": "new", "recipe": "pi0_aloha"}, ["new"], {}):
        assert http("POST", url, "/swap", json=body, headers=KEY).status_code == 400
    assert not asked
