"""Changes of convention between a robot's own joints and those that a model was trained in."""

import numpy as np


class Adapter:
    """The identity, and the base of the others."""

    name = "none"
    width: int | None = None
    """The number of joints, if the adapter fixes it."""

    def state_to_model(self, state: np.ndarray) -> np.ndarray:
        return state

    def actions_to_robot(self, actions: np.ndarray) -> np.ndarray:
        return actions

    def actions_to_model(self, actions: np.ndarray) -> np.ndarray:
        """The inverse of `actions_to_robot`."""
        return actions


class Aloha(Adapter):
    """Two ALOHA arms, each six joints and a gripper, in the convention of Physical Intelligence's base models.

    The two directions are not inverses: a gripper reports its fingers' travel but is commanded by its motor's angle.
    The constants are openpi's (`aloha_policy.py`), which has them from the ALOHA and Interbotix code.
    """

    name = "aloha"
    width = 14

    _SIGNS = np.array([1.0, -1, -1, 1, 1, 1, 1] * 2)
    _GRIPPERS = slice(6, None, 7)
    _TRAVEL = 0.01844, 0.058
    """A finger's position in metres, closed and open."""
    _LINK, _HORN = 0.036, 0.022
    """The lengths in metres of the crank that moves a finger."""
    _MODEL_ANGLES = 0.5476, 1.6296
    _MOTOR_ANGLES = -0.6213, 1.491

    def state_to_model(self, state: np.ndarray) -> np.ndarray:
        state = state * self._SIGNS
        closed, opened = self._TRAVEL
        travel = state[self._GRIPPERS] * (opened - closed) + closed
        sine = (self._HORN**2 + travel**2 - self._LINK**2) / (2 * self._HORN * travel)
        state[self._GRIPPERS] = _share(np.arcsin(np.minimum(np.maximum(sine, -1), 1)), *self._MODEL_ANGLES)
        return state

    def actions_to_robot(self, actions: np.ndarray) -> np.ndarray:
        actions = actions * self._SIGNS
        actions[:, self._GRIPPERS] = _share(actions[:, self._GRIPPERS] + self._MODEL_ANGLES[0], *self._MOTOR_ANGLES)
        return actions

    def actions_to_model(self, actions: np.ndarray) -> np.ndarray:
        actions, (low, high) = actions * self._SIGNS, self._MOTOR_ANGLES
        actions[:, self._GRIPPERS] = actions[:, self._GRIPPERS] * (high - low) + low - self._MODEL_ANGLES[0]
        return actions


def _share(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return (values - low) / (high - low)


ADAPTERS = {adapter.name: adapter for adapter in (Adapter(), Aloha())}
