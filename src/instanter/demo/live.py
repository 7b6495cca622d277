"""The demo's policy behind a socket, and a run against it on the real clock."""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

import instanter
from instanter.client import RemotePolicy, connect
from instanter.demo import CHECKPOINT
from instanter.demo.episode import Episode
from instanter.demo.world import RATE
from instanter.runtime.policy import Policy
from instanter.serve import running

_TICKS_A_CALL = 6
"""A chunk covers a call of 15 ticks, so this leaves room for the machine to slow down further."""


def load(hardware: str, **options: Any) -> Policy:
    """Naming the conventions spares the notice that they were assumed."""
    return instanter.load_model(CHECKPOINT, hardware=hardware, lerobot_version="0.5", **options)


@contextmanager
def served(hardware: str, **options: Any) -> Iterator[RemotePolicy]:
    """The policy, through a server on a free loopback port."""
    threads = torch.get_num_threads()
    # So small a network gains nothing from more, and on a busy machine they wait for each other.
    torch.set_num_threads(1)
    try:
        with running(load(hardware, **options)) as url, connect(url) as remote:
            yield remote
    finally:
        torch.set_num_threads(threads)


def bearable_rate(policy: Any) -> float:
    """The task's own rate, or a lower one if this machine answers too slowly for that."""
    episode, seconds = Episode(0), []
    images, state = episode.observe()
    for _ in range(5):
        start = time.monotonic()
        policy.predict(images, episode.prompt, state)
        seconds.append(time.monotonic() - start)
    return min(RATE, _TICKS_A_CALL / statistics.median(seconds))
