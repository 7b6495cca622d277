"""A real model is swapped while a robot keeps asking. On a GPU, its graphs are captured while the old ones replay."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import httpx
import numpy as np
import pytest

from instanter.bench.generated import REDUCED, GeneratedPi
from instanter.bench.inputs import random_calls
from instanter.client import connect
from instanter.hardware import resolve_hardware
from instanter.runtime.loading import load_policy
from instanter.serve import running
from tests.serve.fakes import PATIENCE, metric, until

COMPILING_S = 600


class Scaled(GeneratedPi):
    """Checkpoints with one contract, whose weights differ by a factor."""

    def __init__(self, factor):
        super().__init__("pi05", REDUCED, views=1, tokens=16, chunk=10)
        self._factor = factor

    def weights(self, device):
        return ((name, tensor * self._factor) for name, tensor in super().weights(device))


@pytest.mark.parametrize("poll_ms", [0, 2])
@pytest.mark.parametrize("hardware", ["cpu", pytest.param("auto", marks=pytest.mark.gpu, id="gpu")])
def test_no_request_is_lost_and_each_is_answered_by_the_weights_that_it_names(hardware, poll_ms):
    arch = resolve_hardware(hardware)
    (call,) = random_calls(Scaled(1).processor, 1, 16)
    expected, replies, answered, done = {}, [], threading.Condition(), threading.Event()

    def load(factor):
        policy = load_policy(Scaled(float(factor)), arch, "float32" if arch == "cpu" else "bf16")
        expected[policy.fingerprint] = policy.predict(**call, seed=1)
        return policy

    def keep_asking(url):
        with connect(url, api_key="secret", timeout=PATIENCE) as robot:
            while not done.is_set():
                actions = robot.predict(**call, seed=1)
                with answered:
                    replies.append((robot.fingerprint, actions))
                    answered.notify()
        until(lambda: metric(url, "requests_total", outcome="ok") == len(replies))

    def await_replies():
        with answered:
            enough = len(replies) + 3
            assert answered.wait_for(lambda: len(replies) >= enough, PATIENCE)

    with running(load(1), api_key="secret", load=load, poll_ms=poll_ms) as url, ThreadPoolExecutor() as pool:
        asking = pool.submit(keep_asking, url)
        try:
            await_replies()
            order = {"json": {"checkpoint": "0.5"}, "headers": {"Authorization": "Api-Key secret"}}
            swapped = httpx.post(url.replace("ws", "http", 1) + "/swap", timeout=COMPILING_S, **order)
            assert swapped.status_code == 200, swapped.text
            await_replies()
        finally:
            done.set()
            asking.result()
    old, new = expected
    assert [name for name, _ in groupby(name for name, _ in replies)] == [old, new]
    assert swapped.json() == {"fingerprint": new} and np.abs(expected[old] - expected[new]).max() > 0.01
    for name, actions in replies:
        np.testing.assert_allclose(actions, expected[name], rtol=0, atol=1e-4)
