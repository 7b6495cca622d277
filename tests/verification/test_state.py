from types import SimpleNamespace

import numpy as np
import pytest

from instanter.verification.state import check_state

DEGREES = np.random.default_rng(0).uniform(-80, 80, (50, 4))


def check(states, edge, uses_state=True):
    """For a checkpoint whose four entries each ran from `-edge` to `edge`."""
    spec = SimpleNamespace(state_names="abcd", uses_state=uses_state)
    return check_state(SimpleNamespace(spec=spec, state_places=lambda state: (state / edge + 1) / 2), states)


@pytest.mark.parametrize(
    ("states", "edge", "fault"),
    [
        (DEGREES, 90, None),
        (np.radians(DEGREES), np.pi / 2, None),
        (DEGREES, np.pi / 2, "far outside"),
        (np.radians(DEGREES), 90, "near zero"),
    ],
)
def test_wrong_units_fail_in_either_direction(states, edge, fault):
    assert {entry.fault for entry in check(states, edge)} == {fault}


def test_a_little_outside_is_counted_and_is_no_fault():
    first, second, *_ = check(np.array([[90, -95, 0, 0]] * 3 + [[-90, 0, 0, 0]]), 90)
    assert (first.outside, first.spread, second.outside, second.fault) == (0, 1, 0.75, None)


@pytest.mark.parametrize("states", [DEGREES * [1, 1, 1e-3, 1e-3], 30 + DEGREES * 1e-3, np.zeros((3, 4))])
def test_an_idle_arm_or_a_still_robot_is_only_noted(states):
    entries = check(states, 90)
    assert entries[-1].near_constant
    assert not any(entry.fault for entry in entries)


def test_a_state_that_is_not_used_is_not_checked():
    assert check([None], 90, uses_state=False) == ()
