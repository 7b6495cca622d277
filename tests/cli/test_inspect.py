import json

import pytest
import torch


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def leaves(value):
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


@pytest.mark.parametrize(
    ("case", "flags"), [("pi05-openpi-aloha", ["--recipe", "pi05_aloha"]), ("pi05-lerobot-so101", [])]
)
def test_text_shows_what_json_holds(cli, cases, case, flags):
    arguments = ["inspect", cases / case / "checkpoint", *flags]
    status, out, err = cli(*arguments, "--json")
    assert status == 0, err
    report, text = json.loads(out), cli(*arguments).out
    assert (report["config"], report["hardware"], report["hardware_detected"]) == ("pi05", "sm90", False)
    assert "Kernel plan for sm90 (not detected here) in bf16" in text
    shown = [report["spec"], report["notices"], report["checkpoint"], [site["site"] for site in report["plan"]]]
    for leaf in leaves(shown):
        if isinstance(leaf, str | float):
            assert (leaf if isinstance(leaf, str) else f"{leaf:.5g}") in text


def test_unused_inputs_are_listed(cli, cases):
    out = cli("inspect", cases / "pi05-openpi-aloha" / "checkpoint", "--recipe", "pi05_aloha", "--hardware", "cpu").out
    (line,) = (line for line in out.splitlines() if "accepted but unused" in line)
    assert line.split()[3:] == ["cam_low"]
    assert "Kernel plan for cpu in float32" in out


def test_checkpoint_with_no_robot_asks_for_a_recipe(cli, cases):
    status, out, err = cli("inspect", cases / "pi05-openpi-aloha" / "checkpoint")
    assert (status, out) == (2, "") and "recipe" in err and "pi05_aloha" in err
