"""`instanter doctor`: whether this machine can run a policy, and what to do if not."""

import os
import platform
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import redirect_stdout
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Literal, NamedTuple

import typer
from rich.text import Text

from instanter.cli.console import print_json, show, table
from instanter.cli.flags import AsJson
from instanter.errors import HardwareError
from instanter.hardware import detect_arch

_PACKAGES = ("instanter", "torch", "triton", "numpy", "safetensors", "tensorstore", "huggingface_hub", "tokenizers")
_COLOURS = {"ok": "green", "note": "yellow", "problem": "bold red"}


class Check(NamedTuple):
    name: str
    status: Literal["ok", "note", "problem"]
    found: str
    advice: str = ""


def doctor(as_json: AsJson = False) -> None:
    """Check the installation, the GPU and the caches. Exits with 1 if something is broken."""
    versions = {"python": platform.python_version()} | {package: _version(package) for package in _PACKAGES}
    with redirect_stdout(sys.stderr):
        checks = list(_checks())
    healthy = all(check.status != "problem" for check in checks)
    if as_json:
        print_json({"ok": healthy, "versions": versions, "checks": [check._asdict() for check in checks]})
    else:
        show(", ".join(f"{package} {number or 'absent'}" for package, number in versions.items()), "")
        rows = (
            (check.name, Text(check.status, _COLOURS[check.status]), f"{check.found}\n{check.advice}".strip())
            for check in checks
        )
        show(table(rows))
    if not healthy:
        raise typer.Exit(1)


def _checks() -> Iterator[Check]:
    try:
        import torch
    except (ImportError, OSError) as error:
        yield Check("torch", "problem", f"cannot be imported: {error}", "Install torch 2.11 or later again.")
        return
    yield _cuda()
    usable = False
    if torch.cuda.is_available():
        gpu = _gpu()
        usable = gpu.status == "ok"
        yield gpu
    for check in (_triton(), _compiler(), _headers(), _kernel_cache()):
        # Only the GPU's kernels need these.
        yield check if usable or check.status == "ok" else check._replace(status="note")
    selftest = _selftest() if usable else Check("self-test", "note", "not run, since there is no supported GPU")
    yield selftest
    yield _tokenizer()
    yield from _attention("cuda" if selftest.status == "ok" else "cpu")


def _cuda() -> Check:
    import torch

    if torch.cuda.is_available():
        try:
            return Check("CUDA", "ok", f"{torch.version.cuda}, with cuDNN {torch.backends.cudnn.version()}")
        except RuntimeError as error:
            return Check(
                "CUDA",
                "problem",
                f"{torch.version.cuda}, but torch refuses its cuDNN: {error}",
                "Take any other cuDNN out of LD_LIBRARY_PATH, and hide an older GPU with CUDA_VISIBLE_DEVICES.",
            )
    if not shutil.which("nvidia-smi"):
        return Check(
            "CUDA", "note", "no NVIDIA driver found", "Pass --hardware cpu: the same actions, but not in real time."
        )
    if torch.version.cuda is None:
        return Check(
            "CUDA",
            "problem",
            f"an NVIDIA driver is installed, but torch {torch.__version__} is built without CUDA",
            "Install a CUDA build of torch, or pass --hardware cpu.",
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return Check(
        "CUDA",
        "problem",
        f"torch, built for CUDA {torch.version.cuda}, sees no GPU"
        + ("" if visible is None else f" (CUDA_VISIBLE_DEVICES is {visible!r})"),
        f"Check that nvidia-smi lists the GPU and CUDA {torch.version.cuda} or later, or pass --hardware cpu.",
    )


def _gpu() -> Check:
    import torch

    try:
        arch = detect_arch()
        name, (free, total) = torch.cuda.get_device_name(), torch.cuda.mem_get_info()
    except RuntimeError as error:
        return Check("GPU", "problem", str(error), "Choose another with CUDA_VISIBLE_DEVICES, or pass --hardware cpu.")
    return Check("GPU", "ok", f"{name} ({arch}), {free / 1e9:.1f} of {total / 1e9:.1f} GB free")


def _triton() -> Check:
    try:
        import triton
    except (ImportError, OSError) as error:
        return Check("Triton", "problem", f"cannot be imported: {error}", "Install the Triton that torch asks for.")
    if triton.knobs.runtime.interpret:
        return Check("Triton", "problem", "interprets kernels, which is wrong in bf16", "Unset TRITON_INTERPRET.")
    return Check("Triton", "ok", triton.__version__)


def _compiler() -> Check:
    """Triton builds a small C launcher for each kernel, with the first of these that it finds."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if path := next(filter(None, map(shutil.which, names)), None):
        return Check("C compiler", "ok", path)
    advice = "Triton needs one to launch kernels: install gcc, or set CC to a compiler."
    return Check("C compiler", "problem", f"found no {' or '.join(names)}", advice)


def _headers() -> Check:
    header = Path(sysconfig.get_path("include"), "Python.h")
    if header.is_file():
        return Check("Python headers", "ok", str(header))
    package = f"python{sysconfig.get_python_version()}-dev"
    advice = f"Triton needs them to launch kernels: install {package}, or your system's equivalent."
    return Check("Python headers", "problem", f"there is no {header}", advice)


def _kernel_cache() -> Check:
    default = Path(os.environ.get("TRITON_HOME", Path.home()), ".triton", "cache")
    folder = Path(os.environ.get("TRITON_CACHE_DIR", default)).absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        advice = "Set TRITON_CACHE_DIR to a folder that you can write to."
        return Check("kernel cache", "problem", f"{folder} cannot be written", advice)
    kernels = sum(1 for _ in folder.glob("*/*.cubin"))
    contents = f"{kernels} compiled kernels" if kernels else "empty, so the first start on a GPU compiles"
    return Check("kernel cache", "ok", f"{folder}: {contents}")


def _selftest() -> Check:
    try:
        from instanter.kernels.selftest import selftest

        selftest()
    except (HardwareError, ImportError) as error:
        advice = "Mend any problem above. Otherwise, install the Triton and the driver that this torch asks for."
        if detect_arch() == "thor":
            advice = "On Thor, set TRITON_PTXAS_BLACKWELL_PATH to the ptxas of CUDA 13. " + advice
        return Check("self-test", "problem", str(error), advice)
    return Check("self-test", "ok", "a kernel compiled, ran and gave the right answer")


def _tokenizer() -> Check:
    from instanter.checkpoints.tokenizers import PALIGEMMA_SIZE, TokenizerSource

    # With no checkpoint to look in, only the caches are searched.
    if path := TokenizerSource(Path(os.devnull), PALIGEMMA_SIZE).find():
        return Check("tokenizer", "ok", str(path))
    found = "PaliGemma's is not in the caches of Instanter, openpi or Hugging Face"
    return Check("tokenizer", "note", found, "The first load downloads it. Offline, pass --tokenizer.")


def _attention(device: str) -> Iterator[Check]:
    """What each back end of `instanter.attention` says to two usual calls. None of them is needed."""
    import torch

    try:
        from instanter.attention import explain
    except (ImportError, OSError) as error:
        yield Check("attention", "note", f"cannot be imported: {error}", "Mend any problem above.")
        return
    x = torch.empty(1, 256, 2, 128, dtype=torch.bfloat16, device=device)
    dense, windowed = explain(x, x, x), explain(x, x, x, window_size=16)
    for name in dense:
        reasons = {"dense attention": dense[name], "neighbourhoods": windowed[name]}
        taken = " and ".join(call for call, reason in reasons.items() if reason is None)
        refusals = "; ".join(dict.fromkeys(filter(None, reasons.values())))
        found = "; ".join(filter(None, (taken and f"takes {taken}", refusals)))
        yield Check(f"attention: {name}", "ok" if taken else "note", found)


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
