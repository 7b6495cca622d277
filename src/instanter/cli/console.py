"""Results go to stdout, and everything else to stderr."""

import json
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

_PIPE_WIDTH = 100_000


def stdout() -> Console:
    """A console that reads no markup into names from a user's files, and breaks lines only on a terminal."""
    return Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else _PIPE_WIDTH)


def show(*parts: RenderableType) -> None:
    """Print without the trailing spaces that Rich pads a table with."""
    console = stdout()
    with console.capture() as capture:
        for part in parts:
            console.print(part)
    for line in capture.get().splitlines():
        print(line.rstrip())


def table(rows: Iterable[Sequence[str | Text]], header: Sequence[str] = (), *, numeric: bool = False) -> Table:
    """A borderless table whose cells wrap, where Rich would cut them short."""
    result = Table(*header, box=None, pad_edge=False, show_header=bool(header))
    for row in rows:
        result.add_row(*row)
    for column in result.columns:
        column.overflow = "fold"
        column.justify = "right" if numeric else "left"
    return result


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2))


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Show the library's notices and its reports of time and memory."""
    logger, handler = logging.getLogger("instanter"), _StderrHandler()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for each record, because a live progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "note: " if record.levelno >= logging.WARNING else ""
        print(prefix + self.format(record), file=sys.stderr)
