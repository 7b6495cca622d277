import pytest
import torch

from instanter.kernels.sites import ProjectSite
from instanter.ops import Project, RotatedHeads
from instanter.ops.fp8 import LARGEST, SCHEME, Fp8Project, Scheme, e4m3, operand

PER_TENSOR = Scheme(exponent=0, headroom=1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def linear(weight):
    op = Project(weight.shape[1], weight.shape[0]).requires_grad_(False)
    op.weight.copy_(weight)
    return op


def error(op, seen, x, scheme=SCHEME):
    return (Fp8Project(op, seen.abs().amax(0), scheme)(x) - op(x)).norm() / op(x).norm()


def test_rounding_is_to_nearest_even_and_saturates():
    given = torch.tensor([17, 19, 1.07, 2**-9, 2**-11, 449, -1e9, torch.inf])
    assert e4m3(given).tolist() == [16, 20, 1.125, 2**-9, 0, 448, -448, 448]
    assert e4m3(torch.tensor(torch.nan)).isnan()


def test_it_is_the_product_of_two_fp8_matrices_times_a_scale_for_each_row():
    x, weight = torch.randn(8, 64) * torch.rand(64) * 9, torch.randn(32, 64) * torch.rand(32, 1)
    s = SCHEME.scales(x.abs().amax(0))
    r = (weight * s).abs().amax(1) / 448
    left, right = (each.to(torch.float8_e4m3fn).double() for each in (x / s, weight * s / r[:, None]))
    found = Fp8Project(linear(weight), x.abs().amax(0))(x)
    torch.testing.assert_close(found, (left @ right.T * r).float(), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"norm": "layer", "bias": True, "activation": "silu"},
        {"norm": "gemma", "activation": "gelu_tanh", "gated": True},
        {"norm": "unit", "modulated": True, "rotated": RotatedHeads(2, 16)},
        {"bias": True, "residual": True, "gate": True},
    ],
)
def test_every_prologue_and_epilogue_is_kept(options):
    op, (x,), keywords = ProjectSite(40, 128, 64, **options).example("cpu", torch.bfloat16)
    magnitudes = operand(op.norm, x, keywords.get("modulation")).abs().amax((0, 1))
    found, plain = Fp8Project(op, magnitudes)(x, **keywords), op(x, **keywords).float()
    assert found.dtype == (torch.float32 if "residual" in options else torch.bfloat16)
    assert 0.005 < (found - plain).norm() / plain.norm() < 0.07


@pytest.mark.parametrize(("outlier", "gain"), [(5e4, 2), (1e5, 3)])
def test_outlier_channels_that_ruin_one_scale_for_the_tensor_cost_nothing(outlier, gain):
    sizes = torch.ones(256).index_fill(0, torch.tensor([3, 77, 200]), outlier)
    # As in trained networks, the weights make up for the channel's size, so the other channels still matter.
    op, (seen, x) = linear(torch.randn(64, 256) / sizes), torch.randn(2, 512, 256) * sizes
    assert error(op, seen, x) < 0.04
    assert error(op, seen, x, PER_TENSOR) > gain * error(op, seen, x)


def test_a_massive_token_costs_its_own_channel_and_no_other():
    op, (seen, x) = linear(torch.randn(64, 256)), torch.randn(2, 512, 256)
    seen[0, 5] = 1e5
    own = torch.arange(256) == 5
    assert error(op, seen, x * ~own) < 0.04 < error(op, seen, x * ~own, PER_TENSOR) / 2
    assert error(op, seen, x * own) > 0.5


def test_inputs_larger_than_any_calibrated_do_not_saturate():
    op, seen = linear(torch.randn(64, 256)), torch.randn(512, 256)
    assert error(op, seen, 10 * seen) < 0.04 < error(op, seen, 10 * seen, PER_TENSOR) / 2
    magnitudes = torch.logspace(-6, 4, 100)
    assert (magnitudes / SCHEME.scales(magnitudes)).max() == pytest.approx(LARGEST / SCHEME.headroom)


@pytest.mark.parametrize("asleep", [0, 1e-7])
def test_channels_that_calibration_saw_dead_may_wake(asleep):
    op, (seen, x) = linear(torch.randn(64, 256)), torch.randn(2, 512, 256)
    seen[:, :100] *= asleep
    assert error(op, seen, x) < 0.04


def test_zero_operands_and_zero_rows_give_zeros():
    weight = torch.randn(4, 16).index_fill(0, torch.tensor(2), 0)
    simulated = Fp8Project(linear(weight), torch.zeros(16))
    assert not simulated(torch.zeros(3, 16)).any()
    assert (simulated(torch.randn(3, 16)) == 0).all(0).tolist() == [False, False, True, False]
