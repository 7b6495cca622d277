"""Write a tiny dataset with LeRobot, and beside it what LeRobot reads back.

Run it once with LeRobot 0.6.1, which writes v3.0, and once with 0.3.3, which writes v2.1. `front` is a video and
`wrist` is pictures in parquet. Every frame differs from its neighbours, so a frame off by one is noticed.
"""

import shutil
from pathlib import Path

import numpy as np
from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION, LeRobotDataset

HERE = Path(__file__).parent
JOINTS = [f"{name}.pos" for name in ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll")]
JOINTS.append("gripper.pos")
EPISODES = [("pick up the red cube", 5), ("stack the mug", 4), ("pick up the red cube", 3)]
AXES = ["height", "width", "channels"]
FEATURES = {
    "observation.images.wrist": {"dtype": "image", "shape": (12, 16, 3), "names": AXES},
    "observation.images.front": {"dtype": "video", "shape": (64, 80, 3), "names": AXES},
    "observation.state": {"dtype": "float32", "shape": (6,), "names": JOINTS},
    "action": {"dtype": "float32", "shape": (6,), "names": JOINTS},
}


def blocks(random, size):
    return random.integers(0, 256, (4, 4, 3), np.uint8).repeat(size[0] // 4, 0).repeat(size[1] // 4, 1)


def write(root):
    shutil.rmtree(root, ignore_errors=True)
    dataset = LeRobotDataset.create("tests/tiny", fps=30, features=FEATURES, root=root, video_backend="pyav")
    random = np.random.default_rng(0)
    for number, (task, length) in enumerate(EPISODES):
        if number == 2 and CODEBASE_VERSION == "v3.0":  # Resuming starts new files; the first two episodes share one.
            dataset.finalize()
            dataset = LeRobotDataset.resume("tests/tiny", root=root, video_backend="pyav")
        for _ in range(length):
            frame = {
                key: blocks(random, shape) if len(shape := feature["shape"]) == 3 else random.uniform(5, 30, 6)
                for key, feature in FEATURES.items()
            }
            frame |= {key: frame[key].astype(np.float32) for key in ("observation.state", "action")}
            if CODEBASE_VERSION == "v3.0":
                dataset.add_frame(frame | {"task": task})
            else:
                dataset.add_frame(frame, task)
        dataset.save_episode()
    if CODEBASE_VERSION == "v3.0":
        dataset.finalize()
    shutil.rmtree(root / "images", ignore_errors=True)


def read_back(root):
    dataset = LeRobotDataset("tests/tiny", root=root, video_backend="pyav")
    rows = [dataset[index] for index in range(len(dataset))]
    frames = {
        name: np.stack([(row[f"observation.images.{name}"] * 255).round().byte().permute(1, 2, 0) for row in rows])
        for name in ("front", "wrist")
    }
    state = np.stack([row["observation.state"] for row in rows])
    np.savez_compressed(f"{root}.npz", **frames, state=state, prompt=[row["task"] for row in rows])


if __name__ == "__main__":
    write(HERE / CODEBASE_VERSION)
    read_back(HERE / CODEBASE_VERSION)
