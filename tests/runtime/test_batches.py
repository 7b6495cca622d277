import numpy as np
import pytest

import instanter
from tests.golden import ROOT, calls, load_options, read_case


def load(case, **options):
    return instanter.load_model(case / "checkpoint", hardware="cpu", **load_options(case), **options)


@pytest.mark.parametrize("name", ["pi0-openpi-libero-lora", "pi05-openpi-aloha"])
def test_each_request_gets_its_own_result_beside_a_guided_and_a_broken_one(name):
    case = ROOT / name
    policy, (arguments, expected) = load(case, max_batch=5), zip(*calls(case), strict=True)
    guided = arguments[0] | {"guidance": instanter.Guidance(expected[1][5:], delay=3)}
    broken = arguments[1] | {"noise": np.full((50, 32), 3.4e38)}
    first, second, *rest = policy.run([policy.prepare(**call) for call in (guided, broken, *arguments)])
    tolerance = read_case(case)["tolerance_exact_resize"]
    np.testing.assert_allclose(first, policy.predict(**guided), atol=tolerance)
    assert isinstance(second, instanter.InstanterError)
    np.testing.assert_allclose(rest, expected, atol=tolerance)


def test_too_many_requests_and_another_policys_are_refused():
    case = ROOT / "pi05-openpi-torch-libero"
    policy, other, (call, _) = load(case), load(case), next(calls(case))
    assert policy.run([]) == []
    with pytest.raises(instanter.InputError, match="max_batch=1"):
        policy.run([policy.prepare(**call)] * 2)
    with pytest.raises(instanter.InputError, match="its own prepare"):
        policy.run([other.prepare(**call)])


def test_the_fingerprint_follows_the_weights_alone():
    case = ROOT / "pi0-openpi-libero-lora"
    assert load(case).fingerprint == load(case, precision="bf16", steps=3).fingerprint
    assert load(ROOT / "pi05-lerobot-0.4").fingerprint != load(ROOT / "pi05-lerobot-one-camera").fingerprint
