import json

import numpy as np
import pytest

import instanter
from tests.golden import ROOT, calls, load_options

CASE = ROOT / "pi05-lerobot-0.4"
FLAGS = ("--hardware", "cpu", "--tokenizer", CASE / "tokenizer", "--lerobot-version", "0.4")


@pytest.fixture
def recorded(tmp_path):
    """Calls with fresh noise, the second of them guided."""
    policy = instanter.load_model(CASE / "checkpoint", hardware="cpu", record=tmp_path / "log", **load_options(CASE))
    first, second = (call | {"noise": None} for call, _ in calls(CASE))
    actions = policy.predict(**first)
    return [actions, policy.predict(**second, guidance=instanter.Guidance(actions[3:], delay=2))]


def test_a_replay_gives_the_recorded_actions(cli, recorded, tmp_path):
    output = tmp_path / "actions.npy"
    outcome = cli("run", CASE / "checkpoint", *FLAGS, "--replay", tmp_path / "log", "--json", "--output", output)
    records = json.loads(outcome.out)["records"]
    assert [(each["difference"], each["same_weights"]) for each in records] == [(0, True)] * 2
    np.testing.assert_array_equal(np.load(output), recorded)


def test_other_settings_show_as_a_difference(cli, recorded, tmp_path):
    outcome = cli("run", CASE / "checkpoint", *FLAGS, "--replay", tmp_path / "log", "--steps", 2, "--json")
    assert all(each["difference"] > 0.01 for each in json.loads(outcome.out)["records"])


def test_other_weights_are_reported(cli, recorded, tmp_path, monkeypatch):
    monkeypatch.setattr(instanter.Policy, "fingerprint", "another")
    outcome = cli("run", CASE / "checkpoint", *FLAGS, "--replay", tmp_path / "log")
    assert "2 of 2 records were made with other weights" in outcome.err and "other" in outcome.out


def test_a_damaged_record_fails_the_command_but_not_the_others(cli, recorded, tmp_path):
    first, second = sorted((tmp_path / "log").iterdir())
    first.write_bytes(b"")
    outcome = cli("run", CASE / "checkpoint", *FLAGS, "--replay", tmp_path / "log")
    assert outcome.status == 2 and first.name in outcome.err and second.name in outcome.out


def test_a_replay_takes_no_other_input(cli, tmp_path):
    outcome = cli("run", CASE / "checkpoint", "--replay", tmp_path, "--seed", 0)
    assert outcome.status == 2 and "--replay goes with none of" in outcome.err
