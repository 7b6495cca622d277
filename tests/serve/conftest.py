from contextlib import ExitStack

import pytest

from instanter.serve import running
from tests.serve.fakes import FakePolicy, client


@pytest.fixture
def policy():
    return FakePolicy()


@pytest.fixture
def stack(policy):
    with ExitStack() as stack:
        yield stack
        policy.gate.set()


@pytest.fixture(params=[0, 2], ids=["sleeping", "polling"])
def serve(request, stack, policy):
    """Starts a server for `policy`, and gives its URL."""
    return lambda **settings: stack.enter_context(running(policy, poll_ms=request.param, **settings))


@pytest.fixture
def join(stack):
    """Connects a robot."""
    return lambda url, **options: stack.enter_context(client(url, **options))
