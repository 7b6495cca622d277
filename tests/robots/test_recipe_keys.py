"""The part of a recipe that only a server reads."""

import json

import pytest

from instanter.errors import CheckpointError
from instanter.robots.recipe import built_in_names, load_recipe


def droid(folder, **fields):
    (folder / "robot.json").write_text(json.dumps({"version": 1, "extends": "pi05_droid", **fields}))
    return load_recipe(folder / "robot.json")


def test_only_the_recipes_that_openpi_gives_a_reset_pose_have_one():
    poses = {name: pose for name in built_in_names() if (pose := load_recipe(name).reset_pose)}
    names = ["pi0_aloha", "pi05_aloha", "pi0_aloha_towel", "pi0_aloha_tupperware"]
    assert poses == dict.fromkeys(names, [0, -1.5, 1.5, 0, 0, 0])  # noqa: RUF024


def test_inherited_keys_lapse_with_what_they_describe(tmp_path):
    cameras, state = droid(tmp_path, cameras=["top"]), droid(tmp_path, state=9)
    assert (cameras.camera_keys, list(cameras.state_keys.values())) == ({}, [7, 1])
    assert (len(state.camera_keys), state.state_keys) == (2, {})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"camera_keys": {"wrist_image_left": "wrist"}}, "a key for each of"),
        ({"cameras": ["top"], "camera_keys": {"top": "a", "side": "b"}}, "a key for each of"),
        ({"state_keys": {"arm": 6, "hand": 1}}, "add up to 7, but the state has 8"),
        ({"cameras": ["top", "side"], "camera_keys": {"top": "a", "side": "a"}}, r"\['a'\] twice"),
    ],
)
def test_keys_must_fit_the_robot(tmp_path, fields, message):
    with pytest.raises(CheckpointError, match=message):
        droid(tmp_path, **fields)
