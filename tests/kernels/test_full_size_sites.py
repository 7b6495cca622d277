import pytest
import torch

from instanter.bench.generated import FULL, GeneratedPi
from instanter.runtime.binding import Binding
from instanter.runtime.inspection import example_inputs
from instanter.runtime.sampling import FlowSampler
from tests.device import DEVICE, DTYPE, assert_as_accurate_as_plain, target


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("variant", "views", "tokens", "chunk", "batch"),
    [
        ("pi05", 2, 48, 10, 1),
        ("pi05", 3, 200, 50, 1),
        ("pi0", 1, 21, 30, 1),
        ("pi05", 2, 64, 10, 4),
        ("pi05", 2, 64, 10, 8),
    ],
)
def test_every_full_size_site_with_its_chosen_kernel(variant, views, tokens, chunk, batch):
    pipeline = GeneratedPi(variant, FULL, views, tokens, chunk)
    with torch.device("meta"), torch.no_grad():
        model = pipeline.build()
        binding = Binding(model, target(), dry=True)
        FlowSampler(model, 1)(*example_inputs(model, pipeline.processor, tokens, batch))
    for site, choice in binding.choices.items():
        op, args, keywords = site.example(DEVICE, DTYPE)
        result = choice.implementation.run(target(), choice.tiling, op, *args, **keywords)
        assert_as_accurate_as_plain(result, op, args, keywords)
