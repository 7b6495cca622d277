"""Playing episodes through the client's `Controller`, and scoring them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from instanter.client import Controller, Tick
from instanter.demo.episode import Episode
from instanter.demo.world import RATE


@dataclass(frozen=True)
class Trial:
    """A finished episode, and the controller's report of each of its commands."""

    episode: Episode
    ticks: list[Tick]


class Seeded:
    """A policy whose noise is the same on every run."""

    def __init__(self, policy: Any, seed: int = 0) -> None:
        self._policy, self.spec, self._seeds = policy, policy.spec, np.random.default_rng(seed)

    def predict(self, images: Mapping[str, Any], prompt: str, state: Any, **options: Any) -> np.ndarray:
        return self._policy.predict(images, prompt, state, seed=int(self._seeds.integers(2**31)), **options)


def play(policy: Any, episodes: Iterable[Episode], *, rate: float = RATE, **options: Any) -> Iterator[Trial]:
    """The world advances one tick for each action, from the episode's first. `options` are the `Controller`'s."""

    def observe() -> tuple[dict[str, np.ndarray], np.ndarray]:
        return episode.observe()

    with Controller(policy, observe, rate=rate, hold="repeat", **options) as controller:
        for episode in episodes:
            controller.prompt = episode.prompt
            controller.reset()
            ticks = []
            while not episode.over:
                episode.step(controller.next_action())
                assert controller.tick is not None
                ticks.append(controller.tick)
            yield Trial(episode, ticks)


def score(trials: Sequence[Trial]) -> dict[str, Any]:
    """Plain numbers. A step is the distance between two commands in a row, and a bend that between two steps."""
    ticks = [tick for trial in trials for tick in trial.ticks]
    latencies = [1000 * tick.latency for tick in ticks if tick.latency is not None]
    successes = sum(trial.episode.success for trial in trials)
    return {
        "episodes": len(trials),
        "successes": successes,
        "success_rate": successes / len(trials),
        "latency_ms": {"median": _percentile(latencies, 50), "p99": _percentile(latencies, 99)},
        "ticks": len(ticks),
        "empty_ticks": sum(tick.held for tick in ticks),
        "seams": sum(tick.seam for tick in ticks),
        "step_p99": _differences(trials, 1),
        "bend_p99": _differences(trials, 2),
    }


def _differences(trials: Sequence[Trial], order: int) -> dict[str, float | None]:
    seams: list[float] = []
    inside: list[float] = []
    for trial in trials:
        sizes = np.linalg.norm(np.diff(trial.episode.commands, order, axis=0), axis=1)
        for index, size in enumerate(sizes.tolist()):
            spanned = trial.ticks[index + 1 : index + order + 1]
            if any(tick.seam for tick in spanned):
                seams.append(size)
            elif not any(tick.held for tick in spanned):
                inside.append(size)
    return {"seams": _percentile(seams, 99), "inside": _percentile(inside, 99)}


def _percentile(values: Sequence[float], percent: float) -> float | None:
    return float(np.percentile(values, percent)) if values else None
