import numpy as np

from instanter.client import SimulatedClock
from tests.client.rig import TICK, Rig


def gaps(rig):
    return np.diff(rig.column("time")) / TICK


def test_work_between_ticks_and_oversleeping_cause_no_drift():
    class Drowsy(SimulatedClock):
        def sleep(self, seconds):
            super().sleep(seconds + 0.001)

    clock, random = Drowsy(0.03), np.random.default_rng(0)
    rig = Rig(clock=clock, start=[0, 0])
    for _ in range(1000):
        rig.run(1)
        clock.sleep(random.uniform(0, 0.8 * TICK))
    assert abs(gaps(rig).sum() - 999) < 0.1
    assert rig.controller.counters.late == 0


def test_a_stall_is_followed_by_no_burst_and_no_skip():
    rig = Rig()
    rig.run(5)
    rig.clock.sleep(10.5 * TICK)
    assert rig.run(4)[:, 0].tolist() == [6, 7, 8, 9]
    np.testing.assert_allclose(gaps(rig), [1, 1, 1, 1, 10.5, 1, 1, 1])
    assert rig.controller.counters.late == 1


def test_a_slow_camera_neither_bunches_ticks_nor_slows_the_rate():
    rig = Rig(start=[0, 0])
    rig.run(1)
    rig.on_observe = lambda: rig.clock.sleep(0.9 * TICK)
    rig.run(500)
    assert gaps(rig).min() > 0.499
    assert abs(gaps(rig).sum() - 500) < 1
