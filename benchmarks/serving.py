"""The serving figures of docs/performance.md: what the socket adds to a call, and what batching gains for 8 robots.

python -m benchmarks.serving [--hardware cpu] [--lone]

Each robot is a process of its own, with the real client, and asks again as soon as it is answered. Those processes
import this file, so torch is imported only where a model is made.
"""

import argparse
import json
import multiprocessing
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from typing import Any
from urllib.request import ProxyHandler, build_opener

import numpy as np

from instanter.client import connect

ROBOTS, TOKENS, CHUNK, CALLS, ROUNDS = 8, 48, 10, 8, 4
MODES = {
    "default": (0, 0),
    "client_polls": (0, 1000),
    "server_reads_directly": (0.001, 0),
    "server_polls": (3, 0),
    "both_poll": (3, 1000),
}
"""The server's `poll_ms`, and the client's."""
Calls = list[dict[str, Any]]


def closed_loop(predict: Callable[..., np.ndarray], calls: Calls, seconds: float) -> dict[str, Any]:
    """Each call's start and end, and its actions. The clock is the same in every process."""
    spans, actions, end = [], [], time.monotonic() + seconds
    while (start := time.monotonic()) < end:
        actions.append(predict(**calls[len(spans) % len(calls)]))
        spans.append((start, time.monotonic()))
    return {"spans": np.array(spans), "actions": np.array(actions)}


def robot(orders: Connection) -> None:
    orders.send("started")
    while order := orders.recv():
        url, calls, seconds, poll_ms = order
        with connect(url, timeout=60, poll_ms=poll_ms) as policy:
            orders.send("connected")
            orders.recv()
            result = closed_loop(policy.predict, calls, seconds)
        orders.send(result)


@contextmanager
def robots(count: int) -> Iterator[list[Connection]]:
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(count)]
    for _, theirs in pipes:
        context.Process(target=robot, args=(theirs,), daemon=True).start()
        theirs.close()
    fleet = [ours for ours, _ in pipes]
    for each in fleet:
        each.recv()
    yield fleet
    for each in fleet:
        each.send(None)


def drive(
    fleet: list[Connection], url: str, calls: list[Calls], seconds: float, poll_ms: float = 0
) -> list[dict[str, Any]]:
    for each, own in zip(fleet, calls, strict=True):
        each.send((url, own, seconds, poll_ms))
    for each in fleet:
        each.recv()
    for each in fleet:
        each.send("go")
    return [each.recv() for each in fleet]


def latency_ms(results: list[dict[str, Any]]) -> dict[str, float]:
    times = np.concatenate([np.diff(each["spans"]).ravel() for each in results]) * 1e3
    return dict(zip(("p50", "p99", "max"), np.percentile(times, (50, 99, 100)).round(3).tolist(), strict=True))


def worst_error(results: list[dict[str, Any]], alone: list[np.ndarray]) -> float:
    """The largest RMS difference between a reply and the same call made in process, which must be far below that
    between two calls."""
    errors = (
        each["actions"] - own[np.arange(len(each["actions"])) % len(own)]
        for each, own in zip(results, alone, strict=True)
    )
    worst = max(float(np.sqrt((error**2).mean((1, 2))).max()) for error in errors)
    between_calls = float(np.sqrt((np.diff(alone[0], axis=0) ** 2).mean((1, 2))).min())
    assert worst < 0.2 * between_calls, (worst, between_calls)
    return round(worst, 5)


def mean_batch(url: str) -> float:
    with build_opener(ProxyHandler({})).open(url.replace("ws", "http", 1) + "/metrics") as reply:
        values = dict(line.rsplit(" ", 1) for line in reply.read().decode().splitlines())
    return round(float(values["instanter_batch_size_sum"]) / float(values["instanter_batch_size_count"]), 2)


def overhead(title: str, policy: Any, calls: Calls, fleet: list[Connection], seconds: float) -> None:
    """One robot in each mode against the same calls in process, in alternate rounds so that all meet one clock."""
    from instanter.serve import running

    local: list[dict[str, Any]] = []
    served: dict[str, list[dict[str, Any]]] = {mode: [] for mode in MODES}
    with ExitStack() as servers:
        urls = {ms: servers.enter_context(running(policy, poll_ms=ms)) for ms in {ms for ms, _ in MODES.values()}}
        for _ in range(ROUNDS):
            local.append(closed_loop(policy.predict, calls, seconds / ROUNDS))
            for mode, (server, client) in MODES.items():
                served[mode] += drive(fleet[:1], urls[server], [calls], seconds / ROUNDS, client)
    alone, before = [np.array([policy.predict(**call) for call in calls])] * ROUNDS, latency_ms(local)
    for mode, results in served.items():
        after, error = latency_ms(results), worst_error(results, alone)
        added = round(after["p50"] - before["p50"], 3)
        report = {"in_process_ms": before, "served_ms": after, "added_ms": added, "worst_rms_from_alone": error}
        print(f"{title}, {mode}", json.dumps(report), flush=True)


def batching(policy: Any, calls: list[Calls], fleet: list[Connection], seconds: float) -> dict[str, Any]:
    from instanter.serve import running

    alone, report = [np.array([policy.predict(**call) for call in own]) for own in calls], {}
    for name, limit in {"in_turn": 1, "batched": ROBOTS}.items():
        with running(policy, max_batch=limit) as url:
            results = drive(fleet, url, calls, seconds)
            spans = np.concatenate([each["spans"] for each in results])
            report[name] = {
                "chunks_per_s": round(len(spans) / float(np.ptp(spans)), 1),
                "latency_ms": latency_ms(results),
                "mean_batch": mean_batch(url),
                "worst_rms_from_alone": worst_error(results, alone),
            }
    return report | {"gain": round(report["batched"]["chunks_per_s"] / report["in_turn"]["chunks_per_s"], 3)}


def generated(hardware: str, views: int, max_batch: int) -> tuple[Any, list[Calls]]:
    """A Pi0.5, and calls of its own for each robot that a batch holds."""
    from instanter.bench.generated import FULL, REDUCED, GeneratedPi
    from instanter.bench.inputs import random_calls
    from instanter.hardware import resolve_hardware
    from instanter.runtime.loading import load_policy

    arch = resolve_hardware(hardware)
    pipeline = GeneratedPi("pi05", REDUCED if arch == "cpu" else FULL, views, TOKENS, CHUNK)
    policy = load_policy(pipeline, arch, "float32" if arch == "cpu" else "bf16", max_batch=max_batch)
    calls = random_calls(pipeline.processor, max_batch * CALLS, TOKENS)
    seeded = [call | {"seed": seed} for seed, call in enumerate(calls)]
    return policy, [seeded[index::max_batch] for index in range(max_batch)]


def main() -> None:
    from instanter.serve.process import shorten_pauses

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hardware", default="auto", help="cpu runs a reduced model")
    parser.add_argument("--seconds", type=float, default=4, help="for each measurement")
    parser.add_argument("--lone", action="store_true", help="only what the socket adds to three frames; one model")
    arguments = parser.parse_args()
    hardware, seconds = arguments.hardware, arguments.seconds
    shorten_pauses()  # As `instanter serve` does.
    with robots(1 if arguments.lone else ROBOTS) as fleet:
        policy, calls = generated(hardware, 3, 1)
        overhead("Three 224x224 frames", policy, calls[0], fleet, seconds)
        if arguments.lone:
            return
        del policy
        policy, calls = generated(hardware, 2, ROBOTS)
        overhead("Pi0.5 Small, a lone robot", policy, calls[0], fleet, seconds)
        print(f"Pi0.5 Small, {ROBOTS} robots", json.dumps(batching(policy, calls, fleet, seconds)), flush=True)


if __name__ == "__main__":
    main()
