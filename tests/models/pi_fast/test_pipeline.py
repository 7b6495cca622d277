import json
import shutil

import pytest

from instanter import CheckpointError, InputError
from instanter.models.pi.pipeline import Pi05Pipeline
from instanter.models.pi_fast.dialects import openpi_dialect
from instanter.models.pi_fast.pipeline import FastPipeline
from instanter.robots.lerobot.steps import PREPROCESSOR
from instanter.robots.recipe import load_recipe
from instanter.runtime.inspection import inspect_checkpoint
from tests import weights
from tests.fast import LEROBOT, OPENPI, observations, opened
from tests.golden import read_case

PROMPT, ACTIONS = "pi0_fast_prepare_state_tokenizer_processor_step", "action_tokenizer_processor"


def edited(parent, config=None, step=None, name=ACTIONS, model=LEROBOT / "checkpoint"):
    """A copy with changes to `config.json` and to the entry of the step of that `name`."""
    folder = weights.copy(model, parent)
    weights.edit_json(folder / "config.json", config or {})
    saved = json.loads((folder / PREPROCESSOR).read_text())
    saved["steps"] = [each | (step or {}) if each["registry_name"] == name else each for each in saved["steps"]]
    (folder / PREPROCESSOR).write_text(json.dumps(saved))
    return folder


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config": {"temperature": 0.5}}, "only greedy decoding"),
        ({"config": {"type": "pi0fast"}}, "LeRobot 0.3 or before"),
        ({"config": {"type": "pi05"}}, "describes pi05, but the tensors .* are pi0fast's"),
        ({"config": {"use_subtasks": True}}, "use_subtasks"),
        ({"config": {"n_action_steps": 9}}, "more than `chunk_size`"),
        ({"config": {"action_tokenizer_name": "lab/own"}}, "disagree on the action tokenizer"),
        ({"step": {"config": {"fast_skip_tokens": 128}}}, "disagree on `fast_skip_tokens`"),
        ({"step": {"config": {"bins": 3}}}, "bins"),
        ({"step": {"registry_name": "to_batch_processor"}, "name": PROMPT}, f"expected a step '{PROMPT}'"),
        ({"step": {"registry_name": "pi0_new_line_processor"}, "name": "to_batch_processor"}, "second prompt step"),
    ],
)
def test_what_lerobots_files_ask_for_and_we_lack_is_refused(tmp_path, changes, message):
    with pytest.raises(CheckpointError, match=message):
        opened(LEROBOT, edited(tmp_path, **changes), action_tokenizer=None)


def test_the_models_do_not_take_each_others_folders(tmp_path):
    name = "pi05_prepare_state_tokenizer_processor_step"
    with pytest.raises(CheckpointError, match="steps of Pi0-FAST"):
        Pi05Pipeline(edited(tmp_path, step={"registry_name": PROMPT}, name=name, model=weights.LEROBOT))
    with pytest.raises(CheckpointError, match="holds the tensors of pi05"):
        FastPipeline(weights.LEROBOT)
    with pytest.raises(CheckpointError, match=r"Likely recipes: pi0_fast_libero, pi0_fast_libero_low_mem_finetune$"):
        opened(OPENPI, recipe="pi0_libero")


@pytest.mark.parametrize("name", ["physical-intelligence/fast", "action_tokenizer"])
def test_the_saved_step_may_name_the_same_action_tokenizer_otherwise(tmp_path, name):
    folder = edited(tmp_path, step={"config": {"action_tokenizer_name": name}})
    shutil.copytree(LEROBOT / "action_tokenizer", folder / "action_tokenizer")
    assert opened(LEROBOT, folder, action_tokenizer=None).describe()["action_tokenizer"] == f"{folder}/action_tokenizer"


def test_the_steps_of_a_later_lerobot_are_understood(tmp_path, reference_data):
    folder = edited(tmp_path, {"fast_skip_tokens": 128, "use_relative_actions": False})
    for ours, theirs in (("policy_preprocessor", "pi0_fast_pre"), ("policy_postprocessor", "pi0_fast_post")):
        shutil.copyfile(reference_data / f"policies/lerobot-processors/{theirs}.json", folder / f"{ours}.json")
    assert opened(LEROBOT, folder).describe()["conventions"]["prompt"] == "fast"


def test_a_reply_whose_length_is_in_doubt_is_not_constrained(tmp_path):
    pipeline = opened(LEROBOT, folder := edited(tmp_path, {"n_action_steps": 2}))
    assert (pipeline.processor.spec.horizon, pipeline.processor.constrained) == (2, False)
    assert "in doubt" in pipeline.notices[-1]
    with pytest.raises(CheckpointError, match="cannot be constrained"):
        opened(LEROBOT, folder, constrain=True)


def test_an_opening_that_the_files_do_not_promise_is_stated(tmp_path):
    assert "constrain=False" in opened(LEROBOT, edited(tmp_path, {"validate_action_token_prefix": False})).notices[-1]


def test_lerobot_0_4_pads_the_state_and_darkens_the_bars():
    conventions = opened(LEROBOT, lerobot_version="0.4.4").describe()["conventions"]
    assert (conventions["state_bins"], conventions["bars"]) == (32, -3)


def test_the_opening_is_part_of_the_replys_budget_and_not_of_the_prompts(tmp_path):
    length = len(read_case(LEROBOT)["calls"][0]["token_ids"])
    folder = edited(tmp_path, step={"config": {"max_length": length}}, name="tokenizer_processor")
    pipeline, call = opened(LEROBOT, folder), observations(LEROBOT)[0]
    assert len(pipeline.processor.encode(**call).tokens) == pipeline.processor.max_tokens == length + 4
    assert (pipeline.steps, opened(LEROBOT, constrain=False).steps) == (45, 48)
    with pytest.raises(InputError, match=f"{length + 1} tokens with the state, but this policy's limit is {length}"):
        pipeline.processor.encode(**call | {"prompt": call["prompt"] + "."})


@pytest.mark.parametrize("options", [{"constrain": "no"}, {"action_tokenizer": 3}, {"lerobot_version": "0.6"}])
def test_a_bad_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        opened(OPENPI, **options)


@pytest.mark.parametrize("constrain", [True, False])
def test_inspecting_needs_neither_tokenizer(constrain):
    report = inspect_checkpoint(OPENPI / "checkpoint", recipe="pi0_fast_libero", constrain=constrain)
    assert (report["config"], report["spec"]["takes_guidance"]) == ("pi0fast", False)
    assert "physical-intelligence/fast (not found" in report["checkpoint"]["action_tokenizer"]
    assert "head" in [site["site"] for site in report["plan"]]


@pytest.mark.parametrize(
    ("text", "present", "black"),
    [
        ("extends: pi0_fast_droid", ["exterior_image_1_left", "wrist_image_left"], (1,)),
        ("extends: pi0_fast_droid", ["wrist_image_left"], (0, 1)),
        ("extends: pi0_fast_libero\ncameras: [top]", ["top"], (1, 2)),
        ("extends: pi0_fast_libero\nabsent_cameras: masked", ["image"], ()),
        ("extends: pi0_aloha\nmodel: pi0fast", ["cam_high"], ()),
    ],
)
def test_where_openpi_puts_black_pictures(tmp_path, text, present, black):
    (tmp_path / "robot.yaml").write_text(f"version: 1\n{text}")
    assert openpi_dialect(load_recipe(tmp_path / "robot.yaml"), present).black == black


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: pi0_fast_droid\ncameras: [top, wrist]", "slots must be the cameras"),
        ("extends: pi0_fast_droid\nmodel: pi05", "slots is for pi0fast"),
        ("extends: pi05_libero\nmodel: pi0fast", "always has the state"),
    ],
)
def test_a_recipe_that_contradicts_itself_is_refused(tmp_path, text, message):
    (tmp_path / "robot.yaml").write_text(f"version: 1\n{text}")
    with pytest.raises(CheckpointError, match=message):
        load_recipe(tmp_path / "robot.yaml")
