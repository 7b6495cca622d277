"""`load_model`: stream the weights to the device, bind kernels, capture graphs."""

import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn

from instanter.errors import CheckpointError, HardwareError
from instanter.hardware import resolve_hardware
from instanter.models.pipeline import Pipeline
from instanter.runtime.engines import Engine, PlainEngine
from instanter.runtime.opening import PRECISIONS, is_tuned, open_pipeline, resolve_precision
from instanter.runtime.policy import Policy
from instanter.runtime.sampling import FlowSampler

logger = logging.getLogger("instanter")


def load_model(
    checkpoint: str | os.PathLike[str],
    *,
    config: str | None = None,
    framework: str = "torch",
    hardware: str = "auto",
    precision: str = "auto",
    progress: bool | None = None,
    **options: Any,
) -> Policy:
    """Load a checkpoint (a folder, a file or a Hugging Face id) as it is. Nothing compiles after this returns.

    `config` names the model, and is detected when `None`. `hardware="auto"` takes the current GPU and never the CPU.
    `precision="auto"` is bf16 on a GPU and float32 on a CPU. `progress` shows a bar, by default on a terminal only.
    `options` say what the checkpoint cannot, such as `recipe`, `cameras`, `tokenizer` and `steps`.
    """
    arch = resolve_hardware(hardware)
    precision = resolve_precision(precision, arch)
    _, pipeline = open_pipeline(checkpoint, config, framework, arch, options)
    pipeline.processor.prepare()
    for notice in pipeline.notices:
        logger.warning(notice)
    return Policy(pipeline.processor, load_engine(pipeline, arch, precision, progress=progress))


def load_engine(
    pipeline: Pipeline, arch: str, precision: str, *, plain: bool = False, progress: bool | None = False
) -> Engine:
    """With `plain`, the model stays unbound even where kernels could run it."""
    device = "cpu" if arch == "cpu" else f"cuda:{torch.cuda.current_device()}"
    shown = sys.stderr.isatty() if progress is None else progress
    with Progress(console=Console(stderr=True), disable=not shown, transient=True, redirect_stdout=False) as bar:
        try:
            with torch.device("meta"):
                model = pipeline.build().eval()
            task = bar.add_task("Reading weights", total=sum(each.numel() for each in model.parameters()))
            for parameter in _fill(model, pipeline.weights(device), device, PRECISIONS[precision]):
                bar.advance(task, parameter.numel())
            sampler = FlowSampler(model, pipeline.steps)
            engine: Engine
            if plain or not is_tuned(arch, precision):
                engine = PlainEngine(sampler, pipeline.processor.letterbox)
            else:
                # Imported here, so that a CPU needs no Triton.
                from instanter.kernels.target import Target
                from instanter.runtime.graphed import GraphedEngine

                def track(buckets: list[Any]) -> Any:
                    return bar.track(buckets, description="Compiling kernels and capturing graphs")

                torch.cuda.empty_cache()
                engine = GraphedEngine(sampler, pipeline.processor, Target.of(arch), track)
        except torch.OutOfMemoryError as error:
            raise HardwareError(f"the model does not fit in the GPU's free memory at {precision}: {error}") from None
    if arch != "cpu":
        torch.cuda.empty_cache()
        logger.info("%s is ready on %s in %s, in %.1f GB", pipeline.config, arch, precision, _reserved_gigabytes())
    return engine


def _reserved_gigabytes() -> float:
    return torch.cuda.memory_reserved() / 1e9


def _fill(model: nn.Module, weights: Iterator[tuple[str, Tensor]], device: str, dtype: torch.dtype) -> Iterator[Tensor]:
    """Set each parameter exactly once, and yield it."""
    waiting = {name: parameter.shape for name, parameter in model.named_parameters()}
    sums = {}
    for name, tensor in weights:
        shape = waiting.pop(name, None)
        if shape != tensor.shape:
            expected = "no such tensor" if shape is None else list(shape)
            raise CheckpointError(f"{name}: expected {expected}, found {list(tensor.shape)}")
        parameter = nn.Parameter(_copy(tensor, device, dtype), requires_grad=False)
        owner, _, leaf = name.rpartition(".")
        model.get_submodule(owner).register_parameter(leaf, parameter)
        sums[name] = parameter.sum(dtype=torch.float32)
        del tensor
        yield parameter
    if waiting:
        raise CheckpointError(f"the checkpoint gave no tensor for: {', '.join(waiting)}")
    for name, total in sums.items():
        if not total.isfinite():
            raise CheckpointError(f"the weights of {name} hold NaN or infinity; the checkpoint is damaged or diverged")


def _copy(tensor: Tensor, device: str, dtype: torch.dtype) -> Tensor:
    """A contiguous copy, converted on the device in pieces of about 64M values, which bounds the scratch memory."""
    copy = torch.empty(tensor.shape, dtype=dtype, device=device)
    if tensor.ndim == 0:
        return copy.copy_(tensor)
    rows = max(1, (len(tensor) << 26) // max(1, tensor.numel()))
    for target, source in zip(copy.split(rows), tensor.split(rows), strict=True):
        target.copy_(source.to(device))
    return copy
