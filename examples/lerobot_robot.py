"""Drive a LeRobot robot from a served policy. As a script, it drives an SO-101 whose cameras OpenCV can open.

python examples/lerobot_robot.py ws://localhost:8000 "pick up the cube" --port /dev/ttyACM0 --id arm --camera front=0
"""

import argparse

from instanter import InputError
from instanter.client import Controller, Limits, connect


def drive(robot, policy, prompt, *, rate, seconds, max_step, **options):
    """`robot` is connected and takes joint positions. Joints and cameras are matched to the policy's by name."""
    spec, reading = policy.spec, robot.get_observation()
    if set(spec.joint_names) != set(robot.action_features):
        raise InputError(f"the policy moves {list(spec.joint_names)}, but the robot has {list(robot.action_features)}")
    if others := [name for name in spec.joint_names if not name.endswith(".pos")]:
        raise InputError(f"expected joint positions, which can be held by repeating them; found {others}")
    if missing := [name for name in (*spec.cameras, *spec.state_names) if name not in reading]:
        raise InputError(f"the policy needs {missing}, but the robot reports {list(reading)}")

    def observe():
        reading = robot.get_observation()
        return {name: reading[name] for name in spec.cameras}, [reading[name] for name in spec.state_names]

    start, limits = {name: reading[name] for name in spec.joint_names}, Limits(max_step=max_step)
    with Controller(
        policy, observe, rate=rate, prompt=prompt, hold="repeat", start=start, limits=limits, **options
    ) as controller:
        for _ in range(round(seconds * rate)):
            robot.send_action(dict(zip(spec.joint_names, controller.next_action().tolist(), strict=True)))
        return controller.counters


def main():
    from lerobot.cameras.opencv import OpenCVCameraConfig
    from lerobot.robots.so_follower import SO101Follower, SO101FollowerConfig

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("prompt")
    parser.add_argument("--port", required=True, help="the arm's serial port")
    parser.add_argument("--id", required=True, help="the name under which the arm was calibrated")
    parser.add_argument("--camera", action="append", required=True, metavar="NAME=INDEX")
    parser.add_argument("--rate", type=int, default=30, help="the training data's frames a second")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--max-step", type=float, default=5, help="the most that a joint may move in one tick")
    given = parser.parse_args()
    cameras = {
        name: OpenCVCameraConfig(index_or_path=int(index), width=640, height=480, fps=given.rate)
        for name, index in (camera.split("=") for camera in given.camera)
    }
    config = SO101FollowerConfig(port=given.port, id=given.id, cameras=cameras)
    with connect(given.url) as policy, SO101Follower(config) as robot:
        print(drive(robot, policy, given.prompt, rate=given.rate, seconds=given.seconds, max_step=given.max_step))


if __name__ == "__main__":
    main()
