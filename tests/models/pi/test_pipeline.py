"""Options, recipes against checkpoints, and the checks of `encode`."""

import json
import shutil

import numpy as np
import pytest

import instanter
from instanter.errors import CheckpointError, InputError
from instanter.models.pi.pipeline import Pi0Pipeline, Pi05Pipeline
from tests.golden import CASES, ROOT, calls, load_options

ALOHA, LIBERO, SO101 = ROOT / "pi05-openpi-aloha", ROOT / "pi05-openpi-torch-libero", ROOT / "pi05-lerobot-so101"
PI0 = ROOT / "pi0-openpi-libero-lora"


def opened(case, checkpoint=None, **options):
    pipeline = Pi05Pipeline if case.name.startswith("pi05") else Pi0Pipeline
    return pipeline(checkpoint or case / "checkpoint", **load_options(case) | options)


def encode(case, pipeline=None, **changes):
    arguments = next(calls(case))[0] | changes
    return (pipeline or opened(case)).processor.encode(arguments["images"], arguments["prompt"], arguments["state"])


def recipe_file(folder, **fields):
    (folder / "robot.json").write_text(json.dumps({"version": 1, **fields}))
    return folder / "robot.json"


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_checkpoint_is_recognised_and_described_without_a_tokenizer(case):
    pipeline = opened(case, tokenizer=None)
    assert [kind for kind in (Pi0Pipeline, Pi05Pipeline) if kind.recognises(case / "checkpoint")] == [type(pipeline)]
    described = pipeline.describe()
    assert json.loads(json.dumps(described)) == described
    assert "not found" in described["tokenizer"]
    assert described["statistics"]["source"].startswith(str(case))
    with pytest.raises(CheckpointError, match="tokenizer="):
        pipeline.processor.prepare()


def test_aloha_is_described():
    described = opened(ALOHA).describe()
    assert (described["layout"], described["recipe"]) == ("openpi Orbax", "pi05_aloha")
    assert described["unused_inputs"] == ["cam_low"]
    assert set(described["joints"]) - set(described["relative_joints"]) == {"left_gripper", "right_gripper"}
    assert described["statistics"]["actions"]["mode"] == "quantiles"
    assert (described["conventions"]["adapter"], described["conventions"]["state_bins"]) == ("aloha", 14)


def test_a_config_that_contradicts_the_tensors_is_refused():
    with pytest.raises(CheckpointError, match=r"'pi0'.*pi05"):
        Pi0Pipeline(ALOHA / "checkpoint", recipe="pi0_aloha")


@pytest.mark.parametrize(
    ("case", "options", "message"),
    [
        (ALOHA, {"recipe": None}, "recipe=.*Likely: pi05_aloha, pi05_aloha_pen_uncap$"),
        (ALOHA, {"recipe": "pi0_aloha"}, "is for pi0, but .* holds pi05"),
        (ALOHA, {"recipe": "pi05_droid"}, r"assets/droid.*\['trossen'\]"),
        (ALOHA, {"recipe": "pi05_droid", "statistics": "trossen"}, "8 columns of state.* 14"),
    ],
)
def test_a_missing_or_contradicting_recipe_is_refused(case, options, message):
    with pytest.raises(CheckpointError, match=message):
        opened(case, **options)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        (SO101, {"recipe": "pi05_aloha"}),
        (SO101, {"lerobot_version": "0.3"}),
        (SO101, {"lerobot_version": "old"}),
        (SO101, {"base": "elsewhere"}),
        (LIBERO, {"lerobot_version": "0.4"}),
        (LIBERO, {"steps": 0}),
        (LIBERO, {"steps": 2.5}),
        (LIBERO, {"steps": True}),
        (LIBERO, {"cameras": ["front"]}),
        (LIBERO, {"tokenizer": 3}),
        (LIBERO, {"statistics": ""}),
        (LIBERO, {"float_range": True}),
    ],
)
def test_a_wrong_or_inapplicable_option_is_refused(case, options):
    with pytest.raises(InputError, match=next(iter(options))):
        opened(case, **options)


def test_steps():
    assert [opened(LIBERO).steps, opened(LIBERO, steps=3).steps] == [10, 3]
    assert opened(ROOT / "pi0-lerobot-relative").steps == 6


def test_a_users_recipe_with_statistics_from_elsewhere_gives_the_same_actions(tmp_path):
    shutil.copytree(LIBERO / "checkpoint", tmp_path / "bare", ignore=shutil.ignore_patterns("assets"))
    robot = {"model": "pi05", "horizon": 10, "cameras": ["image", "wrist_image"], "joints": 7, "state": 8}
    recipe = recipe_file(tmp_path, **robot, relative=[], state_in_prompt=False)
    options = {"hardware": "cpu", "recipe": recipe, "tokenizer": LIBERO / "tokenizer", "float_range": (0, 1)}
    with pytest.raises(CheckpointError, match=r"no statistics.*statistics="):
        instanter.load_model(tmp_path / "bare", **options)
    statistics = LIBERO / "checkpoint/assets/physical-intelligence/libero"
    policy = instanter.load_model(tmp_path / "bare", statistics=statistics, **options)
    arguments, expected = next(calls(LIBERO))
    arguments["images"] = {name: frame.transpose(2, 0, 1) / 255 for name, frame in arguments["images"].items()}
    np.testing.assert_allclose(policy.predict(**arguments), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("key", ["action_horizon", "chunk_size"])
def test_a_saved_horizon_must_be_the_recipes(tmp_path, key):
    checkpoint = shutil.copytree(LIBERO / "checkpoint", tmp_path / "copy")
    (checkpoint / "config.json").write_text(json.dumps({key: 25, "num_inference_steps": 4}))
    with pytest.raises(CheckpointError, match=r"horizon of 10.*says 25"):
        opened(LIBERO, checkpoint)
    pipeline = opened(LIBERO, checkpoint, recipe=recipe_file(tmp_path, extends="pi05_libero", horizon=25))
    assert (pipeline.processor.spec.horizon, pipeline.steps) == (25, 4)


@pytest.mark.parametrize(("joints", "state", "message"), [(33, 8, "33 joints"), (7, 33, "33 values")])
def test_a_robot_wider_than_the_network_is_refused(tmp_path, joints, state, message):
    groups = {key: {"mean": [0] * n, "std": [1] * n} for key, n in (("state", state), ("actions", joints))}
    (tmp_path / "norm_stats.json").write_text(json.dumps({"norm_stats": groups}))
    recipe = recipe_file(tmp_path, extends="pi0_libero", joints=joints, state=state, relative=[])
    with pytest.raises(CheckpointError, match=message):
        opened(PI0, recipe=recipe, statistics=tmp_path)


def test_padded_statistics_leave_the_padding_zero_and_out_of_the_prompt(tmp_path):
    group = {"q01": [0] * 32, "q99": [1] * 8 + [0] * 24}
    (tmp_path / "norm_stats.json").write_text(json.dumps({"norm_stats": {"state": group, "actions": group}}))
    pipeline = opened(ALOHA, recipe="pi05_droid", statistics=tmp_path)
    images = dict.fromkeys(pipeline.processor.spec.cameras, np.zeros((8, 8, 3), np.uint8))
    observation = pipeline.processor.encode(images, "go", np.zeros(8))
    assert observation.state.tolist() == [-1] * 8 + [0] * 24
    text = "".join(map(pipeline.processor._tokenizer.piece, observation.tokens.tolist())).replace("▁", " ")
    assert "State: 0 0 0 0 0 0 0 0;" in text


def test_padded_statistics_of_a_wider_robot_are_pointed_out(tmp_path):
    assert opened(PI0).notices == ()
    (notice,) = opened(PI0, recipe=recipe_file(tmp_path, extends="pi0_libero", joints=6, relative=[])).notices
    assert "6 columns of actions" in notice
    assert "statistics for 7" in notice


def test_a_state_is_needed_exactly_when_it_is_used(tmp_path):
    assert not opened(LIBERO).processor.spec.uses_state
    assert encode(LIBERO, state=None).tokens.tolist() == encode(LIBERO).tokens.tolist()
    with pytest.raises(InputError, match="8 values"):
        encode(LIBERO, state=[0.0])
    relative = opened(LIBERO, recipe=recipe_file(tmp_path, extends="pi05_libero", relative=["dx"]))
    for case, pipeline in ((ALOHA, None), (PI0, None), (LIBERO, relative)):
        with pytest.raises(InputError, match="needs a state"):
            encode(case, pipeline, state=None)


def test_a_default_prompt_stands_in_only_for_none():
    pipeline = opened(ALOHA, recipe="pi05_aloha_pen_uncap")
    default, spelled, empty = (
        encode(ALOHA, pipeline, prompt=text).tokens.tolist() for text in (None, "uncap the pen", "")
    )
    assert default == spelled != empty


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (None, "needs a prompt"),
        (b"go", "bytes"),
        (["go"], "list"),
        ("\ud800", "Unicode"),
        ("go " * 200, "limit is 200"),
        ("go " * 100_000, "300000 characters"),
    ],
    ids=["none", "bytes", "list", "surrogate", "long", "huge"],
)
def test_a_bad_prompt_is_refused(prompt, message):
    with pytest.raises(InputError, match=message):
        encode(SO101, prompt=prompt)


def test_a_prompt_may_fill_the_limit_but_is_never_cut():
    pipeline = opened(PI0)
    assert len(encode(PI0, pipeline, prompt="7" * 46).tokens) == pipeline.processor.max_tokens == 48
    with pytest.raises(InputError, match="49 tokens"):
        encode(PI0, pipeline, prompt="7" * 47)


def test_a_frame_that_cannot_be_resized_is_refused_before_the_network():
    with pytest.raises(InputError, match="too narrow"):
        encode(LIBERO, images=dict.fromkeys(["image", "wrist_image"], np.zeros((1, 500, 3), np.uint8)))


def test_a_built_in_recipe_for_more_joints_than_ever_moved_is_refused(tmp_path):
    group = {"q01": [0] * 32, "q99": [1] * 7 + [0] * 25}
    (tmp_path / "norm_stats.json").write_text(json.dumps({"norm_stats": {"state": group, "actions": group}}))
    with pytest.raises(CheckpointError, match=r"has 14 joints.*statistics for 7"):
        opened(ALOHA, statistics=tmp_path)
    assert opened(ALOHA, statistics=tmp_path, recipe=recipe_file(tmp_path, extends="pi05_aloha")).notices
