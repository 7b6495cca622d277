"""`Policy`: camera frames, a prompt and the joint state in, a chunk of actions out."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from instanter.errors import InputError, InstanterError
from instanter.models.pipeline import Processor
from instanter.robots.spec import PolicySpec
from instanter.runtime.engines import Engine


class Policy:
    """Made by `instanter.load_model`. Threads may share one; their calls take turns."""

    def __init__(self, processor: Processor, engine: Engine) -> None:
        self._processor, self._engine = processor, engine
        self._noise_shape = (engine.sampler.model.horizon, engine.sampler.model.action_width)
        self._random, self._lock = np.random.default_rng(), threading.Lock()

    @property
    def spec(self) -> PolicySpec:
        """The cameras, joint names and horizon."""
        return self._processor.spec

    def predict(
        self,
        images: Mapping[str, Any],
        prompt: str | None = None,
        state: Any = None,
        *,
        noise: Any = None,
        seed: int | None = None,
    ) -> np.ndarray:
        """The next actions, float32 [steps, joints], in robot units.

        `images` maps camera names to uint8 RGB frames of any size, HWC or CHW. `state` is flat, in robot units.
        Sampling starts from `noise` [horizon, padded action width], from noise drawn with `seed` (the same on every
        device), or from fresh noise.
        """
        observation = self._processor.encode(images, prompt, state)
        start = self._starting_noise(noise, seed)
        with self._lock:
            (normalised,) = self._engine.infer([observation], start[None])
        actions = self._processor.decode(normalised, observation)
        if not np.isfinite(actions).all():
            raise InstanterError("the actions came out as NaN or infinite; check the size of the state and the noise")
        return actions

    def _starting_noise(self, noise: Any, seed: int | None) -> np.ndarray:
        if noise is None:
            if seed is not None and (isinstance(seed, bool) or not isinstance(seed, int | np.integer) or seed < 0):
                raise InputError(f"seed: expected a whole number from 0 up, found {seed!r}")
            random = self._random if seed is None else np.random.default_rng(seed)
            return random.standard_normal(self._noise_shape, np.float32)
        if seed is not None:
            raise InputError("give either noise or seed, not both")
        try:
            array = np.asarray(noise.detach().float().cpu() if hasattr(noise, "detach") else noise, np.float32)
        except (TypeError, ValueError) as error:
            raise InputError(f"noise: expected numbers of shape {self._noise_shape}: {error}") from None
        if array.shape not in (self._noise_shape, (1, *self._noise_shape)):
            raise InputError(f"noise: expected shape {self._noise_shape}, found {array.shape}")
        if not np.isfinite(array).all():
            raise InputError("noise: expected finite numbers, found NaN or infinity")
        return array.reshape(self._noise_shape)
