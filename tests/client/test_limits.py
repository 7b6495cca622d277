import numpy as np
import pytest

from instanter import InputError
from instanter.client import Limits
from tests.client.rig import Ramp, Rig


def test_nothing_is_limited_unless_asked():
    rig = Rig()
    rig.state[:] = 1e6
    assert rig.run(1).tolist() == [[1e6 + 1] * 2]
    assert rig.controller.counters.limited == 0


def test_bounds_go_by_name_and_are_counted():
    rig = Rig(limits=Limits(high={"y": 3}))
    assert rig.run(5).T.tolist() == [[1, 2, 3, 4, 5], [1, 2, 3, 3, 3]]
    assert rig.column("limited").tolist() == [False, False, False, True, True]
    assert rig.controller.counters.limited == 2


@pytest.mark.parametrize("mode", ["realtime", "ensemble", "splice", "blocking"])
def test_no_step_exceeds_the_limit_from_the_first_on(mode):
    class Wild(Ramp):
        def predict(self, *arguments, **options):
            return np.random.default_rng(len(self.calls)).normal(super().predict(*arguments, **options), 50)

    rig = Rig([3, 40, 0, 5], Wild(), mode=mode, start={"y": 7, "x": -7}, limits=Limits(-9, 9, [0.5, 2]))
    actions = np.vstack([[-7, 7], rig.run(300)])
    np.testing.assert_allclose(np.abs(np.diff(actions, axis=0)).max(axis=0), [0.5, 2], atol=1e-5)
    assert np.abs(actions).max() <= 9


def test_guidance_continues_from_what_is_really_commanded():
    rig = Rig(4, every=10, start=[0, 0], limits=Limits(max_step=0.25))
    actions = rig.run(18)
    previous = rig.policy.calls[1]["guidance"].previous
    np.testing.assert_array_equal(previous[:4], actions[14:])
    assert previous[0, 0] == 11 * 0.25


def test_a_robot_outside_its_bounds_comes_back_gently():
    rig = Rig(0, start=[10, 0], limits=Limits(high=7, max_step=1))
    rig.state[0] = 10
    assert rig.run(5)[:, 0].tolist() == [9, 8, 7, 7, 7]


@pytest.mark.parametrize(
    ("hold", "held"),
    [("repeat", [4, 4]), ("zero", [0, 0]), (["zero", "repeat"], [0, 4]), ({"y": "zero", "x": "repeat"}, [4, 0])],
)
def test_a_starved_robot_holds_in_the_stated_way_and_no_limit_delays_it(hold, held):
    rig = Rig([0, 50], Ramp(4), hold=hold, start=[0, 0], limits=Limits(max_step=1))
    assert rig.run(7)[3:].tolist() == [[4, 4], held, held, held]
    assert rig.column("held").tolist() == [False] * 4 + [True] * 3


def test_a_velocity_given_as_start_is_not_repeated():
    assert Rig(hold=["zero", "repeat"], start=[5, 5]).run(1).tolist() == [[0, 5]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hold": "last"}, "hold: expected"),
        ({"hold": None}, "hold: expected"),
        ({"hold": ["zero"]}, "for each of"),
        ({"hold": {"x": "zero"}}, "for each of"),
        ({"hold": "zero", "limits": Limits(low=1)}, "x holds at zero"),
        ({"limits": {"high": 1}}, "expected an instanter.client.Limits"),
        ({"limits": Limits(low=2, high=1)}, "low <= high"),
        ({"limits": Limits(max_step=0)}, "max_step > 0"),
        ({"limits": Limits(high=np.nan)}, "finite"),
        ({"limits": Limits(high=[1])}, "a number for each"),
        ({"limits": Limits(high={"z": 1})}, "expected the joints"),
        ({"limits": Limits(max_step=1)}, "max_step needs start"),
        ({"start": 0}, "a number for each"),
        ({"start": {"x": 0}}, "expected the joints"),
        ({"start": [0, np.inf]}, "finite"),
    ],
)
def test_unclear_limits_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Rig(**options)
