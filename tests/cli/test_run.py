import json
import sys

import numpy as np
import pytest
import torch

import instanter


@pytest.fixture
def golden(cases):
    """A golden case's first call as arguments, its noise flag, and the actions that upstream gave."""

    def golden(name="pi05-lerobot-so101"):
        folder = cases / name
        case = json.loads((folder / "case.json").read_text())
        call = case["calls"][0]
        arguments = ["run", folder / "checkpoint", "--hardware", "cpu", "--prompt", call["prompt"]]
        for key, value in case["load"].items():
            value = folder / value if key == "tokenizer" else ",".join(value) if key == "cameras" else value
            arguments += [f"--{key}", value]
        for camera, file in call["images"].items():
            arguments += ["--image", f"{camera}={folder / file}"]
        arguments += ["--state", ",".join(map(str, call["state"]))]
        expected = pytest.approx(np.load(folder / call["actions"]), abs=case["tolerance"])
        return arguments, ["--noise", folder / call["noise"]], expected

    return golden


@pytest.mark.parametrize("name", ["pi05-lerobot-so101", "pi05-openpi-aloha", "pi0-openpi-libero-lora"])
def test_json_holds_upstreams_actions(cli, golden, name):
    arguments, noise, expected = golden(name)
    status, out, err = cli(*arguments, *noise, "--json")
    assert status == 0, err
    result = json.loads(out)
    assert np.array(result["actions"]) == expected
    assert len(result["joint_names"]) == len(result["actions"][0])


def test_output_files_and_table_agree(cli, golden, tmp_path):
    arguments, noise, expected = golden()
    for name in ("actions.npy", "actions.json"):
        status, out, err = cli(*arguments, *noise, "--output", tmp_path / name)
        assert (status, out) == (0, "") and name in err
    actions, result = np.load(tmp_path / "actions.npy"), json.loads((tmp_path / "actions.json").read_text())
    assert actions.dtype == np.float32 and actions == expected and result["actions"] == actions.tolist()
    header, *rows = cli(*arguments, *noise).out.splitlines()
    assert header.split() == ["step", *result["joint_names"]]
    assert np.loadtxt(rows)[:, 1:] == pytest.approx(actions, abs=1e-4)


def test_narrow_terminal_loses_no_number(cli, golden, monkeypatch):
    arguments, noise, _ = golden("pi05-openpi-aloha")
    wide = cli(*arguments, *noise).out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "unknown")
    monkeypatch.setenv("COLUMNS", "80")
    narrow = cli(*arguments, *noise).out
    blocks = [np.loadtxt(block.splitlines()[1:])[:, 1:] for block in narrow.split("\n\n")]
    assert len(blocks) > 1 and max(map(len, narrow.splitlines())) <= 80
    assert np.array_equal(np.hstack(blocks), np.loadtxt(wide.splitlines()[1:])[:, 1:])


def test_seed_repeats(cli, golden):
    arguments, _, _ = golden()
    first, again, other = (json.loads(cli(*arguments, "--json", "--seed", seed).out) for seed in (0, 0, 1))
    assert first == again != other


def test_stray_print_stays_out_of_the_json(cli, golden, monkeypatch):
    load_model = instanter.load_model
    monkeypatch.setattr(instanter, "load_model", lambda *args, **flags: print("chatter") or load_model(*args, **flags))
    arguments, noise, expected = golden()
    _, out, err = cli(*arguments, *noise, "--json")
    assert np.array(json.loads(out)["actions"]) == expected and "chatter" in err


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        (["--state", "-1,2"], "state"),
        (["--state", "nan,0,0,0,0,0"], "state"),
        (["--image", "front.png"], "NAME=FILE"),
        (["--image", "front=other.png"], "twice"),
        (["--option", "colour=red"], "colour"),
        (["--config", "pi5"], "pi05"),
        (["--hardware", "auto"], "--hardware cpu"),
    ],
)
def test_bad_input_writes_nothing(cli, golden, tmp_path, monkeypatch, extra, named):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, out, err = cli(*golden()[0], *extra, "--output", tmp_path / "actions.npy")
    assert (status, out) == (2, "") and named in err.rpartition("error: ")[2]
    assert not list(tmp_path.iterdir())
