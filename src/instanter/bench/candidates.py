"""The tuner's candidates: listed from a model's shapes, compiled on all cores, and checked before they are timed."""

import logging
import multiprocessing
import os
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor

from instanter.errors import HardwareError
from instanter.kernels.ahead_of_time import shared_memory_needed
from instanter.kernels.selection import IMPLEMENTATIONS, Choice
from instanter.kernels.selftest import check
from instanter.kernels.sites import Site
from instanter.kernels.target import Target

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


def correct(target: Target, site: Site, choices: list[Choice], precision: str) -> list[Choice]:
    """A fast wrong kernel must not win. If none is right, that is the error."""
    try:
        check(target, site, choices, precision)
        return choices
    except HardwareError:
        kept = [choice for choice in choices if _passes(target, site, choice, precision)]
        if not kept:
            raise
        return kept


def _passes(target: Target, site: Site, choice: Choice, precision: str) -> bool:
    try:
        check(target, site, [choice], precision)
    except HardwareError:
        logger.warning("%s: %s gives wrong results, and is left out", site.key, dict(choice.tiling))
        return False
    return True
