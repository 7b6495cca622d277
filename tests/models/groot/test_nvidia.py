import shutil

import numpy as np
import pytest

import instanter
from instanter.errors import CheckpointError, InputError
from instanter.robots.groot.pictures import SquashedPictures
from tests.models.groot.cases import N16, N17, PROCESSOR, ROBOT, copied, first_call, opened, read, tensors_of

STATISTICS, SLOTS = "checkpoint/statistics.json", "checkpoint/embodiment_id.json"


def processing(**changes):
    return {PROCESSOR: {f"processor_kwargs.{key}": value for key, value in changes.items()}}


@pytest.fixture
def two_robots(tmp_path):
    robot = read(N17 / PROCESSOR)["processor_kwargs"]["modality_configs"]["new_embodiment"]
    others = {f"processor_kwargs.modality_configs.{name}": robot for name in ("libero_sim", "without_statistics")}
    return copied(
        N17, tmp_path, {PROCESSOR: others, STATISTICS: {"libero_sim": read(N17 / STATISTICS)["new_embodiment"]}}
    )


def test_of_several_embodiments_one_must_be_named(two_robots):
    with pytest.raises(InputError, match=r"embodiment= \(--embodiment\): libero_sim, new_embodiment$"):
        opened(two_robots, embodiment=None)
    with pytest.raises(InputError, match=r"'without_statistics', but .* only: libero_sim, new_embodiment$"):
        opened(two_robots, embodiment="without_statistics")
    assert opened(N17, embodiment=None).describe()["embodiment"] == "new_embodiment"


@pytest.mark.parametrize(("name", "slot"), [("NEW_EMBODIMENT", 10), ("libero_sim", 2), ("LIBERO_PANDA", 2)])
def test_an_embodiment_gets_its_own_slot_with_or_without_the_list(two_robots, name, slot):
    (two_robots / SLOTS).unlink()
    weights = dict(opened(two_robots, embodiment=name).weights("cpu"))
    assert weights["mix_in.weight"].equal(tensors_of(N17)["action_head.action_encoder.W2.W"][slot].T)


def test_an_embodiment_added_since_the_release_has_its_slot(tmp_path):
    case, name = copied(N17, tmp_path), "robocasa_gr1_tabletop"
    (case / SLOTS).unlink()
    for file in (PROCESSOR, STATISTICS):
        (case / file).write_text((case / file).read_text().replace("new_embodiment", name))
    assert opened(case, embodiment=name).describe()["embodiment_id"] == 10


def test_rows_that_are_not_consecutive_steps_are_announced(tmp_path):
    case = copied(N17, tmp_path, {PROCESSOR: {f"{ROBOT}.action.delta_indices": list(range(0, 32, 2))}})
    (notice,) = opened(case, letterbox=False).notices
    assert "for the steps [0, 2, 4," in notice


def test_the_checkpoints_own_ids_win(tmp_path):
    assert opened(copied(N17, tmp_path, {SLOTS: {"new_embodiment": 3}})).describe()["embodiment_id"] == 3


def test_the_processors_files_may_lie_in_a_folder(tmp_path):
    case = copied(N16, tmp_path)
    (case / "checkpoint/processor").mkdir()
    for file in (PROCESSOR, STATISTICS, SLOTS):
        shutil.move(case / file, case / "checkpoint/processor")
    assert opened(case).processor.spec == opened(N16).processor.spec


@pytest.mark.parametrize(
    ("case", "flag", "given", "shape", "stated"),
    [
        (N16, None, None, (252, 336), True),
        (N16, None, False, (252, 336), False),
        (N16, True, None, (252, 252), False),
        (N17, False, None, (256, 352), True),
        (N17, False, True, (256, 256), False),
        (N17, True, False, (256, 352), False),
    ],
)
def test_the_letterbox_follows_the_option_then_the_flag(tmp_path, case, flag, given, shape, stated):
    case = copied(case, tmp_path, {} if flag is None else processing(letter_box_transform=flag))
    pipeline = opened(case, letterbox=given)
    assert pipeline.processor.resizing.shape(480, 640) == shape
    assert ["letterbox=True" in notice for notice in pipeline.notices] == [True] * stated


def test_without_albumentations_n16_letterboxes_and_squashes(tmp_path):
    edits = processing(use_albumentations=False, image_target_size=[224, 280], image_crop_size=[200, 250])
    resizing = opened(copied(N16, tmp_path, edits), letterbox=None).processor.resizing
    assert isinstance(resizing, SquashedPictures)
    assert (resizing.letterbox, resizing.filter, resizing.crop) == (True, "bilinear", (200, 250))
    assert resizing.shape(480, 640) == (224, 280)


def test_sizes_stand_in_for_the_edge_and_the_fraction(tmp_path):
    edits = processing(
        shortest_image_edge=None, crop_fraction=None, image_target_size=[320, 320], image_crop_size=[240, 240]
    )
    resizing = opened(copied(N17, tmp_path, edits)).processor.resizing
    assert (resizing.short_side, resizing.crop_fraction) == (320, 0.75)
    assert "kept their aspect ratio" in opened(tmp_path / "case", letterbox=False).notices[0]


def test_settings_without_effect_load(tmp_path):
    (notice,) = opened(copied(N17, tmp_path, processing(use_mean_std=True, use_depth=False, mirror=None))).notices
    assert "use_mean_std is set" in notice


def test_earlier_frames_are_cameras_of_their_own(tmp_path):
    processor = opened(copied(N17, tmp_path, {PROCESSOR: {f"{ROBOT}.video.delta_indices": [-15, 0]}})).processor
    assert processor.spec.cameras == ("front@-15", "wrist@-15", "front", "wrist")
    assert processor.max_tokens == 4 * 64 + 256
    call = first_call(N17)
    with pytest.raises(InputError, match=r"got \['front', 'wrist'\]\. .* 15 steps ago$"):
        processor.encode(**call)
    frames = {name: np.full((8, 8, 3), index, np.uint8) for index, name in enumerate(processor.spec.cameras)}
    observation = processor.encode(**call | {"images": dict(reversed(frames.items()))})
    assert [frame[0, 0, 0] for frame in observation.frames] == [0, 1, 2, 3]


def test_an_excluded_state_still_anchors_the_actions(tmp_path):
    case, call = copied(N17, tmp_path, processing(exclude_state=True)), first_call(N17)
    observation = opened(case).processor.encode(**call)
    assert not observation.state.any()
    np.testing.assert_array_equal(observation.anchor, [*call["state"][:5], 0])
    with pytest.raises(InputError, match="needs a state"):
        opened(case).processor.encode(**call | {"state": None})
    unused = opened(copied(N17, tmp_path / "b", processing(exclude_state=True, use_relative_action=False))).processor
    assert not unused.spec.uses_state and not unused.encode(**call | {"state": None}).state.any()


ARM = "new_embodiment.relative_action.single_arm"
RELATIVE = {"rep": "RELATIVE", "type": "NON_EEF", "format": "DEFAULT"}


def arm_config(**changes):
    return {PROCESSOR: {f"{ROBOT}.action.action_configs": [RELATIVE | changes, RELATIVE | {"rep": "ABSOLUTE"}]}}


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        (processing(use_depth=True), "'processor_kwargs.use_depth' is unknown"),
        (processing(clip_actions=False), "'processor_kwargs.clip_actions' is unknown"),
        (processing(crop_fraction=1.5), "crop_fraction"),
        (processing(use_albumentations=False), "need image_target_size"),
        ({PROCESSOR: {"processor_class": "Gr00tN1d6Processor"}}, "but the model is Gr00tN1d7"),
        ({PROCESSOR: {f"{ROBOT}.tactile": {"modality_keys": ["skin"]}}}, "'tactile' is unknown"),
        ({PROCESSOR: {f"{ROBOT}.video.delta_indices": [0, -15]}}, "delta_indices must rise"),
        ({PROCESSOR: {f"{ROBOT}.video.modality_keys": ["front", "front"]}}, "names a key twice"),
        ({PROCESSOR: {f"{ROBOT}.state.delta_indices": [-1, 0]}}, "2 moments, but the network takes 1"),
        ({PROCESSOR: {f"{ROBOT}.state.modality_keys": ["single_arm", "base"]}}, "state > base: expected statistics"),
        ({PROCESSOR: {f"{ROBOT}.action.delta_indices": list(range(8))}}, "chunk's 8 steps, found 16"),
        ({PROCESSOR: {f"{ROBOT}.action.action_configs": [RELATIVE]}}, "2 modality_keys have 1 action_configs"),
        (arm_config(state_key="wrist"), "relative to 'wrist', but the state's groups are"),
        (arm_config(state_key="gripper"), "has 5 values, but the state's 'gripper'"),
        (arm_config(type="EEF", format="XYZ_ROT6D"), "of 9 values, but has 5"),
        (arm_config(format="XYZ_ROTVEC"), "must have the format DEFAULT"),
        (arm_config(rep="HYBRID"), "rep: Input should be"),
        ({"checkpoint/config.json": {"action_horizon": 8}}, "16 steps in a chunk, but the network has room for 8"),
        ({STATISTICS: {"new_embodiment": {}}}, "describes no robot in full"),
        ({STATISTICS: {"new_embodiment.relative_action": {}}}, "relative_action > single_arm: expected statistics"),
        ({STATISTICS: {f"{ARM}.min": [[0] * 4] * 16, f"{ARM}.max": [[1] * 4] * 16}}, "but 4 as a relative action"),
        ({STATISTICS: {f"{ARM}.max": [[-1000] * 5] * 16}}, "step 0: max is below min"),
        ({STATISTICS: {"new_embodiment.state.gripper.min": [float("nan")]}}, "NaN or infinite"),
        ({SLOTS: {"new_embodiment": 11}}, "id is 11, but there are 11 slots"),
        ({SLOTS: {"new_embodiment": -1}}, "id is -1"),
    ],
)
def test_files_that_do_not_say_what_to_do_are_refused(tmp_path, edits, message):
    with pytest.raises(CheckpointError, match=message):
        opened(copied(N17, tmp_path, edits))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"letterbox": "false"}, "True or False"),
        ({"embodiment": 10}, "must be a name"),
        ({"steps": 0}, "at least 1"),
        ({"base": "somewhere"}, "not a LeRobot folder"),
        ({"cameras": ["front"]}, "no option 'cameras'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        opened(N17, **options)


def test_other_versions_are_named(tmp_path):
    with pytest.raises(CheckpointError, match=r"config is 'groot', but .* describes groot_n17"):
        instanter.load_model(N17 / "checkpoint", config="groot", hardware="cpu")
    with pytest.raises(CheckpointError, match=r"N1\.5, which is not implemented"):
        opened(copied(N16, tmp_path, {"checkpoint/config.json": {"model_type": "gr00t_n1_5"}}))


def test_steps_and_float_frames_are_options():
    pipeline, call = opened(N17, steps=2, float_range=(0, 1)), first_call(N17)
    floats = {name: frame / 255 for name, frame in call["images"].items()}
    assert (opened(N17).steps, pipeline.steps) == (4, 2)
    np.testing.assert_array_equal(
        pipeline.processor.encode(**call | {"images": floats}).frames[0], call["images"]["front"]
    )


def test_nvidias_own_fixture_describes_a_libero_arm(reference_data, tmp_path):
    case = copied(N17, tmp_path)
    for path in (reference_data / "policies/groot-n1.7-fixture").glob("*.json"):
        shutil.copyfile(path, case / "checkpoint" / path.name)
    spec = opened(case, embodiment=None).processor.spec
    assert (spec.joint_names, spec.horizon) == (("x", "y", "z", "roll", "pitch", "yaw", "gripper"), 16)
