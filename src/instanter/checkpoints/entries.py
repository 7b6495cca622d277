"""What a checkpoint says that it stores, held against what a model needs.

A model states each tensor's shape as a pattern such as `"3*width width"`: numbers and named sizes.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from instanter.errors import CheckpointError

FLOATS = ("float64", "float32", "float16", "bfloat16")


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


def some(items: Sequence[str], limit: int = 8) -> str:
    """The first few items, for a message."""
    return ", ".join(items[:limit]) + (f" and {len(items) - limit} more" if len(items) > limit else "")


def fit(
    entries: Mapping[str, Entry], patterns: Mapping[str, str], source: Path, *, ignored: Collection[str] = ()
) -> dict[str, int]:
    """The named sizes, once `entries` are exactly the float tensors of `patterns` and perhaps some of `ignored`.

    Each size is the one that most tensors agree on, so that an error blames the odd tensor and not all the others.
    """
    axes = {name: [_axis(text) for text in pattern.split()] for name, pattern in patterns.items() if name in entries}
    votes: dict[str, Counter[int]] = defaultdict(Counter)
    for name, pattern in axes.items():
        if len(pattern) == len(entries[name].shape):
            for (factor, size), length in zip(pattern, entries[name].shape, strict=True):
                if size and length and length % factor == 0:
                    votes[size][length // factor] += 1
    sizes = {size: count.most_common(1)[0][0] for size, count in votes.items()}

    misshapen = []
    for name, pattern in axes.items():
        wanted = [(factor * sizes[size] if size in sizes else size or factor) for factor, size in pattern]
        if list(entries[name].shape) != wanted:
            misshapen.append(f"{name} is {list(entries[name].shape)} (expected [{', '.join(map(str, wanted))}])")
    faults = {
        "missing": [name for name in patterns if name not in entries],
        "unexpected": [name for name in entries if name not in patterns and name not in ignored],
        "wrong shape": misshapen,
        f"not one of {', '.join(FLOATS)}": [
            f"{name} is {entries[name].dtype}" for name in axes if entries[name].dtype not in FLOATS
        ],
    }
    if lines := [f"\n  {fault}: {some(names)}" for fault, names in faults.items() if names]:
        raise CheckpointError(f"The tensors in {source} do not fit the model:{''.join(lines)}")
    return sizes


def _axis(text: str) -> tuple[int, str]:
    if text.isdigit():
        return int(text), ""
    factor, _, size = text.rpartition("*")
    return int(factor or 1), size
