"""Write this GPU's tuning table for the given shapes, each MODEL,VIEWS,TOKENS,CHUNK[,BATCH].

    python -m benchmarks.tune src/instanter/kernels/tables/sm90.json pi05,2,48,10 pi05,3,200,50

Sites that the table already names are kept: delete their lines to tune them again.
"""

import argparse
import logging
from pathlib import Path

import torch

from instanter.bench.generated import FULL, GeneratedPi
from instanter.bench.stages import stages
from instanter.bench.tuning import compile_candidates, sites_of, tune_stage
from instanter.hardware import detect_arch
from instanter.kernels.selection import read_table, write_table
from instanter.kernels.target import Target
from instanter.runtime.binding import Binding
from instanter.runtime.loading import load_policy
from instanter.runtime.sampling import FlowSampler


@torch.no_grad()
def tune(path: Path, shapes: list[str]) -> None:
    target, table = Target.of(detect_arch()), read_table(path) if path.exists() else {}
    jobs, sites = [], {}
    for shape in shapes:
        variant, *sizes = shape.split(",")
        views, tokens, chunk, batch = [*map(int, sizes), 1][:4]
        pipeline = GeneratedPi(variant, FULL, views, tokens, chunk)
        with torch.device("meta"):
            model = pipeline.build()
            planner = Binding(model, target, dry=True)
            for work in stages(FlowSampler(model, 1), pipeline.processor, tokens, batch).values():
                sites = {site.key: site for site in sites_of(planner, work) if site.key not in table} | sites
        jobs.append((pipeline, tokens, batch))
    candidates = compile_candidates(sites.values(), target)
    logging.info("compiled %d candidates for %d sites", sum(map(len, candidates.values())), len(candidates))
    for pipeline, tokens, batch in jobs:
        model = load_policy(pipeline, target.arch, "bf16", plain=True)._engine.sampler.model
        binding = Binding(model, target, table=table)
        for name, work in stages(FlowSampler(model, 1), pipeline.processor, tokens, batch).items():
            waiting = {site: choices for site, choices in candidates.items() if site.key not in table}
            tune_stage(binding, work, waiting, repeats=20 if name == "denoise" else max(1, 5 // batch))
            write_table(path, table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("shapes", nargs="+")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(relativeCreated)7d ms  %(message)s")
    logging.getLogger("instanter.bench.tuning").setLevel(logging.DEBUG)
    tune(arguments.table, arguments.shapes)
