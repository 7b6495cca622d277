import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from instanter.cli import main
from instanter.demo import live


@pytest.fixture
def demo(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def demo(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["demo", *arguments])
        return stop.value.code or 0, *capsys.readouterr()

    return demo


def test_json_and_pictures(demo):
    status, out, err = demo("--hardware", "cpu", "--output", "new/folder", "--episodes", "2", "--json")
    result = json.loads(out)
    assert (status, result["hardware"], result["episodes"]) == (0, "cpu", 2)
    assert result["success_rate"] == err.count("caught after") / 2
    assert 0 < result["latency_ms"]["median"] <= result["latency_ms"]["p99"]
    with Image.open(result["gif"]) as gif, Image.open(result["plot"]) as plot:
        assert (gif.format, plot.format) == ("GIF", "PNG") and gif.n_frames > 25
        first = np.array(gif.convert("RGB"))
        gif.seek(10)
        assert (np.array(gif.convert("RGB")) != first).any()
        assert len(plot.getcolors(1 << 24)) > 100


def test_without_a_gpu_it_says_that_it_uses_the_cpu(demo, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, out, err = demo("--episodes", "1")
    assert status == 0 and "Using the CPU" in err
    assert all(words in out for words in ("demonstration task", "Success rate", "of 1 episodes", "ms median"))
    assert sorted(path.name for path in (tmp_path / "instanter-demo").iterdir()) == ["demo.gif", "joints.png"]


def test_a_gpu_that_is_asked_for_is_not_replaced(demo, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, out, err = demo("--hardware", "sm90")
    assert (status, out) == (2, "") and "no CUDA GPU" in err


def test_an_output_that_is_a_file_is_refused(demo, tmp_path):
    (tmp_path / "taken").touch()
    status, out, err = demo("--hardware", "cpu", "--output", "taken")
    assert (status, out) == (2, "") and "cannot make the folder" in err


@pytest.mark.parametrize(("seconds", "rate"), [(0.03, 50), (0.6, 10)])
def test_a_slow_machine_slows_the_simulator(monkeypatch, seconds, rate):
    calls = []
    monkeypatch.setattr(live, "time", SimpleNamespace(monotonic=lambda: seconds * len(calls)))
    assert live.bearable_rate(SimpleNamespace(predict=lambda *given: calls.append(given))) == pytest.approx(rate)
