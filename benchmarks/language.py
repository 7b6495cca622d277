"""The language models' figures of docs/performance.md, on full-size random weights.

    python -m benchmarks.language [--cases 8b:bf16 35b:nvfp4:draft ...] [--only token picture ...] [--peers 8b ...]

Times are in milliseconds. The exit status is 1 if a case fails, or its error or memory is over its bound.
"""

import argparse
import sys
import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from math import inf
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.generated_language import MODELS, GeneratedLanguage, shallow
from benchmarks.language_errors import errors, trace
from benchmarks.rows import Row, failure, show_all
from benchmarks.smaller_gpu import within
from instanter import LanguageModel
from instanter.bench.timing import call_times, summary
from instanter.hardware import detect_arch
from instanter.models.language.config import LanguageConfig
from instanter.runtime.language.loading import load_language_model

CASES = ["8b:bf16", "8b:fp8", "8b:nvfp4", "2b:bf16", "35b:fp8", "35b:nvfp4", "35b:nvfp4:draft"]
FIGURES = ["token", "picture", "sampled_token", "first_token", "long", "memory", "error"]
CONTEXT, REPLY, LONG = 1024, 129, 32_768
PICTURE, PICTURE_PROMPT = (1088, 1472), 1581
"""The picture makes 1,564 tokens."""
SPARE_BYTES = 2e9
"""Allowed beyond the weights and the cache."""
MOST_GB = {("35b", "nvfp4"): 31}
"""It must load and run on an RTX 5090, where the CUDA context takes about 1 GB of the 32."""
_RANDOM = np.random.default_rng(0)


def messages(model: LanguageModel, tokens: int, *pictures: np.ndarray) -> list[dict[str, Any]]:
    """New each time, with so many tokens if the template leaves room. A letter is a token."""

    def of(count: int) -> list[dict[str, Any]]:
        text = _RANDOM.integers(97, 123, count, np.uint8).tobytes().decode()
        content = [*({"type": "image", "image": each} for each in pictures), {"type": "text", "text": text}]
        return [{"role": "user", "content": content}]

    return of(max(1, 1 + tokens - model.stream(of(1)).prompt_tokens))


def token_times(model: LanguageModel, replies: int, **sampling: Any) -> Row:
    """Between the pieces that the reader gives the host. With a draft, the median is the cost of a step."""
    gaps, write = [], model._reader.write

    def timed(most: int):
        times = []
        for token in write(most):
            times.append(time.perf_counter())
            yield token
            gaps.extend(np.diff(times[-2:]))

    with patch.object(model._reader, "write", timed):
        for _ in range(replies):
            model.generate(messages(model, CONTEXT), max_new_tokens=REPLY, **sampling)
    return {"mean": round(1e3 * float(np.mean(gaps)), 3), **summary(1e3 * np.array(gaps)), "count": len(gaps)}


def first_token_times(model: LanguageModel, prompts: list[Any]) -> Row:
    calls = [{"messages": each, "max_new_tokens": 1, "temperature": 0} for each in prompts]
    return {"tokens": model.stream(prompts[0]).prompt_tokens, **summary(call_times(model.generate, calls, len(calls)))}


def picture_times(model: LanguageModel) -> Row:
    pictures = _RANDOM.integers(0, 256, (8, *PICTURE, 3), np.uint8)
    return first_token_times(model, [messages(model, PICTURE_PROMPT, each) for each in pictures])


def memory(model: LanguageModel) -> Row:
    """`held` is after all the calls so far. `peak` includes loading."""
    steps = model._reader.steps
    stored = {each.data_ptr(): each.nbytes for each in steps.model.state_dict().values()}
    sizes = {"weights": sum(stored.values()), "cache": steps.cache.bytes}
    sizes["allowed"] = sum(sizes.values()) + SPARE_BYTES
    sizes |= {"held": torch.cuda.memory_reserved(), "in_use": torch.cuda.memory_allocated()}
    sizes["peak"] = torch.cuda.max_memory_reserved()
    gigabytes = {part: round(size / 1e9, 2) for part, size in sizes.items()}
    return {"gb": gigabytes, "holds": sizes["held"] <= sizes["allowed"]}


_MEASURES = {
    "token": lambda model: token_times(model, 3, temperature=0),
    "picture": picture_times,
    "sampled_token": lambda model: token_times(model, 1, temperature=0.7, top_k=20, top_p=0.8),
    "first_token": lambda model: first_token_times(model, [messages(model, CONTEXT) for _ in range(8)]),
    "long": lambda model: first_token_times(model, [messages(model, LONG)]),
    "memory": memory,
}


def sizes_of(name: str, depth: int | None) -> LanguageConfig:
    return shallow(MODELS[name], depth) if depth else MODELS[name]


def measure(case: str, figures: Collection[str], depth: int | None = None) -> Iterator[Row]:
    (name, stored, *draft), arch, start = case.split(":"), detect_arch(), time.perf_counter()
    pipeline = GeneratedLanguage(replace(sizes_of(name, depth), draft=bool(draft)), stored)
    with within(MOST_GB.get((name, stored), inf)):
        model = load_language_model(pipeline, arch, "bf16")
        ready, held = round(time.perf_counter() - start, 1), round(torch.cuda.memory_reserved() / 1e9, 2)
        yield {"case": case, "layers": pipeline.sizes.text.depth, "ready_s": ready, "held_gb": held}
        for figure in (each for each in _MEASURES if each in figures):
            try:
                row = _MEASURES[figure](model)
            except Exception as error:
                row = {"failed": failure(error)}
            yield {"case": case, "figure": figure, **row}
    if "error" in figures:
        tuned = trace(model, np.random.default_rng(0).integers(0, model.spec.vocabulary, 256), 16)
        del model
        yield {"case": case, "figure": "error", **errors(pipeline, arch, tuned)}


def peer(name: str, depth: int | None) -> Iterator[Row]:
    from benchmarks.language_peer import token_ms  # transformers is slow to import.

    milliseconds = token_ms(sizes_of(name, depth), CONTEXT)
    yield {"case": name, "transformers_token": round(milliseconds, 2)}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="*", default=CASES, help="model:precision, and :draft to speculate")
    parser.add_argument("--only", nargs="*", choices=FIGURES, default=FIGURES)
    parser.add_argument("--peers", nargs="*", choices=MODELS, help="to time in transformers; by default the cases'")
    parser.add_argument("--depth", type=int, help="so many layers: a quick trial, which compiles the same kernels")
    given = parser.parse_args(arguments)
    peers = dict.fromkeys(case.partition(":")[0] for case in given.cases) if given.peers is None else given.peers
    ours = [(case, measure(case, given.only, given.depth)) for case in given.cases]
    return show_all([*ours, *((f"transformers {name}", peer(name, given.depth)) for name in peers)])


if __name__ == "__main__":
    sys.exit(main())
