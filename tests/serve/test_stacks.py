"""Real checkpoints over a real socket, with openpi's published client, against what the training stacks returned."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import cache

import numpy as np
import pytest
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from PIL import Image

import instanter
from instanter.serve import running
from tests.golden import CASES, ROOT, calls, load_options, read_case
from tests.serve.fakes import enqueue, http

# openpi's client opens its socket in a way that websockets 17 warns of.
pytestmark = pytest.mark.filterwarnings("ignore:.*connect:DeprecationWarning")
ALOHA, LIBERO, SO101 = ROOT / "pi05-openpi-aloha", ROOT / "pi05-openpi-torch-libero", ROOT / "pi05-lerobot-so101"


@cache
def loaded(case, **options):
    return instanter.load_model(case / "checkpoint", hardware="cpu", max_batch=4, **load_options(case) | options)


def assert_golden(actions, expected, case):
    np.testing.assert_allclose(actions, expected, rtol=0, atol=read_case(case)["tolerance_exact_resize"])


def as_its_stack_sends(case, call):
    images, state, prompt = call["images"], call["state"], call["prompt"]
    if "aloha" in case.name:
        frames = {name: frame.transpose(2, 0, 1) for name, frame in images.items()}
        return {"images": frames | {"cam_low": frames["cam_high"]}, "state": state.astype(float), "prompt": prompt}
    if "libero" in case.name:
        return {f"observation/{name}": value for name, value in (images | {"state": state}).items()} | {
            "prompt": prompt
        }
    floats = {
        f"observation.images.{name}": frame.transpose(2, 0, 1)[None] / np.float32(255) for name, frame in images.items()
    }
    return floats | {"observation.state": state[None], "task": prompt, "robot_type": "so101_follower"}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.parametrize("poll_ms", [0, 2])
def test_openpis_client_gets_the_golden_actions(case, poll_ms):
    with running(loaded(case), api_key="secret", poll_ms=poll_ms) as url:
        robot = WebsocketClientPolicy("127.0.0.1", int(url.rpartition(":")[2]), api_key="secret")
        assert robot.get_server_metadata()["spec"] == json.loads(json.dumps(asdict(loaded(case).spec)))
        assert robot.get_server_metadata().get("reset_pose") == ([0, -1.5, 1.5, 0, 0, 0] if case == ALOHA else None)
        for call, expected in calls(case):
            reply = robot.infer(as_its_stack_sends(case, call) | {"noise": call["noise"]})
            assert_golden(reply["actions"], expected, case)
        np.testing.assert_array_equal(robot.infer(call)["actions"], reply["actions"])
        assert reply["actions"].dtype == np.float32 and reply["fingerprint"] == loaded(case).fingerprint
        assert 0 < reply["policy_timing"]["infer_ms"] <= reply["server_timing"]["infer_ms"]


def test_droids_observation_and_an_error_that_leaves_the_client_connected(tmp_path):
    ranges = {"q01": [-2] * 8, "q99": [2] * 8}
    (tmp_path / "norm_stats.json").write_text(json.dumps({"norm_stats": {"state": ranges, "actions": ranges}}))
    policy, (call, _) = loaded(LIBERO, recipe="pi05_droid", statistics=tmp_path), next(calls(LIBERO))
    (outside, wrist), state = call["images"].values(), call["state"]
    observation = {
        "observation/wrist_image_left": wrist,
        "observation/exterior_image_1_left": outside,
        "observation/exterior_image_2_left": wrist,
        "observation/gripper_position": state[7],
        "observation/joint_position": state[:7],
        "prompt": "open",
        "seed": 1,
    }
    expected = policy.predict({"exterior_image_1_left": outside, "wrist_image_left": wrist}, "open", state, seed=1)
    with running(policy) as url:
        robot = WebsocketClientPolicy(url)
        with pytest.raises(RuntimeError, match="bad request: observation/joint_position: expected 7 values"):
            robot.infer(
                observation | {"observation/joint_position": state[:6], "observation/gripper_position": state[6:]}
            )
        np.testing.assert_array_equal(robot.infer(observation)["actions"], expected)


def test_a_recipe_declares_its_own_keys(tmp_path, join):
    keys = {"camera_keys": {"image": "rgb/top", "wrist_image": "rgb/hand"}, "state_keys": {"pose": 6, "fingers": 2}}
    (tmp_path / "robot.json").write_text(json.dumps({"version": 1, "extends": "pi0_libero", **keys}))
    case = ROOT / "pi0-openpi-libero-lora"
    call, expected = next(calls(case))
    images, state = call.pop("images"), call.pop("state")
    message = call | {
        "rgb/hand": images["wrist_image"],
        "rgb/top": images["image"],
        "fingers": state[6:],
        "pose": state[:6],
    }
    with running(loaded(case, recipe=tmp_path / "robot.json")) as url:
        assert_golden(join(url).ask(message)["actions"], expected, case)


def test_a_camera_that_was_left_out_at_load_is_not_dropped_in_silence(join):
    message = as_its_stack_sends(SO101, next(calls(SO101))[0])
    with running(loaded(SO101)) as url:
        reply = join(url).ask(message | {"observation.images.top": message["observation.images.front"]})
    assert reply.startswith("bad request: expected the cameras ['front', 'wrist']")


def test_robots_in_one_batch_get_what_they_would_alone(policy, join, monkeypatch):
    real, cases = loaded(ALOHA), list(calls(ALOHA))
    guidance = {"previous": cases[0][1][5:], "delay": 3, "horizon": 12, "schedule": "exp", "max_weight": 5.0}
    guided = real.predict(**cases[1][0], guidance=instanter.Guidance(**guidance))
    assert np.abs(guided - cases[1][1]).max() > 0.1
    cases.append((cases[1][0] | {"guidance": guidance}, guided))
    run = real.run
    monkeypatch.setattr(real, "run", lambda requests: (policy.batches.put(1), policy.gate.wait(), run(requests))[-1])
    policy.gate.clear()
    with running(real) as url, ThreadPoolExecutor() as pool:
        first, *robots = (join(url) for _ in range(5))
        first.send(cases[0][0])
        policy.next_batch()
        for robot, (call, _) in zip(robots, cases, strict=True):
            enqueue(url, robot, call)
        policy.gate.set()
        for reply, (_, expected) in zip(pool.map(lambda robot: robot.receive(), robots), cases, strict=True):
            assert reply["server_timing"]["batch"] == 4
            assert_golden(reply["actions"], expected, ALOHA)


def test_json_gets_the_golden_actions():
    call, expected = next(calls(SO101))
    file = io.BytesIO()
    Image.fromarray(call["images"]["front"]).save(file, "PNG")
    images = {"front": base64.b64encode(file.getvalue()).decode(), "wrist": call["images"]["wrist"].tolist()}
    body = call | {"images": images, "state": call["state"].tolist(), "noise": call["noise"].tolist(), "id": "x"}
    with running(loaded(SO101)) as url:
        reply = http("POST", url, "/infer", json=body).json()
    assert reply["id"] == "x"
    assert_golden(reply["actions"], expected, SO101)
