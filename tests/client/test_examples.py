from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import instanter
from examples import gymnasium_loop, lerobot_robot
from instanter import InputError, PolicySpec
from instanter.client import SimulatedClock
from instanter.serve import running
from tests import golden
from tests.client.rig import Ramp


class Arm:
    """LeRobot's `Robot` as far as the example uses it. Its joints are not in the policy's order."""

    def __init__(self):
        self.joints = {"wrist.pos": 200.0, "elbow.pos": 100.0}
        self.action_features = dict.fromkeys(self.joints, float)

    def get_observation(self):
        return {**self.joints, "spare": None, "top": np.zeros((4, 4, 3), np.uint8)}

    def send_action(self, action):
        self.joints.update(action)
        return action


def arm_policy(**changes):
    policy, names = Ramp(), ("elbow.pos", "wrist.pos")
    policy.spec = replace(PolicySpec(("top",), names, 30, names), **changes)
    return policy


def test_a_lerobot_robot_is_driven_by_name_within_its_step_limit():
    arm, policy = Arm(), arm_policy()
    counters = lerobot_robot.drive(arm, policy, "up", rate=50, seconds=1, max_step=0.5, clock=SimulatedClock(0.1))
    assert policy.calls[0]["state"].tolist() == [100, 200]
    assert (counters.ticks, counters.held, counters.limited) == (50, 5, 45)
    assert arm.joints == {"elbow.pos": 122.5, "wrist.pos": 222.5}


@pytest.mark.parametrize(
    "changes", [{"joint_names": ("joint_0", "joint_1")}, {"state_names": ("state_0",)}, {"cameras": ("front",)}]
)
def test_a_lerobot_robot_with_other_names_does_not_move(changes):
    arm = Arm()
    with pytest.raises(InputError, match=next(iter(changes.values()))[0]):
        lerobot_robot.drive(arm, arm_policy(**changes), "up", rate=50, seconds=1, max_step=5)
    assert arm.joints == Arm().joints


class Track(gymnasium.Env):
    """Starts anywhere, goes where it is told, and pays for each unit that the first joint rises."""

    def __init__(self, cameras=("top",), states=2, joints=2):
        pixels = spaces.Dict({name: spaces.Box(0, 255, (8, 8, 3), np.uint8) for name in cameras})
        self.observation_space = spaces.Dict({"pixels": pixels, "agent_pos": spaces.Box(-1e6, 1e6, (states,))})
        self.action_space = spaces.Box(-1e6, 1e6, (joints,))

    def observe(self):
        return {"pixels": self.observation_space["pixels"].sample(), "agent_pos": self.position.copy()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.integers(-50, 50, self.observation_space["agent_pos"].shape).astype(np.float32)
        return self.observe(), {}

    def step(self, action):
        assert action in self.action_space
        reward, self.position[: len(action)] = float(action[0] - self.position[0]), action
        return self.observe(), reward, False, False, {}


def test_gymnasium_episodes_lose_no_step_and_share_nothing():
    env = gymnasium.wrappers.TimeLimit(Track(), 37)
    totals = gymnasium_loop.run_episodes(env, Ramp(), "up", rate=50, hold="repeat", delay=0.1, seeds=range(3))
    assert list(totals) == [37, 37, 37]


def test_the_gymnasium_script_runs_against_a_server(capsys, monkeypatch):
    case, sizes = golden.ROOT / "pi05-lerobot-one-camera", {"cameras": ["front"], "states": 9, "joints": 7}
    policy = instanter.load_model(case / "checkpoint", hardware="cpu", **golden.load_options(case))
    spec = gymnasium.envs.registration.EnvSpec("Track-v0", Track, max_episode_steps=5, kwargs=sizes)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with running(policy, port=0) as url:
        gymnasium_loop.main([url, spec.id, "go", "--rate", "20", "--hold", "repeat", "--episodes", "2"])
    rewards = [float(line.removeprefix("reward ")) for line in capsys.readouterr().out.splitlines()]
    assert len(rewards) == 2 and all(rewards)
