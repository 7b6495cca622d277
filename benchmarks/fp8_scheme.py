"""The FP8 scheme and its alternatives on trained transformers, whose activations have outliers that random ones lack.

    python -m benchmarks.fp8_scheme text --calibrate FILE --held-out FILE [--sweep]
    python -m benchmarks.fp8_scheme pictures --calibrate FILE... --held-out FILE... [--sweep]

It downloads SmolLM2-135M-Instruct or ViT-B/16, and needs transformers. Every linear layer inside a block is replaced
by the engine's own simulation. The rest stays in float32, so the error is FP8's alone.
"""

import argparse
import copy
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageClassification, AutoTokenizer

from instanter.ops import Project
from instanter.ops.fp8 import SCHEME, Fp8Project, Scheme
from instanter.runtime.observing import observe

LANGUAGE, VISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/vit-base-patch16-224"
PASSAGES, TOKENS = 4, 128


def passages(files: list[Path]) -> Tensor:
    text = " ".join(word for file in files for word in file.read_text().split())
    ids = AutoTokenizer.from_pretrained(LANGUAGE)(text[:8000], return_tensors="pt").input_ids
    return ids[0, : PASSAGES * TOKENS].view(PASSAGES, TOKENS)


def pictures(files: list[Path]) -> Tensor:
    frames = [Image.open(file).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR) for file in files]
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2) / 127.5 - 1


def as_projects(model: nn.Module) -> dict[str, Project]:
    """Turn the linear layers of the numbered blocks into `Project`s, in place."""
    ops = {}
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear) and re.search(r"\.\d+\.", name):
            op = ops[name] = Project(layer.in_features, layer.out_features)
            op.weight, op.bias = layer.weight, layer.bias
            model.set_submodule(name, op)
    return ops


def schemes(sweep: bool) -> Iterator[tuple[str, Scheme]]:
    yield "fp8", SCHEME
    yield "per tensor", Scheme(exponent=0, headroom=1)
    yield "per tensor, same headroom", replace(SCHEME, exponent=0)
    if sweep:
        for field, values in {"exponent": (0.25, 0.75, 1), "headroom": (1, 4, 64), "floor": (0,)}.items():
            for value in values:
                yield f"{field} {value}", replace(SCHEME, **{field: value})


def errors(logits: Tensor, exact: Tensor) -> dict[str, float]:
    """The mean KL divergence from float32's predictions, and the logits' relative error about their mean."""
    found, wanted = logits.float().log_softmax(-1), exact.log_softmax(-1)
    miss, spread = (x - x.mean(-1, keepdim=True) for x in (found - wanted, wanted))
    return {
        "kl": round((wanted.exp() * (wanted - found)).sum(-1).mean().item(), 5),
        "logit_error": round((miss.norm() / spread.norm()).item(), 4),
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["text", "pictures"])
    parser.add_argument("--calibrate", type=Path, nargs="+", required=True)
    parser.add_argument("--held-out", type=Path, nargs="+", required=True)
    parser.add_argument("--sweep", action="store_true", help="also vary each constant")
    given = parser.parse_args()
    loader, source, read = {
        "text": (AutoModelForCausalLM, LANGUAGE, passages),
        "pictures": (AutoModelForImageClassification, VISION, pictures),
    }[given.kind]
    model, held_out = loader.from_pretrained(source, dtype=torch.float32).eval(), read(given.held_out)
    exact, half = model(held_out).logits, copy.deepcopy(model).bfloat16()
    print(json.dumps({"scheme": "bf16", **errors(half(held_out).logits, exact)}), flush=True)

    ops = as_projects(model)
    magnitudes = observe(model)
    model(read(given.calibrate))
    ratios = [(each.max() / each.median()).item() for each in magnitudes.values()]
    print(json.dumps({"sites": len(ops), "largest_over_median_channel": round(max(ratios))}), flush=True)
    for label, scheme in schemes(given.sweep):
        for name, op in ops.items():
            model.set_submodule(name, Fp8Project(op, magnitudes[name], scheme))
        print(json.dumps({"scheme": label, **errors(model(held_out).logits, exact)}), flush=True)


if __name__ == "__main__":
    main()
