import pytest

from instanter.bench.generated import FULL, GeneratedPi
from instanter.bench.stages import planned_stages
from instanter.kernels.selection import choose
from instanter.kernels.tuning_tables import table_for
from tests.device import assert_as_accurate_as_plain, example, portable_target, target

SHAPES = [("pi05", 2, 48, 10, 1), ("pi05", 3, 200, 50, 1), ("pi0", 1, 21, 30, 1), ("pi05", 2, 64, 10, 8)]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize("gpu", [target, portable_target])
@pytest.mark.parametrize(("variant", "views", "tokens", "chunk", "batch"), SHAPES)
def test_every_full_size_site_with_its_chosen_kernel(variant, views, tokens, chunk, batch, gpu, precision):
    plan = planned_stages(GeneratedPi(variant, FULL, views, tokens, chunk), gpu(), precision, tokens, batch)
    table = table_for(gpu().arch, precision)
    for site in dict.fromkeys(site for sites in plan.values() for site in sites):
        choice, (op, args, keywords) = choose(site, gpu(), table), example(site)
        result = choice.implementation.run(gpu(), choice.tiling, op, *args, **keywords)
        assert_as_accurate_as_plain(result, op, args, keywords)
