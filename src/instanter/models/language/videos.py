"""A video's frames, from memory or from a file. Their number and size are known before any is decoded."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from instanter.errors import InputError
from instanter.models.language.images import Pixels, decoded, local_path, open_image, shape_of
from instanter.robots.arrays import as_array
from instanter.robots.resizing import Shape


class Video(NamedTuple):
    total: int
    shape: Shape
    """Before any rotation."""
    rate: float | None
    """Frames a second, which only a file knows."""
    frames: Callable[[Sequence[int]], Iterator[Pixels]]
    """Gives the frames at these indices, which never go down, in RGB and upright."""


def open_video(source: Any, where: str) -> Video:
    if isinstance(source, str | os.PathLike):
        return _from_file(local_path(source, where), where)
    if not isinstance(source, list | tuple):
        source = as_array(source, where)
        if source.ndim != 4:
            raise InputError(f"{where}: expected frames as [frames, height, width, 3], got {list(source.shape)}")
    if not len(source):
        raise InputError(f"{where}: the video has no frames")

    def frames(indices: Sequence[int]) -> Iterator[Pixels]:
        for index in indices:
            with ExitStack() as files:
                what = f"{where}, frame {index}"
                yield decoded(open_image(source[index], what, files), what)

    with ExitStack() as files:
        return Video(len(source), shape_of(open_image(source[0], f"{where}, frame 0", files)), None, frames)


def _from_file(path: os.PathLike[str], where: str) -> Video:
    with _stream(path, where) as stream:
        shape, rate = (stream.height, stream.width), stream.average_rate or stream.guessed_rate
        # Many containers give no count, or one that includes frames that were cut.
        total = sum(1 for packet in stream.container.demux(stream) if packet.size and not packet.is_discard)
    if not (total and rate and all(shape)):
        raise InputError(f"{where}: expected frames and a frame rate in {path}, found {total} frames at {rate}")

    def frames(indices: Sequence[int]) -> Iterator[np.ndarray]:
        wanted, index = Counter(indices), -1
        with _stream(path, where) as stream:
            stream.thread_type = "AUTO"
            for index, frame in enumerate(stream.container.decode(stream)):
                if index in wanted:
                    turns = round(frame.rotation / 90)
                    yield from [np.rot90(frame.to_ndarray(format="rgb24"), turns)] * wanted[index]
                if index == indices[-1]:
                    return
        raise InputError(f"{where}: expected {total} frames in {path}, but only {index + 1} can be decoded")

    return Video(total, shape, float(rate), frames)


@contextmanager
def _stream(path: os.PathLike[str], where: str) -> Iterator[Any]:
    try:
        import av
    except ImportError:
        raise InputError(f"{where}: reading a video file needs PyAV: pip install av") from None
    try:
        # A playlist could otherwise name URLs and other files.
        with open(path, "rb") as file, av.open(file, "r", container_options={"protocol_whitelist": "none"}) as held:
            if not held.streams.video:
                raise InputError(f"{where}: {path} holds no video")
            yield held.streams.video[0]
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"{where}: cannot decode {path}: {error.strerror}") from None
