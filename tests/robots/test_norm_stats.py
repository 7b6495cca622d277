import json

import numpy as np
import pytest

from instanter.errors import CheckpointError
from instanter.robots.norm_stats import find_statistics, read_scaling


def write(folder, spreads=(1, 2, 3)):
    group = {"mean": [0] * len(spreads), "std": list(spreads), "q01": None, "q99": None}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "norm_stats.json").write_text(json.dumps({"norm_stats": {"state": group, "actions": group}}))
    return folder / "norm_stats.json"


def test_statistics_are_found_by_id_or_path(tmp_path):
    mine = write(tmp_path / "assets/me/arm")
    assert find_statistics(tmp_path, None, None) == mine
    droid = write(tmp_path / "assets/droid")
    assert find_statistics(tmp_path, "droid", None) == droid
    for given in ("me/arm", mine, mine.parent):
        assert find_statistics(tmp_path, "droid", given) == mine
    with pytest.raises(CheckpointError, match=r"no asset_id.*\['droid', 'me/arm'\]"):
        find_statistics(tmp_path, None, None)
    with pytest.raises(CheckpointError, match="no statistics file"):
        find_statistics(tmp_path, "droid", tmp_path / "elsewhere")


def test_another_robots_statistics_never_stand_in(tmp_path):
    write(tmp_path / "assets/droid")
    with pytest.raises(CheckpointError, match=r"assets/trossen.*\['droid'\].*statistics="):
        find_statistics(tmp_path, "trossen", None)


@pytest.mark.parametrize("extra", [[], [0, 0], [0] * 29, [7] * 29])
def test_padding_and_a_mixed_data_sets_columns_are_left_out(tmp_path, extra):
    scaling = read_scaling(write(tmp_path, [1, 2, 3, *extra]), "actions", "mean_std", 3, 32)
    np.testing.assert_allclose(scaling.restore(np.ones(3)), [1, 2, 3], atol=2e-6)


@pytest.mark.parametrize("width", [2, 4])
def test_statistics_of_another_width_are_refused(tmp_path, width):
    with pytest.raises(CheckpointError, match=f"{width} columns of state.*statistics for 3"):
        read_scaling(write(tmp_path), "state", "mean_std", width, 32)


def test_missing_quantiles_are_refused(tmp_path):
    with pytest.raises(CheckpointError, match="q01"):
        read_scaling(write(tmp_path), "state", "quantiles", 3, 32)


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"action": {}}', "no 'norm_stats'"), ('{"norm_stats": {"state": {}}}', "only for"), ('{"norm', "JSON")],
)
def test_other_files_are_refused(tmp_path, text, message):
    (tmp_path / "file.json").write_text(text)
    with pytest.raises(CheckpointError, match=message):
        read_scaling(tmp_path / "file.json", "actions", "mean_std", 3, 32)


@pytest.mark.parametrize(("name", "width"), [("pi05_libero", 7), ("aloha_agilex", 14), ("mixed_padded", 7)])
def test_real_quantiles_map_to_the_ends_of_the_range(reference_data, name, width):
    path = reference_data / "policies/openpi-norm-stats" / name / "norm_stats.json"
    stored = json.loads(path.read_text())["norm_stats"]["actions"]
    ends = read_scaling(path, "actions", "quantiles", width, 32).restore(np.array([[-1.0], [1.0]]))
    np.testing.assert_allclose(ends, [stored["q01"][:width], stored["q99"][:width]], atol=2e-6)
