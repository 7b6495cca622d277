"""Attention in bf16 with 24 heads of 128, in milliseconds a call.

    python -m benchmarks.attention [--only neighbourhood dense gradient] [--skip-flex] [--sweep]

Each figure but the gradient's is the replay of a CUDA graph, and rivals take turns. Every result is first compared with
float64 on a sample of its queries, and may err at most twice as much as plain PyTorch in bf16.
"""

import argparse
import random
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial, reduce
from itertools import permutations
from math import ceil

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from benchmarks.rows import Row, failure, show, show_all
from instanter.attention import CausalType, attention, explain, multi_dimensional_attention
from instanter.bench.candidates import compile_candidates
from instanter.bench.timing import graph_clock, graph_ms
from instanter.hardware import detect_arch
from instanter.kernels.sites import AttendSite
from instanter.kernels.target import Target
from instanter.ops import settle
from instanter.ops.neighbourhood import Neighbourhood

HEADS, SIZE, DEVICE = 24, 128, "cuda"
GRID, WINDOW, STRIDE, TILE = (30, 48, 80), (18, 24, 24), (6, 8, 8), (2, 8, 8)
STRIDE_1_TARGET_MS, DENSE_MARGIN = 110, 1.03
VIDEO_SITES = [
    AttendSite(1, 27280, 24, 24, 128),
    AttendSite(1, 27280, 24, 24, 128, slots=512, own=False),
    AttendSite(1, 2880, 32, 8, 128, slots=128),
]


class Sample:
    """Some queries of the first and last head, in float64. `visible` gives their mask, if there is one."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, visible: Callable[[Tensor], Tensor] | None) -> None:
        tokens = q.shape[1]
        self.rows = torch.cat([torch.tensor([0, tokens - 1]), torch.randint(tokens, (254,))]).to(DEVICE)
        q, k, v = (x[0][:, [0, -1]].transpose(0, 1) for x in (q[:, self.rows], k, v))

        def attend(dtype: torch.dtype) -> Tensor:
            scores = (q.to(dtype) @ k.to(dtype).mT).double() * SIZE**-0.5
            scores = scores if visible is None else scores.where(visible(self.rows), -torch.inf)
            return (scores.softmax(-1).to(dtype) @ v.to(dtype)).transpose(0, 1)

        self.exact = attend(torch.float64)
        self.allowed = 2 * self._error(attend(q.dtype))

    def _error(self, found: Tensor) -> float:
        return ((found - self.exact).norm() / self.exact.norm()).item()

    def judge(self, out: Tensor) -> Row:
        error = self._error(out.reshape(-1, *out.shape[-2:])[self.rows][:, [0, -1]])
        return {"error": round(error, 5), "right": error <= self.allowed and bool(out.isfinite().all())}


def random_heads(*tokens: int) -> tuple[Tensor, ...]:
    return tuple(torch.randn(1, *tokens, HEADS, SIZE, device=DEVICE, dtype=torch.bfloat16) for _ in range(3))


def take_turns(calls: dict[str, Callable[[], object]], count: int = 1, rounds: int = 8) -> dict[str, float]:
    """Each graph holds `count` calls. At its power limit, a GPU's clock turns on what ran just before, by more than the
    margin that is judged. So the calls take turns in every order, and each time is a mean over those."""
    clocks = {
        name: graph_clock(lambda call=call: any(call() is None for _ in range(count))) for name, call in calls.items()
    }
    orders = list(permutations(calls))
    orders *= ceil(rounds / len(orders))
    random.Random(0).shuffle(orders)
    times = [{name: clocks[name](3) / count for name in order} for order in orders]
    return {name: round(statistics.mean(each[name] for each in times), 4) for name in calls}


def tiled_flex(near: Neighbourhood, *tensors: Tensor) -> tuple[Callable[[], Tensor], Callable[[Tensor], Tensor]]:
    """FlexAttention at its best, on tokens reordered beforehand so that no block needs a mask; and the way back."""
    split = [each for length, side in zip(near.grid, TILE, strict=True) for each in (length // side, side)]
    order = torch.arange(near.tokens, device=DEVICE).view(split).permute(0, 2, 4, 1, 3, 5).flatten()
    sides = zip(near.axes, TILE, strict=True)
    seen = reduce(
        torch.kron, (axis.visible(torch.arange(0, axis.length, side))[:, ::side].int() for axis, side in sides)
    )
    counts = seen.sum(1).to(DEVICE, torch.int32)[None, None]
    blocks = seen.argsort(dim=1, descending=True, stable=True).to(DEVICE, torch.int32)[None, None]
    mask = BlockMask.from_kv_blocks(torch.zeros_like(counts), blocks.clone(), counts, blocks, BLOCK_SIZE=128)
    tiled = (x[:, order].transpose(1, 2).contiguous() for x in tensors)
    call = partial(torch.compile(flex_attention, dynamic=False), *tiled, block_mask=mask)
    return call, lambda out: out.transpose(1, 2)[:, order.argsort()]


def neighbourhood(options: argparse.Namespace) -> Iterator[Row]:
    tensors = random_heads(*GRID)
    flat = [x.flatten(1, 3) for x in tensors]
    for stride in (STRIDE, 1):
        near = Neighbourhood.of(GRID, WINDOW, stride)
        sample, reasons = Sample(*flat, near.visible), explain(*tensors, window_size=WINDOW, stride=stride)
        calls = {"instanter": partial(multi_dimensional_attention, *tensors, WINDOW, stride)}
        if reasons["natten"] is None:
            calls["natten"] = partial(calls["instanter"], backend="natten")
        verdicts = {name: sample.judge(call()) for name, call in calls.items()}
        if stride != 1 and not options.skip_flex:
            try:
                flex, restore = tiled_flex(near, *flat)
                verdicts["flex"], calls["flex"] = sample.judge(restore(flex())), flex
            except Exception as error:
                yield {"work": "flex", "failed": failure(error)}
        times = take_turns(calls)
        row = {"work": str(near), "ms": times, "accuracy": verdicts}
        row["useful_tflops"] = round(4e-9 * near.tokens * near.keys * HEADS * SIZE / times["instanter"])
        if limit := STRIDE_1_TARGET_MS if stride == 1 else times.get("flex"):
            row["meets_target"] = times["instanter"] <= limit and verdicts["instanter"]["right"]
        yield row


def dense(options: argparse.Namespace) -> Iterator[Row]:
    mask = dict(is_causal=True, causal_type=CausalType.DontCare) if options.causal else {}
    for tokens in options.tokens:
        tensors, keys = random_heads(tokens), torch.arange(tokens, device=DEVICE)
        sample = Sample(*tensors, (lambda rows, keys=keys: keys <= rows[:, None]) if options.causal else None)
        willing = [name for name, reason in explain(*tensors, **mask).items() if not reason and name != "reference"]
        calls = {name or "front end": partial(attention, *tensors, **mask, backend=name) for name in (None, *willing)}
        verdicts = {name: sample.judge(call()) for name, call in calls.items()}
        times = take_turns(calls, count=max(1, min(50, 2**28 // tokens**2)), rounds=48)
        wrong = [name for name, verdict in verdicts.items() if not verdict["right"]]
        row = {"work": f"dense {tokens}", "chosen": willing[0], "ms": times, "wrong": wrong}
        yield row | {"meets_target": times["front end"] <= DENSE_MARGIN * min(times.values()) and not wrong}


def gradient(options: argparse.Namespace) -> Iterator[Row]:
    """With an incoming gradient on the sampled queries alone, plain PyTorch can check all three results."""
    near, tensors = Neighbourhood.of(GRID, WINDOW, STRIDE), [x.requires_grad_() for x in random_heads(*GRID)]
    rows, incoming = torch.randperm(near.tokens, device=DEVICE)[:256], torch.zeros_like(tensors[0])
    incoming.flatten(1, 3)[:, rows] = random_heads(len(rows))[0]

    def ours(incoming: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(multi_dimensional_attention(*tensors, WINDOW, STRIDE), tensors, incoming)

    def plain(dtype: torch.dtype) -> tuple[Tensor, ...]:
        q, k, v = (x.detach().flatten(0, 3)[:, -1].to(dtype).requires_grad_() for x in tensors)
        weights = ((q[rows] @ k.mT).double() * SIZE**-0.5).where(near.visible(rows), -torch.inf).softmax(-1)
        return torch.autograd.grad(weights.to(dtype) @ v, (q, k, v), incoming.flatten(0, 3)[rows, -1].to(dtype))

    found, exact = [x.flatten(0, 3)[:, -1].clone() for x in ours(incoming)], plain(torch.float64)
    errors, allowed = (
        [((x - wanted).norm() / wanted.norm()).item() for x, wanted in zip(each, exact, strict=True)]
        for each in (found, plain(torch.bfloat16))
    )
    right = all(error <= 2 * most for error, most in zip(errors, allowed, strict=True))
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.reset_peak_memory_stats()
    incoming.normal_()
    start.record()
    ours(incoming)
    end.record()
    end.synchronize()
    row = {"work": f"forward and backward, {near}", "ms": round(start.elapsed_time(end), 1), "holds": right}
    yield row | {"errors": [round(x, 5) for x in errors], "peak_gb": round(torch.cuda.max_memory_allocated() / 1e9, 1)}


@torch.no_grad()
def sweep(options: argparse.Namespace) -> Iterator[Row]:
    """Every implementation and tiling of the engine's `Attend`, best first, under its key in a tuning table."""
    nears, target = [Neighbourhood.of(GRID, WINDOW, stride) for stride in (STRIDE, 1)], Target.present()
    sites = [AttendSite(1, near.tokens, HEADS, HEADS, SIZE, neighbourhood=near) for near in nears] + VIDEO_SITES
    for key, (site, choices) in compile_candidates(sites, target, "bf16").items():
        op, (q, *own), keywords = site.example(DEVICE, torch.bfloat16)
        parts = [own] if own else []
        if context := keywords.get("context"):
            parts.append([x[:, : int(context.lengths)] for x in context[:2]])
        keys, values = (torch.cat(each, 1) for each in zip(*parts, strict=True))
        sample, rows = Sample(q, keys, values, site.neighbourhood and site.neighbourhood.visible), []
        for choice in choices:
            run = partial(choice.implementation.run, target, choice.tiling, op, q, *own, **keywords)
            verdict, ms = sample.judge(settle(run()).view(q.shape)), graph_ms(lambda run=run: settle(run()), 5)
            rows.append({"ms": round(ms, 3), "entry": [choice.implementation.name, dict(choice.tiling)], **verdict})
        yield {"site": key}
        yield from sorted(rows, key=lambda row: row["ms"])


def main(arguments: list[str] | None = None) -> int:
    parts = {each.__name__: each for each in (neighbourhood, dense, gradient)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="*", choices=parts, default=list(parts))
    parser.add_argument("--tokens", type=int, nargs="+", default=[1 << power for power in range(10, 16)])
    parser.add_argument("--causal", action="store_true", help="make the dense calls causal")
    parser.add_argument("--skip-flex", action="store_true", help="leave out FlexAttention, which is slow to compile")
    parser.add_argument("--sweep", action="store_true", help="then time every tiling, at a video's sites too")
    options = parser.parse_args(arguments)
    show({"arch": detect_arch(), "gpu": torch.cuda.get_device_name(), **vars(options)})
    torch.manual_seed(0)
    chosen = [parts[name] for name in options.only] + [sweep] * options.sweep
    return show_all((part.__name__, part(options)) for part in chosen)


if __name__ == "__main__":
    sys.exit(main())
