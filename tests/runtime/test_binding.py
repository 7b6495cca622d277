import copy
from dataclasses import replace

import pytest
import torch

from instanter.bench.generated import FULL, GeneratedPi, random_weights
from instanter.hardware import GPUS
from instanter.kernels.selection import choose, read_table, write_table
from instanter.kernels.sites import ProjectSite
from instanter.layers.sizes import GemmaSizes, SiglipSizes
from instanter.models.pi.config import PiConfig
from instanter.models.pi.model import Pi
from instanter.runtime.binding import Binding
from instanter.runtime.inspection import kernel_plan
from instanter.runtime.sampling import FlowSampler
from tests.device import DEVICE, DTYPE, relative_error, target

TINY = PiConfig(
    vision=SiglipSizes(width=48, depth=1, heads=2, hidden=80, patch=4, image=8),
    language=GemmaSizes(width=64, depth=2, hidden=96, heads=4, head_size=16),
    expert=GemmaSizes(width=32, depth=2, hidden=64, heads=4, head_size=16),
    vocabulary=50,
)


@pytest.mark.parametrize("variant", ["pi0", "pi05"])
@torch.no_grad()
def test_a_bound_model_errs_no_more_than_twice_the_plain_one(variant):
    torch.manual_seed(0)
    exact = Pi(replace(TINY, variant=variant), horizon=5).to(DEVICE)
    exact.load_state_dict(dict(random_weights(exact, DEVICE)))
    plain, bound = (copy.deepcopy(exact).to(DTYPE) for _ in range(2))
    binding = Binding(bound, target())
    with torch.device(DEVICE):
        lengths = torch.tensor([7, 3], dtype=torch.int32)
        inputs = (
            torch.rand(2, 2, 8, 8, 3),
            torch.randint(50, (2, 7)),
            lengths,
            torch.randn(2, 32),
            torch.randn(2, 5, 32),
        )
    expected, by_plain, by_kernels = (FlowSampler(model, 2)(*inputs) for model in (exact, plain, bound))
    assert all(row["tuned"] for row in binding.plan())
    assert relative_error(by_kernels, expected) <= 2 * relative_error(by_plain, expected)


@pytest.mark.parametrize(("variant", "arch"), [("pi05", "sm90"), ("pi0", "sm90"), ("pi05", "rtx_sm89")])
def test_no_site_falls_back_at_full_size(variant, arch):
    assert arch in GPUS
    plan = {row["site"]: row for row in kernel_plan(GeneratedPi(variant, FULL, 3, 48, 50), arch, "bf16")}
    assert all(row["tuned"] for row in plan.values())
    assert [plan[f"{stack}.*.up"]["count"] for stack in ("vision.blocks", "language.blocks", "expert")] == [27, 17, 18]
    assert "128 rows or fewer" in plan["expert.*.up"]["declined"]["cublas"]


def test_a_stored_table_overrides_the_default(tmp_path):
    site = ProjectSite(500, 64, 64)
    write_table(tmp_path / "table.json", {site.key: ("triton matmul", {"rows": 16})})
    choice = choose(replace(site, rows=512), target(), read_table(tmp_path / "table.json"))
    assert (choice.implementation.name, choice.tiling) == ("triton matmul", {"rows": 16})
    assert choose(site, target(), {}).implementation.name == "cublas"
