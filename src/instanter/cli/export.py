"""`instanter export`: write a model for a target that has no PyTorch."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Annotated, Any

import typer

import instanter
from instanter.cli.console import print_json
from instanter.cli.flags import AsJson, Checkpoint, model_flags
from instanter.cli.kinds import given


def _tvm_flag(text: str, metavar: str) -> Any:
    return typer.Option(help=text, metavar=metavar, show_default=False, rich_help_panel="TVM")


@model_flags
def export(
    checkpoint: Checkpoint,
    format: Annotated[str, typer.Option(metavar="NAME", help="tvm, onnx or gguf.")],
    output: Annotated[str, typer.Option(metavar="PATH", help="The folder to write, or for gguf the file.")],
    force: Annotated[bool, typer.Option("--force", help="Replace an earlier export or a file.")] = False,
    target: Annotated[
        str | None, _tvm_flag("llvm (the default), cuda, opencl, metal, or a whole target.", "KIND|JSON")
    ] = None,
    target_host: Annotated[str | None, _tvm_flag("Another processor to build for, such as aarch64.", "TARGET")] = None,
    opt_level: Annotated[int | None, _tvm_flag("From 0 to 4; 3 by default.", "N")] = None,
    tune: Annotated[int | None, _tvm_flag("Tune with MetaSchedule, for this many trials.", "TRIALS")] = None,
    tune_database: Annotated[str | None, _tvm_flag("Keep tuning records here, and use those there.", "DIR")] = None,
    threads: Annotated[int | None, _tvm_flag("The CPU threads to run with.", "N")] = None,
    as_json: AsJson = False,
    *,
    flags: dict[str, Any],
) -> None:
    """Write the model for TVM, ONNX or GGUF, and check it against its source.

    Here --precision is fp32 or fp16; for tvm also int8 or int4; for gguf also bf16, q8_0 or q4_0.
    """
    settings = given(target=target, target_host=target_host, opt_level=opt_level, tune=tune)
    settings |= given(tune_database=tune_database, threads=threads)
    with redirect_stdout(sys.stderr):
        report = instanter.export_model(checkpoint, format=format, output=output, force=force, **settings | flags)
    if as_json:
        print_json(asdict(report) | {"paths": [str(path) for path in report.paths]})
        return
    print(f"Wrote {' and '.join(map(str, report.paths))}: {report.format}, {report.precision}.")
    for check in report.checks:
        print(f"  {check.name}: error {check.error:.2g} against the source, bound {check.bound:.2g}")
    if report.not_run:
        print(f"built, not run: {report.not_run}")
    for note in report.notes:
        print(note)
