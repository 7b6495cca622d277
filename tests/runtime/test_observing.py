import numpy as np
import pytest
import torch
import torch.nn.functional as F

import instanter
from instanter.demo import CHECKPOINT
from instanter.demo.episode import Episode
from instanter.demo.live import load
from instanter.runtime.calibration import read_calibration


def observation(seed):
    episode = Episode(seed)
    images, state = episode.observe()
    return {"images": images, "prompt": episode.prompt, "state": state}


def test_the_file_holds_what_each_matmul_was_given_in_every_step(tmp_path, monkeypatch):
    calls = [observation(0), observation(1) | {"prompt": "red"}]
    report = instanter.calibrate(CHECKPOINT, calls, tmp_path / "file", hardware="cpu", steps=3)
    found, policy = read_calibration(tmp_path / "file"), load("cpu", steps=3)
    assert (report["observations"], found.steps, found.fingerprint) == (2, 3, policy.fingerprint)

    names = {id(each): name.removesuffix(".weight") for name, each in policy._engine.sampler.model.named_parameters()}
    given, linear = {}, F.linear

    def spy(x, weight, bias):
        given.setdefault(names[id(weight)], []).append(x.flatten(0, 1))
        return linear(x, weight, bias)

    monkeypatch.setattr(F, "linear", spy)
    for seed, call in enumerate(calls):
        policy.predict(**call, seed=seed)
    assert len(given["expert.0.qkv"]) == 6
    np.testing.assert_equal(found.magnitudes, {name: torch.cat(x).abs().amax(0).numpy() for name, x in given.items()})


@pytest.mark.parametrize(
    ("calls", "options", "message"),
    [
        ([], {}, "not empty"),
        ([observation(0), observation(1) | {"state": [0.0]}], {}, "observation 1"),
        ([observation(0)], {"precision": "fp8"}, "leave out precision fp8"),
    ],
)
def test_a_refusal_writes_nothing(tmp_path, calls, options, message):
    with pytest.raises(instanter.InputError, match=message):
        instanter.calibrate(CHECKPOINT, calls, tmp_path / "file", hardware="cpu", steps=1, **options)
    assert not list(tmp_path.iterdir())
