"""A user's own observations, as keywords for `predict`, wherever they are kept."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from instanter.checkpoints.files import typed_path
from instanter.errors import InputError
from instanter.robots.datasets.reader import INFO, Dataset
from instanter.robots.recording import read_record, record_files
from instanter.robots.spec import PolicySpec

Source = str | os.PathLike[str] | Sequence[Mapping[str, Any]]
"""A recording, a LeRobot dataset's folder, or a list of `{"images": ..., "prompt": ..., "state": ...}`."""

_KEYS = ("images", "prompt", "state")


def read_observations(source: Source, spec: PolicySpec, *, limit: int | None) -> Iterator[dict[str, Any]]:
    """`images`, `prompt` and `state`, for at most `limit` observations spread evenly over `source`.

    A source that is missing or empty is refused at once. The observations are then read one at a time.
    """
    if limit is not None and (type(limit) is not int or limit < 1):
        raise InputError(f"limit: expected a whole number from 1 up, found {limit!r:.40}")
    if isinstance(source, str | os.PathLike):
        path = typed_path(source)
        if (path / INFO).is_file():
            dataset = Dataset(path, spec)
            return (dataset[index] for index in _spread(len(dataset), limit))
        try:
            files = record_files(path)
        except InputError:
            raise InputError(
                f"expected a recording (.record files) or a LeRobot dataset (with {INFO}) at {path}, found neither"
            ) from None
        records = (read_record(files[index]) for index in _spread(len(files), limit))
        return ({key: getattr(record, key) for key in _KEYS} for record in records)
    if not isinstance(source, Sequence) or not source:
        raise InputError(f"observations: expected a path or a list that is not empty, found {source!r:.60}")
    return (_keywords(source[index], index) for index in _spread(len(source), limit))


def _spread(count: int, limit: int | None) -> Iterator[int]:
    """The middles of equal stretches."""
    taken = min(count, limit or count)
    return ((2 * index + 1) * count // (2 * taken) for index in range(taken))


def _keywords(given: Any, index: int) -> dict[str, Any]:
    if not isinstance(given, Mapping) or "images" not in given or not set(given) <= set(_KEYS):
        found = f"the keys {list(given)}" if isinstance(given, Mapping) else type(given).__name__
        raise InputError(f"observation {index}: expected a dict of images and perhaps prompt and state, found {found}")
    return {key: given.get(key) for key in _KEYS}
