"""Compile every kernel that Pi0.5 and Pi0 launch at full size for one GPU, and print the shared memory of each."""

import json
import sys

import torch

from instanter.bench.generated import FULL, GeneratedPi
from instanter.kernels.ahead_of_time import CompilingTarget
from instanter.kernels.resample import FRAME_FIELDS, resample
from instanter.kernels.target import Target
from instanter.runtime.binding import Binding
from instanter.runtime.inspection import example_inputs
from instanter.runtime.sampling import FlowSampler

SHAPES = [("pi05", 2, 48, 10, 1), ("pi05", 1, 200, 30, 1), ("pi0", 3, 48, 50, 1), ("pi05", 2, 64, 10, 8)]

target = CompilingTarget(**vars(Target.of(sys.argv[1])))
with torch.device("meta"), torch.no_grad():
    for variant, views, tokens, chunk, batch in SHAPES:
        pipeline = GeneratedPi(variant, FULL, views, tokens, chunk)
        model = pipeline.build().bfloat16()
        Binding(model, target)
        inputs = example_inputs(model, pipeline.processor, tokens, batch)
        FlowSampler(model, 1)(*inputs)
    for bits in (0, 22):
        resample(target, torch.empty(1, FRAME_FIELDS, dtype=torch.int64), inputs[0], bars=-1.0, bits=bits)
print(json.dumps([[kernel.name, kernel.metadata.shared] for kernel in set(target.compiled)]))
