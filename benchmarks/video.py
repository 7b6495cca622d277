"""The video models on full-size random weights. It needs diffusers, and a GPU of 80 GB.

python -m benchmarks.video passes [--models wan cosmos3] [--precision bf16 fp8] [--no-check]
python -m benchmarks.video clips [--models wan cosmos3] [--precision bf16] [--steps 2]
python -m benchmarks.video shortcuts [--models wan cosmos3] [--precision bf16] [--steps 12]

`passes` times one pass against diffusers with cuDNN's attention, and checks it against float32. `clips` makes a whole
clip, for its memory. `shortcuts` gives the time and error of step caching and of neighbourhoods; on random weights that
error says little about a trained model's. The exit status is 1 if an accuracy or memory limit is missed.
"""

import argparse
import copy
import math
import sys
import time
from dataclasses import asdict
from functools import partial
from itertools import product

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

from benchmarks import video_cosmos3, video_wan
from benchmarks.generated_cosmos3 import GeneratedCosmos3
from benchmarks.generated_video import GeneratedWan, drawn
from benchmarks.rows import failure, show, show_all
from benchmarks.smaller_gpu import within
from instanter.bench.timing import call_times, summary
from instanter.hardware import detect_arch
from instanter.kernels.target import Target
from instanter.models.video.contract import Clip
from instanter.runtime.binding import Binding
from instanter.runtime.memory import release_memory
from instanter.runtime.video.loading import Memory, load_video_model, quantise_all
from instanter.runtime.video.request import latent_of

FAMILIES = {"wan": (video_wan, GeneratedWan), "cosmos3": (video_cosmos3, GeneratedCosmos3)}
PASSES = {"wan": Clip(1280, 704, 121, 24), "cosmos3": Clip(320, 192, 189, 24)}
CLIPS = {"wan": (Clip(1280, 704, 121, 24), 24), "cosmos3": (Clip(832, 480, 189, 24), 32)}
"""Each with the gigabytes that it must fit in."""
SHORT_CLIP, NEAR = Clip(768, 512, 61, 24), {"window": (8, 8, 16), "stride": (4, 4, 8)}
TEXT_TOKENS, TIMESTEP, PROMPT = 128, 700.0, "A robot arm folds a towel on a wooden table."
ALLOWED = {"bf16": 2.0, "fp8": 1.5}
"""Times the error of plain PyTorch at that precision."""


def timed(work, repeats):
    """Milliseconds on the host's clock until the result is whole, after one call that compiles."""

    def finished():
        return work()[0, 0, 0, 0, 0].item()

    finished()
    return summary(call_times(finished, [{}], repeats))


def distance(found, exact):
    return round(((found.float() - exact).norm() / exact.norm()).item(), 5)


def random_peer(family, full, depth, dtype, device):
    """With the types that `from_pretrained` would give it."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device):
            peer = family.peer(full, **({family.DEPTH: depth} if depth else {}))
    finally:
        torch.set_default_dtype(default)
    parameters = dict(peer.named_parameters())
    for name, values in drawn(peer, device):
        wide = any(part in name.split(".") for part in peer._keep_in_fp32_modules)
        parameters[name].data = values.to(dtype).to(torch.float32 if wide else dtype)
    return peer


def peer_times(work, repeats):
    """With cuDNN's attention, or with PyTorch's own choice if cuDNN refuses, which the report then says."""
    try:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return work(), timed(work, repeats) | {"attention": "cudnn"}
    except RuntimeError as error:
        return work(), timed(work, repeats) | {"attention": f"default, since cuDNN gave: {error!s:.120}"}


@torch.no_grad()
def passes(name, clip, target, repeats, *, full=True, depth=None, precisions=ALLOWED, check=True, device="cuda"):
    """Each time is shown at once, and then a report is given for each precision, with its error.

    Every model is given the same text, from our encoder.
    """
    family, generator, dtype = FAMILIES[name][0], torch.Generator(device).manual_seed(1), torch.bfloat16
    latents = torch.randn(1, 48, *latent_of(clip), device=device, generator=generator)
    tokens = torch.randint(256, (1, TEXT_TOKENS), device=device, generator=generator)
    case, peer = f"{name} {'x'.join(map(str, clip[:3]))}", random_peer(family, full, depth, dtype, device)
    try:
        theirs, baseline = peer_times(partial(family.peer_pass, peer, tokens, latents, TIMESTEP, clip.fps), repeats)
        show({"case": case, "diffusers_ms": baseline})
    except Exception as error:
        theirs, baseline = None, {"p50": math.nan}
        yield {"case": f"{case} diffusers", "failed": failure(error)}
    network, encoder = family.ours(peer, dtype)
    text = encoder(tokens)
    del peer, encoder

    def one_pass(precision, text=text, binding=None):
        release_memory()
        model = copy.deepcopy(network).float() if precision == "float32" else copy.deepcopy(network)
        if precision == "fp8":
            quantise_all(model)
        bound = binding and binding(model, target)
        condition = model.condition(text, model.grid(latent_of(clip)), clip.fps)
        return partial(model, latents, latents.new_full((1, latents.shape[2]), TIMESTEP), condition), bound

    def tuned(precision):
        work, binding = one_pass(precision, binding=Binding)
        times, plan = timed(work, repeats), binding.plan()
        report = {"case": f"{case} {precision}", "ms": times, "times_faster": round(baseline["p50"] / times["p50"], 3)}
        report["implementations"] = sorted({row["implementation"] for row in plan})
        show(report := report | {"untuned": [row["site"] for row in plan if not row["tuned"]]})
        return report, work()

    results = {}
    for precision in precisions:
        try:
            results[precision] = tuned(precision)
        except Exception as error:
            yield {"case": f"{case} {precision}", "failed": failure(error)}
    if not check:
        return
    exact = one_pass("float32", tree_map_only(torch.Tensor, torch.Tensor.float, text))[0]()
    baseline["error"] = None if theirs is None else distance(theirs, exact)
    for precision, (report, found) in results.items():
        error, plain = distance(found, exact), distance(one_pass(precision)[0](), exact)
        holds = error <= ALLOWED[precision] * plain and not report["untuned"]
        yield report | {"diffusers_ms": baseline, "error": error, "plain_error": plain, "holds": holds}


def loaded(name, precision, **memory):
    """The text encoder's weights are narrowed where they are drawn, which halves what the host must take."""
    pipeline = FAMILIES[name][1]()
    weights = pipeline.text_weights
    pipeline.text_weights = lambda: ((key, each.bfloat16()) for key, each in weights())
    return load_video_model(pipeline, detect_arch(), precision, Memory(**memory))


def clips(name, precision, steps):
    """Loading's peak includes drawing the random weights on the GPU. Neither peak includes the CUDA context."""
    (clip, limit), began = CLIPS[name], time.perf_counter()
    model, case = loaded(name, precision), f"{name} {'x'.join(map(str, clip[:3]))} {precision}, {steps} steps"
    held, peak = (round(size() / 1e9, 2) for size in (torch.cuda.memory_reserved, torch.cuda.max_memory_reserved))
    yield {"case": case, "ready_s": round(time.perf_counter() - began, 1), "held_gb": held, "loading_gb": peak}
    pixels = np.random.default_rng(0).integers(0, 256, (clip.height, clip.width, 3), np.uint8)
    image = pixels if model.spec.takes_image else None
    negative = "blurred " * (60 if name == "wan" else 350)  # As long as each model's usual one.
    with within(limit):
        video = model.generate(PROMPT, negative_prompt=negative, image=image, steps=steps, seed=0, **clip._asdict())
    peak, used = torch.cuda.max_memory_reserved() / 1e9, torch.cuda.max_memory_allocated() / 1e9
    yield {
        "case": case,
        "generate_s": round(model.report.seconds, 1),
        "gb": {"peak": round(peak, 2), "peak_in_use": round(used, 2), "limit": limit},
        "holds": bool(peak <= limit and video[-1].std() > 1),
    }


def shortcuts(name, precision, steps):
    model = loaded(name, precision, offload_text=False)
    generate = partial(model.generate, PROMPT, seed=0, **SHORT_CLIP._asdict())
    generate(steps=1, neighbourhoods=NEAR)
    generate(steps=steps)
    exact = round(model.report.seconds, 2)
    for shortcut in ({"step_cache": 0.3}, {"neighbourhoods": NEAR}):
        generate(steps=steps, measure_error=True, **shortcut)
        yield {"case": f"{name} {precision} {shortcut}", "exact_seconds": exact, **asdict(model.report)}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["passes", "clips", "shortcuts"])
    parser.add_argument("--models", nargs="+", choices=list(FAMILIES), default=list(FAMILIES))
    parser.add_argument("--precision", nargs="+", choices=list(ALLOWED), help="by default both for passes, else bf16")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--no-check", action="store_true", help="leave out the passes in float32 and plain PyTorch")
    parser.add_argument("--depth", type=int, help="so many layers in a pass: a quick trial of the same kernels")
    given = parser.parse_args(arguments)
    if given.what == "passes":
        options = {"depth": given.depth, "precisions": given.precision or ALLOWED, "check": not given.no_check}
        target = Target.present()
        return show_all((name, passes(name, PASSES[name], target, given.repeats, **options)) for name in given.models)
    work, steps = (clips, 2) if given.what == "clips" else (shortcuts, 12)
    cases = product(given.models, given.precision or ["bf16"])
    return show_all((" ".join(case), work(*case, given.steps or steps)) for case in cases)


if __name__ == "__main__":
    sys.exit(main())
