"""`instanter bench --tune`: a tuning table for one policy on the GPU present, kept in the user's cache."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from instanter.bench.candidates import compile_candidates
from instanter.bench.stages import planned_stages, stages
from instanter.bench.tuning import tune
from instanter.kernels.sites import Site
from instanter.kernels.target import Target
from instanter.kernels.tuning_tables import read_tables, user_path, write_tables
from instanter.models.pipeline import Pipeline
from instanter.runtime.binding import Binding
from instanter.runtime.calibration import Calibration
from instanter.runtime.graphed import buckets
from instanter.runtime.loading import load_policy
from instanter.runtime.sampling import FlowSampler


@torch.no_grad()
def tune_for_user(pipeline: Pipeline, precision: str, calibration: Calibration | None, tokens: int) -> Path:
    """Every prompt length is tuned, beginning with `tokens`. Entries for other sites stay as they are."""
    target, processor = Target.present(), pipeline.processor
    path = user_path(target.arch)
    assert path is not None
    write_tables(path, read_tables(path))  # A damaged table, or a cache that cannot be written, stops this now.
    capacities = [bucket.tokens for bucket in buckets(1, processor.max_tokens, coarse=False)]
    lengths = sorted(capacities, key=lambda capacity: (capacity < tokens, capacity))
    candidates = compile_candidates(_sites(pipeline, target, precision, lengths), target, precision)
    model = load_policy(pipeline, target.arch, precision, calibration=calibration, plain=True)._engine.sampler.model
    binding, sampler = Binding(model, target), FlowSampler(model, 1)
    tune(binding, [stages(sampler, processor, length) for length in lengths], candidates)
    tables = read_tables(path)
    tables[precision] |= {key: binding.table[key] for key in candidates}
    write_tables(path, tables)
    return path


def _sites(pipeline: Pipeline, target: Target, precision: str, lengths: Sequence[int]) -> Iterator[Site]:
    for length in lengths:
        for sites in planned_stages(pipeline, target, precision, length).values():
            yield from sites
