from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from instanter.errors import InputError
from instanter.robots.groot.poses import poses_of, transforms_of
from tests.models.groot.cases import (
    N17,
    PROCESSOR,
    ROBOT,
    copied,
    first_call,
    opened,
    read,
    replace_tensors,
    tensors_of,
)

GROUPS = read(Path(__file__).parent / "nvidia_groups.json")
"""A robot with every kind of group and two moments of state, and what NVIDIA's code gives for it."""
STATE, CHUNK = np.array(GROUPS["state"]), np.array(GROUPS["chunk"], np.float32)


def processor_with(tmp_path, switches):
    edits = {
        PROCESSOR: {ROBOT: GROUPS["modalities"]} | {f"processor_kwargs.{key}": on for key, on in switches.items()},
        "checkpoint/statistics.json": {"new_embodiment": GROUPS["statistics"]},
        "checkpoint/config.json": {"state_history_length": 2},
    }
    case, tensors, name = copied(N17, tmp_path, edits), tensors_of(N17), "action_head.state_encoder.layer1.W"
    replace_tensors(case, tensors | {name: torch.cat([tensors[name]] * 2, 1)})
    return opened(case).processor


def observe(processor, state=STATE):
    return processor.encode({"front": first_call(N17)["images"]["front"]}, "go", state)


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    return processor_with(tmp_path_factory.mktemp("robot"), GROUPS["runs"][0]["switches"])


@pytest.mark.parametrize("run", GROUPS["runs"], ids=lambda run: "+".join(filter(run["switches"].get, run["switches"])))
def test_every_kind_of_group_is_processed_as_nvidia_does(tmp_path, run):
    processor = processor_with(tmp_path, run["switches"])
    observation, encoded = observe(processor), np.array(run["encoded"])
    padded = np.pad(encoded, [(0, 0), (0, 132 - encoded.shape[1])]).ravel()
    np.testing.assert_allclose(observation.state, padded, rtol=0, atol=5e-6)
    chunk = np.pad(CHUNK, [(0, 37), (0, 132 - CHUNK.shape[1])], constant_values=np.nan)
    np.testing.assert_allclose(processor.decode(chunk, observation), run["actions"], rtol=0, atol=5e-6)


def test_the_spec_names_groups_and_moments(processor):
    spec = processor.spec
    assert spec.state_groups == {"arm": 3, "turn": 2, "force": 2, "hand": 9, "tool": 6, "frame": 16}
    assert (spec.state_names[0], spec.state_names[38], len(spec.state_names)) == ("arm_0@-2", "arm_0", 76)
    assert (spec.joint_names[3], sum(spec.action_groups.values()), spec.horizon) == ("grip_0", 40, 3)
    assert spec.modalities["action"]["action_configs"] == GROUPS["modalities"]["action"]["action_configs"]


def test_earlier_actions_are_anchored_anew(processor):
    """Whatever the state has become, the target decodes to the same actions in robot units."""
    before = observe(processor)
    after = observe(processor, STATE + 0.004 * np.sin(np.arange(len(STATE))))
    actions = processor.decode(0.2 * CHUNK, before)
    target = processor.encode_actions(np.concatenate([actions, actions]), after)
    assert np.isnan(target[3:]).all()
    assert np.flatnonzero(np.isnan(target[:3]).any(0)).tolist() == [processor.spec.joint_names.index("grip_1")]
    # The random statistics of the other poses do not span proper rotations, so those are clipped.
    exact = [column for column, name in enumerate(processor.spec.joint_names) if not name.startswith(("hand", "frame"))]
    found = processor.decode(np.nan_to_num(target), after)
    np.testing.assert_allclose(found[:, exact], actions[:, exact], rtol=0, atol=1e-5)
    assert np.abs(target[:3, 0] - 0.2 * CHUNK[:, 0]).min() > 1e-3


def test_a_target_beyond_reach_is_the_nearest_within_it(processor):
    actions = processor.decode(CHUNK, observe(processor))
    actions[:, 0] += 1000
    assert processor.encode_actions(actions, observe(processor))[:, 0].tolist() == [1, 1, 1]


def test_the_clip_does_not_hide_an_overflow(processor):
    with np.errstate(invalid="ignore"):
        assert not np.isfinite(processor.decode(CHUNK * np.float32("inf"), observe(processor))).any()


@pytest.mark.parametrize(("group", "form"), [("hand", r"xyz\+rot6d"), ("frame", "matrix")])
def test_a_pose_of_zeros_is_refused(processor, group, form):
    state = np.where([name.startswith(group) for name in processor.spec.state_names], 0, STATE)
    with pytest.raises(InputError, match=f"{group}_0 to {group}_.* must be a pose as {form}"):
        observe(processor, state)


def test_ranges_come_from_the_statistics(processor):
    arm, reach = GROUPS["statistics"]["state"]["arm"], GROUPS["statistics"]["relative_action"]["reach"]
    state = STATE.copy()
    state[:3], state[38:41] = arm["min"], arm["max"]
    np.testing.assert_allclose(processor.state_places(state)[[0, 1, 2, 38, 39]], [0, 0, 0.5, 1, 1], atol=1e-9)
    np.testing.assert_allclose(processor.action_ranges()[:3], np.subtract(reach["max"], reach["min"]).max(0))


def test_rotations_are_scipys_from_none_to_past_half_a_turn():
    axes = Rotation.random(60, 0).apply([1, 0, 0])
    vectors = axes * np.resize([0, 1e-12, 1e-5, 1, np.pi - 1e-7, np.pi + 1e-7, 5, 9], 60)[:, None]
    expected = Rotation.from_rotvec(vectors)
    transforms = transforms_of(np.concatenate([axes, vectors], 1), "xyz+rotvec")
    np.testing.assert_allclose(transforms[:, :3, :3], expected.as_matrix(), atol=1e-12)
    shortest = Rotation.from_matrix(expected.as_matrix()).as_rotvec()
    np.testing.assert_allclose(poses_of(transforms, "xyz+rotvec"), np.concatenate([axes, shortest], 1), atol=1e-12)
    for form in ("xyz+rot6d", "matrix"):
        np.testing.assert_allclose(transforms_of(poses_of(transforms, form), form), transforms, atol=1e-12)
