"""On a simulated clock, in milliseconds, with batches that take as long as Pi0.5's on a fast GPU."""

import math
import random
from typing import NamedTuple

import pytest

from instanter.serve.pacing import Pacing, Robot


class Batch(NamedTuple):
    members: list[int]
    waited: float
    end: float
    latency: float


def simulate(absences, *, limit=8, deadline=1000, count=60):
    """`absences[robot](round)` is how long that robot takes to ask again."""
    pacing, robots, batches, now = Pacing(), [Robot() for _ in absences], [], 0.0
    due, waiting = {index: 0.1 * index for index in range(len(robots))}, {}

    def admit(time):
        for index in sorted((index for index in due if due[index] <= time), key=due.get):
            waiting[index] = due.pop(index)
            robots[index].came_back(waiting[index] / 1e3)

    for turn in range(count):
        admit(now)
        free = now = now if waiting else min(due.values())
        while True:
            admit(now)
            members = list(waiting)[:limit]
            first = waiting[members[0]]
            start = 1e3 * pacing.start_by(
                [robots[index] for index in members], limit - len(members), first / 1e3, (first + deadline) / 1e3
            )
            if start <= now + 1e-9:
                break
            now = min([start, *due.values()])
        took = 5.4 + 5.2 * len(members)
        batches.append(Batch(members, now - free, now + took, now + took - first))
        now += took
        pacing.ran([robots[index] for index in members], took / 1e3, now / 1e3)
        for place, index in enumerate(members):
            del waiting[index]
            due[index] = now + absences[index](turn) + 0.3 * place
    return batches


def always(ms):
    return lambda _: ms


def test_a_lone_robot_never_waits():
    assert not any(batch.waited for batch in simulate([always(1)]))


def test_robots_that_come_straight_back_settle_into_one_batch():
    settled = simulate([always(1)] * 8)[12:]
    assert {len(batch.members) for batch in settled} == {8}
    assert 8 * (len(settled) - 1) / (settled[-1].end - settled[0].end) > 1.65 / 10.6


@pytest.mark.parametrize("usual", [0.5, 2, 4])
def test_stragglers_leave_batches_ahead_of_serving_in_turn(usual):
    chance = random.Random(0)
    absences = [lambda _: usual + chance.expovariate(2) + chance.uniform(0, 10) * (chance.random() < 0.02)] * 8
    batched, in_turn = (simulate(absences, limit=limit, count=2000) for limit in (8, 1))
    rates = [sum(len(batch.members) for batch in each) / each[-1].end for each in (batched, in_turn)]
    assert rates[0] > 1.55 * rates[1]
    assert max(batch.latency for batch in batched) < 0.95 * max(batch.latency for batch in in_turn)


@pytest.mark.parametrize("ms", [20, 300])
def test_nobody_waits_for_a_slow_robot(ms):
    batches = simulate([always(1), always(ms)])
    assert not any(batch.waited for batch in batches if batch.members == [0])
    assert all(batch.waited <= 1.31 for batch in batches)


def test_a_robot_that_dies_is_waited_for_once_and_briefly():
    batches = simulate([always(1), lambda turn: 1 if turn < 20 else math.inf])
    assert len(batches[20].members) == 2 and 0 < batches[21].waited < 6
    assert not any(batch.waited for batch in batches[22:])


@pytest.mark.parametrize("options", [{"deadline": 12}, {"limit": 1}])
def test_no_wait_past_a_deadline_or_with_a_full_batch(options):
    assert any(batch.waited for batch in simulate([always(1)] * 4))
    assert not any(batch.waited for batch in simulate([always(1)] * 4, **options))
