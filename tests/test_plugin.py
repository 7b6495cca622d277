"""The example plug-in, installed by pip as an outside package."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import instanter
from instanter import registry
from instanter.cli import main

RANDOM = np.random.default_rng(0)
SHAPES = {"embedding": (256, 64), "see.weight": (64, 48), "feel.weight": (64, 2), "aim.weight": (8, 64)}
WEIGHTS = {name: RANDOM.normal(0, 0.1, shape).astype(np.float32) for name, shape in SHAPES.items()}
FRAME, PROMPT, STATE = RANDOM.integers(0, 256, (16, 16, 3), np.uint8), "wave", np.array([-0.5, 2.0])


def expected(gain):
    pooled = WEIGHTS["see.weight"] @ (FRAME / 127.5 - 1).reshape(16, 48).mean(0) + WEIGHTS["feel.weight"] @ STATE
    pooled += WEIGHTS["embedding"][list(PROMPT.encode())].sum(0)
    return STATE + gain * (WEIGHTS["aim.weight"] @ pooled).reshape(4, 2)


@pytest.fixture(scope="module")
def site(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("plugin")
    # pip builds in the source folder, so it gets a copy.
    source = shutil.copytree(pytestconfig.rootpath / "examples" / "plugin", folder / "source")
    offline = ["--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", folder / "site", source], check=True)
    return folder / "site"


@pytest.fixture
def checkpoint(site, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_targets", dict(registry._targets))
    monkeypatch.setattr(registry, "_plugins", {})
    monkeypatch.syspath_prepend(site)
    save_file(WEIGHTS, tmp_path / "reach.safetensors")
    return tmp_path


@pytest.mark.parametrize("config", [None, "reach"])
def test_load_model_runs_it(checkpoint, config):
    policy = instanter.load_model(checkpoint, config=config, hardware="cpu", gain=2)
    assert policy.predict({"front": FRAME}, PROMPT, STATE) == pytest.approx(expected(2), abs=1e-5)


def test_command_line_passes_its_option(checkpoint, capsys):
    np.save(checkpoint / "frame.npy", FRAME)
    observation = ["--image", f"front={checkpoint}/frame.npy", "--prompt", PROMPT, "--state", "-0.5 2"]
    with pytest.raises(SystemExit, match="0"):
        main(["run", str(checkpoint), *observation, "--hardware", "cpu", "--option", "gain=3", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert result["joint_names"] == ["shoulder", "elbow"]
    assert np.array(result["actions"]) == pytest.approx(expected(3), abs=1e-5)


def test_it_has_a_kernel_plan(checkpoint, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["inspect", str(checkpoint), "--hardware", "sm90", "--json"])
    assert {site["site"] for site in json.loads(capsys.readouterr().out)["plan"]} == {"see", "feel", "aim"}


@pytest.mark.gpu
def test_it_runs_on_the_kernels(checkpoint):
    policy = instanter.load_model(checkpoint)
    assert policy.predict({"front": FRAME}, PROMPT, STATE) == pytest.approx(expected(1), abs=0.02)
