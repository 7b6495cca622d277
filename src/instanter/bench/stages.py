"""A flow policy's stages as separate pieces of work, and the least time that each could take."""

from collections.abc import Callable
from typing import Any

import torch

from instanter.bench.timing import graph_ms
from instanter.models.pipeline import Pipeline, Processor
from instanter.runtime.inspection import example_inputs
from instanter.runtime.sampling import FlowSampler

Stages = dict[str, Callable[[], Any]]


def stages(sampler: FlowSampler, processor: Processor, tokens: int, batch: int = 1) -> Stages:
    """`denoise` is all of the sampler's steps."""
    model = sampler.model
    pixels, ids, lengths, state, noise, pulls = example_inputs(model, processor, tokens, batch, sampler.steps)
    pictures = model.encode(pixels)
    prefix = model.prefill(pictures, ids, lengths, state)
    return {
        "vision": lambda: model.encode(pixels),
        "prefix": lambda: model.prefill(pictures, ids, lengths, state),
        "denoise": lambda: sampler.denoise(prefix, noise, pulls),
    }


def ceilings() -> tuple[float, float]:
    """This GPU's bf16 operations and bytes read a second, from a large product and a large sum."""
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    vector = torch.randn(1 << 28, device="cuda")
    return 2e3 * 8192**3 / graph_ms(lambda: matrix @ matrix, 5), 1e3 * vector.nbytes / graph_ms(vector.sum, 5)


def floors_ms(pipeline: Pipeline, arch: str, tokens: int) -> dict[str, float]:
    """For each stage, the sum over its sites of the time for the arithmetic or for reading the weights, whichever is
    longer."""
    from instanter.kernels.target import Target
    from instanter.runtime.binding import Binding

    operations_a_second, bytes_a_second = ceilings()
    floors = {}
    with torch.device("meta"), torch.no_grad():
        model = pipeline.build()
        binding = Binding(model, Target.of(arch), dry=True)
        for name, work in stages(FlowSampler(model, 1), pipeline.processor, tokens).items():
            binding.visits.clear()
            work()
            sites = [site for _, site in binding.visits]
            seconds = sum(max(s.operations / operations_a_second, 2 * s.weight_values / bytes_a_second) for s in sites)
            floors[name] = 1e3 * seconds * (pipeline.steps if name == "denoise" else 1)
    return floors
