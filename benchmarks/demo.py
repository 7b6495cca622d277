"""The demo's policy in closed loop.

    python -m benchmarks.demo success [--hardware cpu] [--precision NAME] [--episodes 200] [--prompts right wrong]
    python -m benchmarks.demo delay [--hardware cpu] [--episodes 200] [--modes realtime blocking]
    python -m benchmarks.demo error [--hardware cpu] [--precision NAME] [--episodes 200]

`success` runs in simulated time with the right prompts and with wrong ones, and gives the same result on every run.
`delay` runs through the server on the real clock. Both add 20 to 150 ms to each call.
`error` compares actions with float32's, given the same observations and noise.
For `--precision fp8`, the policy is first calibrated on episodes that are not played afterwards.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import instanter
from instanter.client import SimulatedClock
from instanter.demo import CHECKPOINT
from instanter.demo.episode import Episode
from instanter.demo.live import load, served
from instanter.demo.trials import Seeded, play, score

FIRST_SEED = 1000
"""Past those that `instanter demo` and the tests play."""
CALIBRATION_SEEDS = range(900, 932)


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


def visited(policy: Any, seeds: range) -> Iterator[dict[str, Any]]:
    """What `policy` sees as it plays, eight actions at a time."""
    seeded = Seeded(policy)
    for episode in map(Episode, seeds):
        while not episode.over:
            images, state = episode.observe()
            yield {"images": images, "prompt": episode.prompt, "state": state}
            for action in seeded.predict(images, episode.prompt, state)[:8]:
                episode.step(action)


def load_options(given: argparse.Namespace, folder: str) -> dict[str, Any]:
    options = {"hardware": given.hardware, "precision": given.precision}
    if given.precision == "fp8":
        options["calibration"] = file = Path(folder, "demo.calibration")
        observations = list(visited(load(given.hardware), CALIBRATION_SEEDS))
        instanter.calibrate(CHECKPOINT, observations, file, hardware=given.hardware, lerobot_version="0.5")
    return options


def error(given: argparse.Namespace, seeds: range) -> Iterator[dict[str, Any]]:
    policy, exact = load(**given.options), load(given.hardware, precision="float32")
    calls = enumerate(visited(exact, seeds))
    errors = np.abs([policy.predict(**call, seed=seed) - exact.predict(**call, seed=seed) for seed, call in calls])
    sizes = {"mean": errors.mean(), "p99": np.percentile(errors, 99), "worst": errors.max()}
    yield {"observations": len(errors), **{name: round(float(size), 5) for name, size in sizes.items()}}


def success(given: argparse.Namespace, seeds: range) -> Iterator[dict[str, Any]]:
    policy = load(**given.options)
    for prompts in given.prompts:
        episodes = (Episode(seed, misled=prompts == "wrong") for seed in seeds)
        yield {"prompts": prompts, **score(list(play(Seeded(policy), episodes, clock=SimulatedClock(delays()))))}


def delay(given: argparse.Namespace, seeds: range) -> Iterator[dict[str, Any]]:
    with served(**given.options) as policy:
        for mode in given.modes:
            yield {"mode": mode, **score(list(play(Delayed(Seeded(policy)), map(Episode, seeds), mode=mode)))}


def main() -> None:
    benchmarks = {"success": success, "delay": delay, "error": error}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--hardware", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--modes", nargs="+", default=["realtime", "blocking"], help="the controller's, for `delay`")
    parser.add_argument("--prompts", nargs="+", choices=["right", "wrong"], default=["right", "wrong"])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        given.options = load_options(given, folder)
        for result in benchmarks[given.benchmark](given, range(FIRST_SEED, FIRST_SEED + given.episodes)):
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
