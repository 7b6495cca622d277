"""`instanter serve`: a policy behind a socket."""

from typing import Annotated, Any

import typer

import instanter
from instanter.cli.flags import Checkpoint, model_flags

_GPU_BATCH = 8


@model_flags
def serve(
    checkpoint: Checkpoint,
    host: Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="INSTANTER_API_KEY", metavar="KEY", help="Require this key of every client.")
    ] = None,
    max_batch: Annotated[
        int | None, typer.Option(metavar="N", help=f"Requests in one batch; {_GPU_BATCH} on a GPU and 1 on a CPU.")
    ] = None,
    max_connections: Annotated[int, typer.Option(metavar="N", help="Clients at once.")] = 64,
    max_queue: Annotated[int, typer.Option(metavar="N", help="Requests that may wait for a batch.")] = 64,
    max_message_mb: Annotated[float, typer.Option(metavar="MB", help="The size of a request.")] = 32,
    poll_ms: Annotated[
        float, typer.Option(metavar="MS", help="Spend a core on polling for a lone robot, this long after each reply.")
    ] = 0,
    *,
    flags: dict[str, Any],
) -> None:
    """Serve a policy to robots, over openpi's protocol and JSON. SIGHUP loads it again; SIGTERM stops."""
    from instanter.serve import Settings
    from instanter.serve.process import serve_forever

    limits = {"max_connections": max_connections, "max_queue": max_queue}
    settings = Settings(host, port, api_key, max_batch, **limits, max_message_mb=max_message_mb, poll_ms=poll_ms)
    on_cpu = str(flags.get("hardware")).lower() == "cpu"
    options: dict[str, Any] = {"max_batch": max_batch or (1 if on_cpu else _GPU_BATCH)} | flags
    raise typer.Exit(serve_forever(checkpoint, lambda path: instanter.load_model(path, **options), settings))
