from functools import partial
from itertools import chain, repeat

import numpy as np
import pytest

import instanter
from instanter.client import Controller, SimulatedClock
from instanter.demo import CHECKPOINT
from instanter.demo.episode import Episode
from instanter.demo.trials import Seeded, play, score


@pytest.fixture(scope="module")
def policy():
    return instanter.load_model(CHECKPOINT, hardware="cpu")


def scored(policy, count, *, misled=False, **options):
    clock = SimulatedClock(partial(np.random.default_rng(0).uniform, 0.02, 0.15))
    episodes = (Episode(seed, misled=misled) for seed in range(count))
    return score(list(play(Seeded(policy), episodes, clock=clock, **options)))


def assert_succeeds_smoothly(policy):
    result = scored(policy, 30)
    assert result["success_rate"] >= 0.9
    assert result["empty_ticks"] == 0
    assert result["step_p99"]["seams"] <= 1.2 * result["step_p99"]["inside"]


def test_the_checkpoint_is_small_and_whole(policy):
    assert sum(path.stat().st_size for path in CHECKPOINT.iterdir()) < 5e6
    assert (policy.spec.cameras, policy.spec.joint_names) == (("top",), ("x.pos", "y.pos"))
    assert policy.spec.horizon >= 30


def test_it_succeeds_smoothly_under_delay(policy):
    assert_succeeds_smoothly(policy)


@pytest.mark.gpu
def test_it_succeeds_smoothly_on_the_gpu():
    assert_succeeds_smoothly(instanter.load_model(CHECKPOINT))


def test_it_fails_with_the_wrong_prompts(policy):
    assert scored(policy, 30, misled=True)["success_rate"] < 0.2


def test_the_measures_show_the_faults_of_other_modes(policy):
    spliced = scored(policy, 30, mode="splice")["step_p99"]
    assert spliced["seams"] > 1.2 * spliced["inside"]
    assert scored(policy, 2, mode="blocking")["empty_ticks"] > 0


@pytest.mark.parametrize("spike", [0.3, 0.45])
def test_one_slow_call_causes_no_jump(policy, spike):
    def largest_step(*delays):
        episode, clock = Episode(5), SimulatedClock(chain(delays, repeat(0.04)).__next__)
        options = {"rate": 50, "hold": "repeat", "prompt": episode.prompt, "clock": clock}
        actions = []
        with Controller(Seeded(policy, 5), episode.observe, **options) as controller:
            while not episode.over:
                actions.append(controller.next_action())
                episode.step(actions[-1])
        return np.linalg.norm(np.diff(actions, axis=0), axis=1).max()

    assert largest_step(0.04, 0.04, spike) <= 1.5 * largest_step()
