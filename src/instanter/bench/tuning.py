"""Tuning: timing each site's candidates inside its stage, where neighbouring kernels overlap and compete."""

import logging
import multiprocessing
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from instanter.bench.timing import graph_ms
from instanter.errors import HardwareError
from instanter.kernels.ahead_of_time import shared_memory_needed
from instanter.kernels.selection import IMPLEMENTATIONS, Choice
from instanter.kernels.sites import Site
from instanter.kernels.target import Target
from instanter.ops import settle
from instanter.runtime.binding import Binding

logger = logging.getLogger(__name__)

FINALISTS = 3


def compile_candidates(sites: Iterable[Site], target: Target) -> dict[Site, list[Choice]]:
    """Each site's candidates that fit the GPU, compiled into Triton's cache on all cores."""
    fitting: dict[Site, list[Choice]] = {site: [] for site in sites}
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")) as pool:
        jobs = [
            (site, Choice(each, tiling), pool.submit(shared_memory_needed, target.arch, site, each, tiling))
            for site in fitting
            for each in IMPLEMENTATIONS[type(site)]
            if each.declines(site, target) is None
            for tiling in each.candidates(site, target)
        ]
        for site, choice, job in jobs:
            if job.exception() is not None:
                logger.warning("%s: %s does not compile: %s", site.key, choice.tiling, job.exception())
            elif job.result() <= target.shared_memory and choice not in fitting[site]:
                fitting[site].append(choice)
    return fitting


def sites_of(binding: Binding, work: Callable[[], Any]) -> list[Site]:
    binding.visits.clear()
    work()
    return list(dict.fromkeys(site for _, site in binding.visits))


def tune_stage(binding: Binding, work: Callable[[], Any], candidates: dict[Site, list[Choice]], repeats: int) -> None:
    """Choose for one site at a time, then again among each one's best few, and enter the winners in the table."""
    sites = [site for site in sites_of(binding, work) if len(candidates.get(site, ())) > 1]
    remaining = {site: candidates[site] for site in sites}
    for final in (False, True):
        for site in sites:
            timed = []
            for choice in remaining[site]:
                if not final:
                    _check(binding.target, site, choice)
                binding.choices[site] = choice
                timed.append((graph_ms(work, repeats * (3 if final else 1)), choice))
                logger.debug("%s: %.4f ms with %s", site.key, timed[-1][0], list(choice.tiling.values()))
            torch.cuda.empty_cache()  # Each graph leaves a memory pool behind.
            timed.sort(key=lambda entry: entry[0])
            remaining[site] = [choice for _, choice in timed[:FINALISTS]]
            best = binding.choices[site] = remaining[site][0]
            assert best.implementation is not None
            binding.table[site.key] = (best.implementation.name, best.tiling)
            logger.info("%s: stage %.3f ms with %s %s", site.key, timed[0][0], *binding.table[site.key])


def _check(target: Target, site: Site, choice: Choice) -> None:
    op, args, keywords = site.example("cuda", torch.bfloat16)
    assert choice.implementation is not None
    plain = op(*args, **keywords).float()
    error = (settle(choice.implementation.run(target, choice.tiling, op, *args, **keywords)) - plain).norm()
    if not error < 0.01 * plain.norm():
        raise HardwareError(f"{site.key}: {choice.implementation.name} with {choice.tiling} gives wrong results")
