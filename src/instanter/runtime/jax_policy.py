"""`framework="jax"`: the same policy, with JAX arrays at its boundary. They pass through the host."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from instanter.errors import InputError
from instanter.robots.guidance import Guidance
from instanter.runtime.policy import Policy

try:
    import jax
    from jax.experimental import io_callback
except ImportError:
    raise InputError("framework jax needs JAX: pip install 'instanter[jax]'") from None


class JaxPolicy(Policy):
    """`prepare` and `run` stay in NumPy, so it can be served like any other."""

    def predict(
        self,
        images: Mapping[str, Any],
        prompt: str | None = None,
        state: Any = None,
        *,
        noise: Any = None,
        seed: int | None = None,
        guidance: Guidance | None = None,
    ) -> Any:
        """As `Policy.predict`, but the actions are a JAX array, on the device of the first JAX array given.

        Under `jax.jit`, the frames, state, noise and seed may be traced. The prompt and the guidance are constants.
        """
        given = (dict(images) if isinstance(images, Mapping) else images, state, noise, seed)
        leaves, tree = jax.tree.flatten(given)
        arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}

        def on_host(arrays: dict[int, Any]) -> np.ndarray:
            found = (_as_numpy(arrays[index]) if index in arrays else leaf for index, leaf in enumerate(leaves))
            images, state, noise, seed = jax.tree.unflatten(tree, found)
            return Policy.predict(self, images, prompt, state, noise=noise, seed=seed, guidance=guidance)

        # Under `jit` even a new constant is traced. Without this, a call on constants would run once and be frozen.
        if any(isinstance(each, jax.core.Tracer) for each in (jax.lax.iota(np.int32, 1), *arrays.values())):
            result = jax.ShapeDtypeStruct((self.spec.horizon, len(self.spec.joint_names)), np.float32)
            return io_callback(on_host, result, arrays)  # Not a pure one: fresh noise, and recordings.
        device = next((min(each.devices(), key=lambda device: device.id) for each in arrays.values()), None)
        return jax.device_put(on_host(arrays), device)


def _as_numpy(array: Any) -> Any:
    """NumPy has no bfloat16. A seed becomes a scalar."""
    values = np.asarray(array)
    return (values.astype(np.float32) if values.dtype == jax.numpy.bfloat16 else values)[()]
