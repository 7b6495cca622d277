import copy
from dataclasses import replace

import pytest
import torch

from instanter.bench.generated import FULL, GeneratedPi, random_weights
from instanter.hardware import GPUS
from instanter.layers.sizes import GemmaSizes, SiglipSizes
from instanter.models.pi.config import PiConfig
from instanter.models.pi.model import Pi
from instanter.runtime.binding import Binding
from instanter.runtime.calibration import Calibration
from instanter.runtime.inspection import kernel_plan
from instanter.runtime.observing import observe
from instanter.runtime.quantising import quantiser
from instanter.runtime.sampling import FlowSampler
from tests.device import DEVICE, DTYPE, relative_error, require_fp8, target

TINY = PiConfig(
    vision=SiglipSizes(width=48, depth=1, heads=2, hidden=80, patch=4, image=8),
    language=GemmaSizes(width=64, depth=2, hidden=96, heads=4, head_size=16),
    expert=GemmaSizes(width=32, depth=2, hidden=64, heads=4, head_size=16),
    vocabulary=50,
)


def model_and_inputs(variant):
    torch.manual_seed(0)
    model = Pi(replace(TINY, variant=variant), horizon=5).to(DEVICE)
    model.load_state_dict(dict(random_weights(model, DEVICE)))
    with torch.device(DEVICE):
        lengths = torch.tensor([7, 3], dtype=torch.int32)
        pixels, tokens = torch.rand(2, 2, 8, 8, 3), torch.randint(50, (2, 7))
        return model, (pixels, tokens, lengths, torch.randn(2, 32), torch.randn(2, 5, 32))


def errors(exact, plain, inputs):
    """The error of the kernels, bound to a copy of `plain`, and that of `plain` itself."""
    bound = copy.deepcopy(plain)
    binding = Binding(bound, target())
    expected, *results = (FlowSampler(model, 2)(*inputs) for model in (exact, bound, plain))
    assert all(row["tuned"] for row in binding.plan())
    return (relative_error(result, expected) for result in results)


@pytest.mark.parametrize("variant", ["pi0", "pi05"])
@torch.no_grad()
def test_a_bound_model_errs_no_more_than_twice_the_plain_one(variant):
    exact, inputs = model_and_inputs(variant)
    ours, theirs = errors(exact, copy.deepcopy(exact).to(DTYPE), inputs)
    assert ours <= 2 * theirs


@torch.no_grad()
def fp8_errors(variant, outlier):
    exact, inputs = model_and_inputs(variant)
    for block in (*exact.language.blocks, *exact.expert):  # The same function, with two channels far above the rest.
        block.up.weight[[-1, -9]] *= outlier
        block.down.weight[:, [-1, -9]] /= outlier
    plain, largest = copy.deepcopy(exact).to(DTYPE), observe(exact)
    FlowSampler(exact, 2)(*inputs)
    quantise = quantiser(plain, Calibration("", 2, 2, (), {name: seen.cpu().numpy() for name, seen in largest.items()}))
    for name in list(dict(plain.named_parameters())):
        quantise(name)
    return errors(exact, plain, inputs)


@pytest.mark.parametrize("variant", ["pi0", "pi05"])
def test_fp8_kernels_err_like_the_simulation_and_survive_outlier_channels(variant):
    require_fp8()
    (ours, theirs), (ours_with_outliers, theirs_with_outliers) = (fp8_errors(variant, size) for size in (1, 1000))
    assert ours <= 1.5 * theirs < 0.15
    assert ours_with_outliers <= 1.5 * min(theirs, theirs_with_outliers)


@pytest.mark.parametrize(("variant", "arch"), [("pi05", "sm90"), ("pi0", "sm90"), ("pi05", "rtx_sm89")])
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_no_site_falls_back_at_full_size(variant, arch, precision):
    assert arch in GPUS
    plan = {row["site"]: row for row in kernel_plan(GeneratedPi(variant, FULL, 3, 48, 50), arch, precision)}
    assert all(row["tuned"] for row in plan.values())
    assert [plan[f"{stack}.*.up"]["count"] for stack in ("vision.blocks", "language.blocks", "expert")] == [27, 17, 18]
    assert "128 rows or fewer" in plan["action_out"]["declined"]["cublas"]
