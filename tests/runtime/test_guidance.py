import json

import numpy as np
import pytest
import torch

import instanter
from instanter import Guidance
from instanter.bench.generated import random_weights
from instanter.models.pi.model import Pi
from instanter.robots.scaling import Scaling
from instanter.runtime.sampling import FlowSampler
from tests.golden import CASES, ROOT, calls, load_options, read_case
from tests.runtime.test_binding import TINY


def load(case, **options):
    return instanter.load_model(case / "checkpoint", hardware="cpu", **load_options(case), **options)


@pytest.mark.parametrize("name", ["pi0-lerobot-relative", "pi05-lerobot-one-camera"])
def test_matches_lerobot_with_relative_actions_anchored_anew(name):
    case = ROOT / name
    policy, ((_, previous), (call, unguided)) = load(case), calls(case)
    for setting in json.loads((case / "guided.json").read_text()):
        expected = np.array(setting.pop("actions"))
        guidance = Guidance(previous[setting.pop("executed") :], **setting)
        assert np.abs(expected - unguided).max() > 1
        np.testing.assert_allclose(
            policy.predict(**call, guidance=guidance), expected, atol=read_case(case)["tolerance"]
        )


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.parametrize("steps", [1, 2])
def test_full_weight_lands_on_the_previous_chunk_in_robot_units(case, steps):
    """Here the last step's strength is `steps`, which cancels the miss exactly, for any adapter and anchor."""
    policy, (_, previous), (call, unguided) = load(case, steps=steps), *list(calls(case))[:2]
    guided = policy.predict(**call, guidance=Guidance(previous[2:6], delay=4))
    scale = np.abs(previous).max()
    assert np.abs(unguided[:4] - previous[2:6]).max() > 0.05 * scale
    np.testing.assert_allclose(guided[:4], previous[2:6], atol=1e-4 * scale)


@pytest.mark.parametrize("schedule", ["linear", "exp", "ones", "zeros"])
def test_steps_past_the_previous_chunk_get_no_weight(schedule):
    weights = Guidance(np.ones((3, 2)), delay=7, horizon=20, schedule=schedule).step_weights(10)
    np.testing.assert_array_equal(weights, [1] * 3 + [0] * 7)


def test_an_empty_previous_chunk_changes_nothing():
    policy, (call, _) = load(CASES[0], steps=2), next(calls(CASES[0]))
    nothing = Guidance(np.zeros((0, len(policy.spec.joint_names))), delay=3)
    np.testing.assert_array_equal(policy.predict(**call, guidance=nothing), policy.predict(**call))


def test_a_joint_that_never_moved_has_no_inverse():
    scaling = Scaling.lerobot("mean_std", np.array([1.0, 5.0]), np.array([2.0, 0.0]), 1e-8)
    np.testing.assert_array_equal(scaling.unrestore(np.array([[3.0, 5.1]])), [[1, np.nan]])


@torch.no_grad()
def test_the_paper_form_multiplies_the_miss_by_the_jacobian():
    torch.manual_seed(0)
    model = Pi(TINY, horizon=2).requires_grad_(False)
    model.load_state_dict(dict(random_weights(model, "cpu")))
    prefix = model.prefill(torch.randn(1, 4, 64), torch.ones(1, 3).int(), torch.tensor([3]), torch.zeros(1, 32))
    actions, target, weights = torch.randn(1, 2, 32), torch.randn(1, 2, 32), torch.rand(1, 2, 32)
    sampler, pulls = FlowSampler(model, 2, jacobian=True), (target, weights, torch.tensor([[3.0, 2.0]]))
    result, without = (each.denoise(prefix, actions, pulls) for each in (sampler, FlowSampler(model, 2)))

    nudges = 0.01 * torch.eye(64).view(64, 1, 2, 32)
    for time, strength, condition in zip((1, 0.5), (3, 2), sampler.conditions, strict=True):

        def clean(x, time=time, condition=condition):
            return x - time * model.step(prefix, x, condition)

        rows = torch.stack([(clean(actions + nudge) - clean(actions - nudge)).flatten() / 0.02 for nudge in nudges])
        pull = (rows @ (weights * (target - clean(actions))).flatten()).view(1, 2, 32)
        actions = actions - 0.5 * (model.step(prefix, actions, condition) - strength * pull)
    torch.testing.assert_close(result, actions, atol=5e-3, rtol=0)
    assert (result - without).abs().max() > 0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"previous": np.zeros(7)}, r"\[steps, joints\]"),
        ({"previous": np.zeros((4, 32))}, "7 joints, found 32"),
        ({"previous": np.full((4, 7), np.nan)}, "NaN"),
        ({"previous": np.full((4, 7), 1e300)}, "too large"),
        ({"delay": -1}, "delay"),
        ({"delay": 11}, "needs a horizon of at least that"),
        ({"previous": np.full((4, 7), "a")}, "array of numbers"),
        ({"horizon": 2.5}, "horizon"),
        ({"schedule": "cosine"}, "linear"),
        ({"max_weight": 0}, "max_weight"),
    ],
)
def test_bad_guidance_is_refused(arguments, message):
    case = ROOT / "pi05-openpi-torch-libero"
    with pytest.raises(instanter.InputError, match=message):
        load(case).predict(**next(calls(case))[0], guidance=Guidance(**{"previous": np.zeros((4, 7))} | arguments))
