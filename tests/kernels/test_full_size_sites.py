import pytest
import torch

from instanter.bench.generated import FULL, GeneratedPi
from instanter.runtime.binding import Binding
from instanter.runtime.inspection import example_inputs
from instanter.runtime.sampling import FlowSampler
from tests.device import DEVICE, DTYPE, assert_as_accurate_as_plain, target


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [("pi05", 2, 48, 10), ("pi05", 3, 200, 50), ("pi0", 1, 21, 30)], ids=str)
def test_every_full_size_site_with_its_chosen_kernel(shape):
    pipeline = GeneratedPi(shape[0], FULL, *shape[1:])
    with torch.device("meta"), torch.no_grad():
        model = pipeline.build()
        binding = Binding(model, target(), dry=True)
        FlowSampler(model, 1)(*example_inputs(model, pipeline.processor, shape[2]))
    for site, choice in binding.choices.items():
        op, args, keywords = site.example(DEVICE, DTYPE)
        result = choice.implementation.run(target(), choice.tiling, op, *args, **keywords)
        assert_as_accurate_as_plain(result, op, args, keywords)
