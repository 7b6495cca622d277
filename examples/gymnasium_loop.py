"""Score a policy in a gymnasium environment, in simulated time, with the inference delay that a robot would see.

python examples/gymnasium_loop.py ws://localhost:8000 package:Task-v0 "reach the goal" --rate 50 --hold repeat

Observations are `{"pixels": {camera: frame}, "agent_pos": state}`, as in LeRobot's environments.
"""

import argparse

import gymnasium

from instanter.client import Controller, SimulatedClock, connect


def run_episodes(env, policy, prompt, *, rate, hold, delay, seeds):
    """Yields each episode's total reward. `rate` is the environment's steps a second, and `delay` is in seconds."""
    observation = {}

    def observe():
        return observation["pixels"], observation["agent_pos"]

    with Controller(policy, observe, rate=rate, prompt=prompt, hold=hold, clock=SimulatedClock(delay)) as controller:
        for seed in seeds:
            observation, _ = env.reset(seed=seed)
            controller.reset()
            total, terminated, truncated = 0.0, False, False
            while not (terminated or truncated):
                observation, reward, terminated, truncated, _ = env.step(controller.next_action())
                total += float(reward)
            yield total


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("environment")
    parser.add_argument("prompt")
    parser.add_argument("--rate", type=float, required=True)
    parser.add_argument("--hold", nargs="+", choices=["repeat", "zero"], required=True, help="one, or one a joint")
    parser.add_argument("--delay", type=float, default=0.05)
    parser.add_argument("--episodes", type=int, default=10)
    given = parser.parse_args(arguments)
    hold, seeds = given.hold if len(given.hold) > 1 else given.hold[0], range(given.episodes)
    with connect(given.url) as policy, gymnasium.make(given.environment) as env:
        for total in run_episodes(
            env, policy, given.prompt, rate=given.rate, hold=hold, delay=given.delay, seeds=seeds
        ):
            print(f"reward {total:.3f}")


if __name__ == "__main__":
    main()
