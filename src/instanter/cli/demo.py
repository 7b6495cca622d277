"""`instanter demo`: a trained policy drives a simulator, through the server and the client."""

import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from instanter.checkpoints.files import typed_path
from instanter.cli.console import print_json, show, table
from instanter.cli.files import replacing
from instanter.cli.flags import AsJson
from instanter.errors import HardwareError, InputError
from instanter.hardware import detect_arch, resolve_hardware

if TYPE_CHECKING:
    from instanter.demo.trials import Trial

_TASK = "A demonstration task: a small Pi0.5 steers a simulated ring onto the named one of four moving lights."
_EPISODES, _SECONDS = 10, 20

logger = logging.getLogger("instanter")


def demo(
    hardware: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="cpu, auto or a GPU's name. By default the GPU, or the CPU without one."),
    ] = None,
    output: Annotated[str, typer.Option(metavar="DIR", help="Where the GIF and the plot go.")] = "instanter-demo",
    episodes: Annotated[
        int | None, typer.Option(min=1, metavar="N", help=f"By default {_EPISODES}, or as many as fit in {_SECONDS} s.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Serve a small trained policy, and watch it do a simulated demonstration task."""
    arch = _any_hardware() if hardware is None else resolve_hardware(hardware)
    folder = _folder(output)
    from instanter.demo.film import write_gif
    from instanter.demo.traces import plot
    from instanter.demo.trials import score

    trials, rate = _play(arch, episodes)
    drawn = _first_of_each_colour(trials)
    gif, traces = folder / "demo.gif", folder / "joints.png"
    with replacing(gif) as file:
        write_gif(drawn, file)
    with replacing(traces) as file:
        plot(drawn).save(file, "PNG")
    result = {"task": _TASK, "hardware": arch, "rate_hz": rate, **score(trials), "gif": str(gif), "plot": str(traces)}
    if as_json:
        print_json(result)
    else:
        show(_TASK, "", table(_rows(result)))


def _any_hardware() -> str:
    try:
        return detect_arch()
    except HardwareError as error:
        logger.info("Using the CPU, since %s.", error)
        return "cpu"


def _folder(name: str) -> Path:
    folder = typed_path(name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {error.strerror}") from None
    return folder


def _play(arch: str, episodes: int | None) -> tuple[list["Trial"], float]:
    from instanter.demo.episode import LIMIT_TICKS, Episode
    from instanter.demo.live import bearable_rate, served
    from instanter.demo.traces import outcome
    from instanter.demo.trials import Seeded, play
    from instanter.demo.world import RATE

    trials = []
    with served(arch) as policy:
        rate = bearable_rate(policy)
        if rate < RATE:
            logger.warning("this machine is slow or busy, so the simulator runs at %.0f Hz, not %d", rate, RATE)
        end = time.monotonic() + _SECONDS
        wanted = (Episode(seed) for seed in range(episodes or _EPISODES) if episodes or time.monotonic() < end)
        for trial in play(Seeded(policy), wanted, rate=rate, timeout=LIMIT_TICKS / rate):
            logger.info("%-24s %s after %.1f s", trial.episode.prompt, outcome(trial), trial.episode.ticks / RATE)
            trials.append(trial)
    return trials, rate


def _first_of_each_colour(trials: list["Trial"]) -> list["Trial"]:
    firsts: dict[str, Trial] = {}
    for trial in trials:
        firsts.setdefault(trial.episode.target, trial)
    return list(firsts.values())


def _rows(result: dict[str, Any]) -> list[tuple[str, str]]:
    latency = result["latency_ms"]
    return [
        ("Hardware", "the CPU" if result["hardware"] == "cpu" else result["hardware"]),
        ("Success rate", f"{result['success_rate']:.0%} ({result['successes']} of {result['episodes']} episodes)"),
        ("Latency", f"{latency['median']:.1f} ms median, {latency['p99']:.1f} ms p99, from frame to chunk by socket"),
        ("Empty ticks", f"{result['empty_ticks']} of {result['ticks']}, at {result['rate_hz']:.0f} Hz"),
        ("Animation", result["gif"]),
        ("Joint traces", result["plot"]),
    ]
