"""The demo's policy in closed loop.

    python -m benchmarks.demo success [--hardware cpu] [--precision NAME] [--episodes 200]
    python -m benchmarks.demo delay [--hardware cpu] [--episodes 200] [--modes realtime blocking]

`success` runs in simulated time with the right prompts and with wrong ones, and gives the same result on every run.
`delay` runs through the server on the real clock. Both add 20 to 150 ms to each call.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from instanter.client import SimulatedClock
from instanter.demo.episode import Episode
from instanter.demo.live import load, served
from instanter.demo.trials import Seeded, play, score

FIRST_SEED = 1000
"""Past those that `instanter demo` and the tests play."""


def delays() -> Callable[[], float]:
    return partial(np.random.default_rng(0).uniform, 0.02, 0.15)


class Delayed:
    """A policy whose answers are held back, on top of the time that they really take."""

    def __init__(self, policy: Any) -> None:
        self._policy, self.spec, self._delay = policy, policy.spec, delays()

    def predict(self, *arguments: Any, **options: Any) -> np.ndarray:
        actions = self._policy.predict(*arguments, **options)
        time.sleep(self._delay())
        return actions


def success(given: argparse.Namespace, seeds: range) -> Iterator[dict[str, Any]]:
    policy = load(given.hardware, precision=given.precision)
    for prompts in ("right", "wrong"):
        episodes = (Episode(seed, misled=prompts == "wrong") for seed in seeds)
        yield {"prompts": prompts, **score(list(play(Seeded(policy), episodes, clock=SimulatedClock(delays()))))}


def delay(given: argparse.Namespace, seeds: range) -> Iterator[dict[str, Any]]:
    with served(given.hardware, precision=given.precision) as policy:
        for mode in given.modes:
            yield {"mode": mode, **score(list(play(Delayed(Seeded(policy)), map(Episode, seeds), mode=mode)))}


def main() -> None:
    benchmarks = {"success": success, "delay": delay}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--hardware", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--modes", nargs="+", default=["realtime", "blocking"], help="the controller's, for `delay`")
    given = parser.parse_args()
    for result in benchmarks[given.benchmark](given, range(FIRST_SEED, FIRST_SEED + given.episodes)):
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
