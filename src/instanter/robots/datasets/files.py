"""Single rows of parquet files and single frames of videos, through the `dataset` extra."""

import io
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from instanter.errors import InputError
from instanter.robots.pictures import decoding, upright_rgb

_BATCH = 32
"""Rows decoded at once. A row may hold several pictures."""


def read_table(path: Path) -> list[dict[str, Any]]:
    """Every row, less the statistics, which are most of an episode table."""
    with _extra("pyarrow.parquet").ParquetFile(path) as file:
        return file.read([name for name in file.schema_arrow.names if not name.startswith("stats/")]).to_pylist()


def read_row(path: Path, episode: int, frame: int, columns: Sequence[str]) -> dict[str, Any]:
    """The row of an episode's `frame`, counted from its first."""
    with _extra("pyarrow.parquet").ParquetFile(path) as file:
        if missing := [name for name in columns if name not in file.schema_arrow.names]:
            raise InputError(f"expected the columns {missing} in {path}, found {file.schema_arrow.names}")
        rows = np.flatnonzero(file.read(["episode_index"])[0].to_numpy() == episode)
        if frame >= len(rows):
            raise InputError(f"expected at least {frame + 1} rows of episode {episode} in {path}, found {len(rows)}")
        starts = np.cumsum([0, *(file.metadata.row_group(index).num_rows for index in range(file.num_row_groups))])
        group = int(np.searchsorted(starts, rows[frame], "right")) - 1
        skip = int(rows[frame] - starts[group])
        batches = file.iter_batches(_BATCH, [group], columns)
        while skip >= len(batch := next(batches)):
            skip -= len(batch)
        return batch.slice(skip, 1).to_pylist()[0]


def read_picture(cell: Mapping[str, Any], what: str) -> np.ndarray:
    """A picture embedded in a row, as uint8 RGB."""
    with decoding(what), Image.open(io.BytesIO(cell["bytes"]), formats=("PNG", "JPEG")) as picture:
        return np.array(upright_rgb(picture))


def read_video_frame(path: Path, seconds: float, tolerance: float) -> np.ndarray:
    """The frame shown within `tolerance` of `seconds`, as uint8 RGB."""
    av = _extra("av")
    try:
        with path.open("rb") as file, av.open(file, format="mp4") as container:
            stream = container.streams.video[0]
            container.seek(int(max(0, seconds - tolerance) / stream.time_base), stream=stream)
            for frame in container.decode(stream):
                if abs(frame.time - seconds) <= tolerance:
                    return frame.to_ndarray(format="rgb24")
                if frame.time > seconds:
                    break
    except av.FFmpegError as error:
        raise InputError(f"cannot decode {path}: {error.strerror}") from None
    raise InputError(f"expected a frame at {seconds:.3f} s in {path}, found none")


def _extra(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise InputError(f"reading a LeRobot dataset needs {package}: pip install 'instanter[dataset]'") from None
