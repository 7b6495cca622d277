from dataclasses import replace

import numpy as np
import pytest
import torch

from instanter.errors import InputError
from instanter.robots.adapters import Aloha
from instanter.robots.joints import Joints
from instanter.robots.scaling import Scaling

SCALING = Scaling.openpi("mean_std", np.array([10.0, 20, 30]), np.array([2.0, 4, 0.5]) - 1e-6)
JOINTS = Joints(("a", "b", "c"), ("a", "b", "c"), SCALING, SCALING, relative=(0, 2))


@pytest.mark.parametrize("anchored_to", ["measured", "restored"])
def test_every_step_is_an_offset_from_the_same_state(anchored_to):
    joints = replace(JOINTS, anchored_to=anchored_to)
    normalised, anchor = joints.encode([12, 12, 31])
    np.testing.assert_allclose(normalised, [1, -2, 2])
    network = np.float32([[0, 0, 0, 99], [1, 1, 1, 99]])
    actions = joints.decode(network, anchor)
    np.testing.assert_allclose(actions, [[22, 20, 61], [24, 24, 61.5]])
    assert actions.dtype == np.float32
    assert network[1].tolist() == [1, 1, 1, 99]


def test_the_anchor_outlives_the_callers_buffer():
    state = np.array([1.0, 2, 3])
    _, anchor = JOINTS.encode(state)
    state[:] = 0
    assert anchor.tolist() == [1, 0, 3]


@pytest.mark.parametrize(
    "state", [(1, 2, 3), np.int16([1, 2, 3]), torch.tensor([1.0, 2, 3], dtype=torch.bfloat16, requires_grad=True)]
)
def test_a_state_may_be_any_flat_array(state):
    assert JOINTS.checked(state).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (None, r"needs a state of 3 values \(a, b, c\)"),
        ([1, 2], "3 values .* got 2 values"),
        ([[1, 2, 3]], r"shape \[1, 3\]"),
        ([1, np.nan, 3], "b = nan"),
        ([1, 2, -np.inf], "c = -inf"),
        ([1, 2, 3e38], "too large.*c = 3e"),
        ([1, None, 3], "numbers"),
        (["1", "2", "3"], "numbers"),
        ({"a": 1}, "dict"),
        (np.array([1j, 2, 3]), "complex"),
        (np.ma.array([1, 2, 3], mask=[0, 1, 0]), "masked"),
    ],
)
def test_a_bad_state_is_refused(state, message):
    with pytest.raises(InputError, match=message):
        JOINTS.encode(state)


def test_aloha_flips_shoulders_and_elbows_and_converts_grippers():
    state = np.ones(14)
    state[6] = -0.2  # Past the crank's reach, where the angle saturates.
    converted = Aloha().state_to_model(state)
    assert np.flatnonzero(converted == -1).tolist() == [1, 2, 8, 9]
    np.testing.assert_allclose(converted[[6, 13]], [(-np.pi / 2 - 0.5476) / 1.082, (np.pi / 2 - 0.5476) / 1.082], 1e-6)
    actions = Aloha().actions_to_robot(np.ones((2, 14)))
    np.testing.assert_allclose(actions[1], [1, -1, -1, 1, 1, 1, 2.1689 / 2.1123] * 2)
