"""The tuner's candidates: listed from a model's shapes, compiled on all cores, and checked before they are timed."""

import logging
import multiprocessing
import os
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor

import torch

from instanter.errors import HardwareError
from instanter.kernels.ahead_of_time import shared_memory_needed
from instanter.kernels.operands import as_read
from instanter.kernels.selection import IMPLEMENTATIONS, Choice
from instanter.kernels.sites import Site
from instanter.kernels.target import Target
from instanter.ops import settle

logger = logging.getLogger(__name__)

Candidates = dict[str, tuple[Site, list[Choice]]]
"""For a table's key, a site that has it and the choices for it."""


def compile_candidates(sites: Iterable[Site], target: Target, precision: str) -> Candidates:
    """Those that fit the GPU, compiled into Triton's cache. A site with only one choice is left out."""
    fitting: Candidates = {}
    for site in sites:
        fitting.setdefault(site.key, (site, []))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([shared_memory_needed.__module__])
    with ProcessPoolExecutor(min(16, len(os.sched_getaffinity(0))), context) as pool:
        jobs = [
            (key, Choice(each, tiling), pool.submit(shared_memory_needed, target, site, each, tiling, precision))
            for key, (site, _) in fitting.items()
            for each in IMPLEMENTATIONS[type(site)]
            if each.declines(site, target) is None
            for tiling in each.candidates(site, target)
        ]
        for key, choice, job in jobs:
            if job.exception() is not None:
                logger.warning("%s: %s does not compile: %s", key, choice.tiling, job.exception())
            elif job.result() <= target.shared_memory and choice not in fitting[key][1]:
                fitting[key][1].append(choice)
    return {key: entry for key, entry in fitting.items() if len(entry[1]) > 1}


def check(target: Target, site: Site, choices: list[Choice], precision: str) -> None:
    """A fast wrong kernel must not win. Rounding a result to FP8 costs under 3%."""
    op, args, keywords = site.example("cuda", torch.bfloat16)
    plain = settle(op(*args, **keywords)).float()
    for choice in choices:
        assert choice.implementation is not None
        result = choice.implementation.run(target, choice.tiling, op, *args, **keywords)
        found, rounded = as_read(result, plain.device, precision)
        if not (found - plain).norm() < (0.04 if rounded else 0.01) * plain.norm():
            raise HardwareError(f"{site.key}: {choice.implementation.name} with {choice.tiling} gives wrong results")
