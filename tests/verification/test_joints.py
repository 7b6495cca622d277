import numpy as np
import pytest

from instanter.verification.joints import joint_errors


def test_the_budget_reads_the_99th_percentile_and_not_the_worst():
    exact = np.zeros((10, 100, 2))
    fast = exact.copy()
    fast[0, :5, 0], fast[0, :20, 1] = 4, -4
    rare, common = joint_errors(["rare", "common"], fast, exact, np.array([10.0, 20.0]))
    assert (rare.mean, rare.p99, rare.worst, rare.share) == (0.02, 0, 4, 0)
    assert (common.mean, common.p99, common.worst, common.share) == (0.08, 4, 4, 0.2)


def test_without_statistics_the_range_is_that_of_the_exact_actions():
    exact = np.linspace(-1, 3, 8).reshape(2, 4, 1)
    (joint,) = joint_errors(["x"], exact + 0.1, exact, None)
    assert (joint.range, joint.share) == pytest.approx((4, 0.025))


def test_a_joint_that_never_moved_is_allowed_float32s_rounding():
    exact = np.array([[[90, 0]]], np.float32)
    fast = np.array([[[np.nextafter(exact[0, 0, 0], np.float32(91)), 0]]], np.float32)
    assert max(joint.share for joint in joint_errors(["a", "b"], fast, exact, np.zeros(2))) < 0.002
