"""A policy behind a socket, for many robots at once. `docs/serving.md` gives the protocol."""

from instanter.serve.server import running
from instanter.serve.settings import Settings

__all__ = ["Settings", "running"]
