import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import pyarrow.parquet
import pytest

from instanter.errors import InputError
from instanter.robots.observations import read_observations
from instanter.robots.recording import Record, Recorder
from instanter.robots.spec import PolicySpec
from tests.golden import ROOT

DATASETS = ROOT / "lerobot-datasets"
NAMES = tuple(json.loads((DATASETS / "v3.0/meta/info.json").read_text())["features"]["action"]["names"])
SPEC = PolicySpec(cameras=("front", "wrist"), joint_names=NAMES, horizon=4, state_names=NAMES)

each_version = pytest.mark.parametrize("version", ["v3.0", "v2.1"])


def read(source, limit=None, **changes):
    return list(read_observations(source, replace(SPEC, **changes), limit=limit))


def copied(tmp_path, version):
    return shutil.copytree(DATASETS / version, tmp_path / version)


def edit_info(folder, change):
    info = json.loads((folder / "meta/info.json").read_text())
    change(info)
    (folder / "meta/info.json").write_text(json.dumps(info))


@each_version
def test_a_dataset_reads_as_lerobot_reads_it(version):
    found, expected = read(DATASETS / version), np.load(DATASETS / f"{version}.npz")
    assert [each["prompt"] for each in found] == expected["prompt"].tolist()
    np.testing.assert_array_equal(np.array([each["state"] for each in found]), expected["state"], strict=True)
    np.testing.assert_array_equal([each["images"]["wrist"] for each in found], expected["wrist"])
    # Builds of FFmpeg round differently on the way to RGB.
    np.testing.assert_allclose(np.array([each["images"]["front"] for each in found], int), expected["front"], atol=3)
    assert {frame.dtype.name for each in found for frame in each["images"].values()} == {"uint8"}


def test_rows_are_found_across_row_groups_and_batches(tmp_path, monkeypatch):
    folder = copied(tmp_path, "v3.0")
    for path in folder.glob("data/*/*.parquet"):
        pyarrow.parquet.write_table(pyarrow.parquet.read_table(path), path, row_group_size=7)
    monkeypatch.setattr("instanter.robots.datasets.files._BATCH", 2)
    np.testing.assert_array_equal([each["state"] for each in read(folder)], np.load(DATASETS / "v3.0.npz")["state"])


@pytest.mark.parametrize(("limit", "rows"), [(1, [6]), (3, [2, 6, 10]), (50, range(12))])
def test_a_limit_spreads_over_the_whole_source(limit, rows):
    states = np.load(DATASETS / "v3.0.npz")["state"]
    for source in (DATASETS / "v3.0", [{"images": {}, "state": state} for state in states]):
        np.testing.assert_array_equal([each["state"] for each in read(source, limit)], states[list(rows)])


def test_the_training_stacks_keys_name_the_features():
    (plain,) = read(DATASETS / "v3.0", 1)
    keys = {"base": "observation.images.front", "hand": "observation/wrist"}
    (keyed,) = read(
        DATASETS / "v3.0", 1, cameras=("hand", "base"), camera_keys=keys, state_keys={"action": 6, "state": 6}
    )
    np.testing.assert_array_equal(keyed["images"]["base"], plain["images"]["front"])
    np.testing.assert_array_equal(keyed["images"]["hand"], plain["images"]["wrist"])
    assert keyed["state"].shape == (12,)
    np.testing.assert_array_equal(keyed["state"][6:], plain["state"])


def test_what_the_policy_does_not_use_is_left_out():
    (found,) = read(DATASETS / "v2.1", 1, cameras=("wrist",), uses_state=False, state_names=("x",))
    assert (list(found["images"]), found["state"]) == (["wrist"], None)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cameras": ("top", "wrist")}, r"\['top', 'wrist'\].*observation.images.wrist.*images.front.*'top'"),
        ({"state_keys": {"observation/joints": 6}}, "observation/joints.*observation.state"),
        ({"state_names": NAMES[:5]}, r"expected 5 values.*\[6\]"),
        ({"state_names": NAMES[::-1]}, r"in the order \['gripper.pos'.*has \['shoulder_pan.pos'"),
    ],
)
def test_a_dataset_of_another_robot_is_refused_with_both_sides(changes, message):
    with pytest.raises(InputError, match=message):
        read_observations(DATASETS / "v3.0", replace(SPEC, **changes), limit=1)


def test_two_features_of_one_short_name_are_refused(tmp_path):
    folder = copied(tmp_path, "v2.1")
    edit_info(folder, lambda info: info["features"].update({"images.front": {"dtype": "image"}}))
    with pytest.raises(InputError, match="no one feature there stands for 'front'"):
        read(folder)


def test_an_unknown_version_is_refused(tmp_path):
    folder = copied(tmp_path, "v2.1")
    edit_info(folder, lambda info: info.update(codebase_version="v4.0"))
    with pytest.raises(InputError, match=r"v3\.0, v2\.1.*found v4\.0"):
        read(folder)


@each_version
@pytest.mark.parametrize("pattern", ["videos/**/*.mp4", "data/**/*.parquet", "meta/tasks.*", "meta/info.json"])
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:50])])
def test_a_missing_or_cut_file_is_an_input_error(tmp_path, version, pattern, damage):
    folder = copied(tmp_path, version)
    damage(max(folder.glob(pattern)))
    with pytest.raises(InputError, match=str(folder)):
        read(folder)


def test_a_video_that_ends_early_gives_no_other_frame(tmp_path):
    folder = copied(tmp_path, "v2.1")
    first, _, shortest = sorted(folder.glob("videos/**/*.mp4"))
    shutil.copy(shortest, first)
    with pytest.raises(InputError, match=r"expected a frame at 0\.100 s"):
        read(folder)


@pytest.mark.parametrize("module", ["av", "pyarrow.parquet"])
def test_a_missing_extra_says_what_to_install(monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=r"^[^\n]*pip install 'instanter\[dataset\]'$"):
        read(DATASETS / "v3.0")


def test_a_recording_gives_what_was_observed(tmp_path):
    recorder, chunk = Recorder(tmp_path, 10**6), np.zeros((4, 6), np.float32)
    for number in range(4):
        images = {"front": np.full((4, 5, 3), number, np.uint8)}
        recorder.write(Record(images, f"task {number}", [number], chunk, None, chunk, "weights"))
    found = read(tmp_path, 2)
    assert [list(each) for each in found] == [["images", "prompt", "state"]] * 2
    assert [(each["images"]["front"].max(), each["prompt"], *each["state"]) for each in found] == [
        (1, "task 1", 1),
        (3, "task 3", 3),
    ]


@pytest.mark.parametrize(
    ("source", "limit", "message"),
    [
        (DATASETS, 1, "a recording .* or a LeRobot dataset"),
        ([], 1, "not empty"),
        ({"images": {}}, 1, "a path or a list"),
        ([{"images": {}, "task": "x"}], 1, r"observation 0.*\['images', 'task'\]"),
        ([{"images": {}}], 0, "limit"),
    ],
)
def test_other_sources_are_refused(source, limit, message):
    with pytest.raises(InputError, match=message):
        read(source, limit)
