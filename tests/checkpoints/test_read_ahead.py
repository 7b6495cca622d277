import threading

import pytest

from instanter.checkpoints.read_ahead import read_ahead


def test_results_come_in_order_and_within_the_budget():
    costs, started = [3, 3, 3, 20, 1, 9, 2, 2], []

    def job(index):
        started.append(index)
        return index

    results = []
    for index in read_ahead(((cost, lambda index=index: job(index)) for index, cost in enumerate(costs)), 10):
        results.append(index)
        held = [costs[other] for other in list(started) if other >= index]
        assert sum(held) <= 10 or held == [20]
    assert results == list(range(len(costs)))


def test_jobs_overlap():
    barrier = threading.Barrier(3, timeout=20)
    assert sorted(read_ahead([(1, barrier.wait)] * 3, 3)) == [0, 1, 2]


def test_a_failure_reaches_the_caller_and_leaves_no_thread():
    before = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError):
        list(read_ahead([(1, lambda: 1), (1, lambda: 1 / 0), (1, lambda: 1)], 5))
    assert set(threading.enumerate()) <= before
