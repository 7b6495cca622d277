"""Training examples: random scenes, and what a scripted expert does from each."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from instanter.demo.camera import Camera
from instanter.demo.world import COLOURS, RATE, Array, Spots, limited, prompt_for
from instanter.models.pi.prompts import PromptFormat
from training.vocabulary import Vocabulary

HORIZON = 32
MAX_TOKENS = 32

_SPEED = 1.8
_GAIN = 6.0
"""The rate, per second, at which the expert closes the last of a gap."""
_BINS = 256


def expert(spot: Spots, ring: Array, steps: int = HORIZON) -> list[Array]:
    """The ring's next positions, each [..., 2]. They depend on the present alone, so overlapping chunks agree."""
    path = []
    for _ in range(steps):
        later = spot.after(1 / RATE)
        ring = ring + limited(later.now - spot.now + (spot.now - ring) * (_GAIN / RATE), _SPEED)
        path.append(ring)
        spot = later
    return path


class Batch(NamedTuple):
    """The network's inputs and answer, as inference scales them, and the facts that the probes read off."""

    pixels: Tensor
    tokens: Tensor
    actions: Tensor
    spots: Tensor
    goal: Tensor


class Examples:
    """`count` scenes, kept on `device`. Frames are rendered as they are needed."""

    def __init__(self, count: int, seed: int, device: str) -> None:
        def convert(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(device)

        # The spawn key keeps this stream apart from that of every episode's seed.
        generator = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(1,)))
        spots, target = Spots.random(generator, count), generator.integers(len(COLOURS), size=count)
        self.ring, self.target = convert(_rings(generator, spots, target)), convert(target)
        self.spots = Spots(*map(convert, spots))
        self._goal = Spots(*(each[torch.arange(count, device=device), self.target] for each in self.spots))
        self._offsets = torch.stack(expert(self._goal, self.ring), 1) - self.ring[:, None]
        self.action_std, self.action_mean = torch.std_mean(self._offsets, (0, 1))
        self._camera = Camera(convert=convert)

        # Every prompt has the same length, so a table of them replaces the tokenizer.
        vocabulary, style = Vocabulary(), PromptFormat("state", MAX_TOKENS)
        prompts = np.array([style.tokens(vocabulary, prompt_for(colour), np.zeros(2)) for colour in COLOURS])
        self._prompts, self._first_bin = convert(prompts), vocabulary.first_bin
        self._state_at = int(np.argmax(prompts[0] >= self._first_bin))
        self.count, self.prompt_length = count, prompts.shape[1]

    def batch(self, rows: Tensor) -> Batch:
        spots, ring = Spots(*(each[rows] for each in self.spots)), self.ring[rows]
        tokens = self._prompts[self.target[rows]]
        bins = ((ring + 1) * (_BINS / 2)).long().clamp(0, _BINS - 1)
        tokens[:, self._state_at : self._state_at + 2] = self._first_bin + bins
        now, ahead = (each[rows] for each in self._goal)
        return Batch(
            pixels=self._camera.render(spots, ring)[:, None] / 127.5 - 1,
            tokens=tokens,
            actions=(self._offsets[rows] - self.action_mean) / self.action_std,
            spots=torch.cat(list(spots), -1).flatten(1),
            goal=torch.cat([now, ahead, now - ring], -1),
        )


def _rings(generator: np.random.Generator, spots: Spots, target: np.ndarray) -> np.ndarray:
    """Near the target, where precision counts; near any spot, so that the nearest is no safe guess; or anywhere."""
    count = len(target)
    kind = generator.random(count)
    neighbour = np.where(kind < 0.45, target, generator.integers(len(COLOURS), size=count))
    spread = np.exp(generator.uniform(np.log(0.015), np.log(0.4), (count, 1)))
    near = spots.now[np.arange(count), neighbour] + spread * generator.standard_normal((count, 2))
    return np.where(kind[:, None] < 0.65, near, generator.uniform(-1, 1, (count, 2))).clip(-1, 1).astype(np.float32)
