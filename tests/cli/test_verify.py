import json

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def verify(cli, cases):
    case = cases / "pi05-lerobot-so101"
    model = (case / "checkpoint", "--tokenizer", case / "tokenizer", "--hardware", "cpu", "--precision", "bf16")
    source = ("--observations", cases / "lerobot-datasets/v3.0", "--limit", 4)
    return lambda *flags: cli("verify", *model, "--cameras", "front,wrist", "--steps", 2, *source, *flags)


def orange(path):
    with Image.open(path) as picture:
        return (np.asarray(picture) == (240, 110, 70)).all(-1).any()


def test_within_the_budget_it_exits_0(verify, tmp_path):
    status, out, _ = verify("--budget", 0.2, "--plot", tmp_path / "plot.png")
    assert status == 0
    assert "bf16 on cpu against float32 on cpu, 4 observations" in out
    assert out.count("gripper.pos") == 2
    assert "Passed: every joint is within 20%" in out
    assert not orange(tmp_path / "plot.png")


def test_over_the_budget_it_exits_1_and_still_reports(verify, tmp_path):
    status, out, _ = verify("--budget", 1e-5, "--json", "--plot", tmp_path / "plot.png")
    report = json.loads(out)
    assert (status, report["passed"], report["first_divergence"]) == (1, False, "vision")
    assert all(0 < joint["mean"] < joint["p99"] <= joint["worst"] for joint in report["joints"])
    assert len(report["state"]) == 6
    assert orange(tmp_path / "plot.png")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--plot", "plot.svg"], "--plot takes a .png"),
        (["--observations", "nowhere"], "expected a recording"),
        (["--limit", 0], "limit"),
        (["--option", "budget=0.5"], "use --budget"),
    ],
)
def test_bad_input_exits_2(verify, flags, message):
    status, out, err = verify(*flags)
    assert (status, out) == (2, "")
    assert message in err
