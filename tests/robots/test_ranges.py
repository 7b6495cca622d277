import numpy as np
import pytest

from instanter.robots.adapters import ADAPTERS
from instanter.robots.joints import Joints, numbered
from instanter.robots.ranges import action_ranges, state_places
from instanter.robots.scaling import Scaling


def joints(scaling, **others):
    names = numbered("joint", scaling.width)
    return Joints(names, names, scaling, scaling, **others)


@pytest.mark.parametrize(
    ("mode", "first", "second"), [("quantiles", -13.26, 33.26), ("min_max", -13.26, 33.26), ("mean_std", 10, 10)]
)
def test_every_mode_gives_a_range_in_robot_units(mode, first, second):
    robot = joints(Scaling.lerobot(mode, np.full(3, first), np.full(3, second), 1e-8), relative=(0,))
    np.testing.assert_allclose(action_ranges(robot), 46.52, rtol=1e-5)
    np.testing.assert_allclose(state_places(robot, [-13.26, 10, 79.78]), [0, 0.5, 2], atol=1e-5)


def test_ranges_pass_through_the_adapter():
    robot = joints(Scaling.openpi("quantiles", np.zeros(14), np.ones(14)), adapter=ADAPTERS["aloha"])
    np.testing.assert_allclose(action_ranges(robot), ([1] * 6 + [1 / (1.491 + 0.6213)]) * 2, rtol=1e-5)
    np.testing.assert_allclose(state_places(robot, np.full(14, 0.25))[:3], [0.25, -0.25, -0.25], rtol=1e-5)


def test_without_statistics_there_is_no_range():
    robot = joints(Scaling.identity(2))
    assert action_ranges(robot) is None
    assert state_places(robot, [0, 0]) is None
