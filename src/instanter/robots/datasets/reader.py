"""A LeRobot dataset's folder, v3.0 or v2.1, read one observation at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from instanter.errors import InputError
from instanter.robots.datasets.columns import MODALITY, find_columns
from instanter.robots.datasets.files import read_picture, read_row, read_table, read_video_frame
from instanter.robots.spec import PolicySpec

INFO = "meta/info.json"


class _Episode(NamedTuple):
    number: int
    length: int
    data: str
    videos: dict[str, tuple[str, float]]
    """For each feature, the file and the second at which the episode starts in it."""


class Dataset:
    """Its frames, through all episodes, as keywords for `predict`."""

    def __init__(self, folder: Path, spec: PolicySpec) -> None:
        self._folder = folder
        with self._reading():
            self._info = info = json.loads((folder / INFO).read_bytes())
            # v2.0 differs from v2.1 only in its statistics.
            layouts = {"v3.0": self._shared_files, "v2.1": self._episode_files, "v2.0": self._episode_files}
            if (version := info["codebase_version"]) not in layouts:
                raise InputError(f"expected a LeRobot dataset of {', '.join(layouts)} at {folder}, found {version}")
            features = info["features"]
            grouped = spec.modalities and (folder / MODALITY).exists()
            self._columns = find_columns(
                features, spec, json.loads((folder / MODALITY).read_bytes()) if grouped else {}
            )
            videos = [key for key, _, _ in self._columns.cameras.values() if features[key]["dtype"] == "video"]
            self._tasks, self._episodes = layouts[version](videos)
            for number, length, *_ in self._episodes:
                if type(length) is not int or not 0 <= length < 1 << 31:
                    raise ValueError(f"episode {number} has the length {length!r:.40}")
            self._starts = np.cumsum([0, *(episode.length for episode in self._episodes)])
        if not len(self):
            raise InputError(f"expected at least one episode in the dataset at {folder}, found none")

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        place = int(np.searchsorted(self._starts, index, "right")) - 1
        episode, frame = self._episodes[place], index - int(self._starts[place])
        cameras, parts, task = self._columns
        needed = {0: ["timestamp", task]}
        for key, moment, _ in (*parts, *cameras.values()):
            needed.setdefault(moment, ["timestamp"]).extend([] if key in episode.videos else [key])
        with self._reading():
            # A moment outside the episode gets its nearest frame, as in GR00T's training.
            frames = {moment: min(max(frame + moment, 0), episode.length - 1) for moment in needed}
            rows = {
                moment: read_row(self._folder / episode.data, episode.number, frames[moment], list(dict.fromkeys(keys)))
                for moment, keys in needed.items()
            }
            features = self._info["features"]
            state = [np.ravel(rows[at][key]).astype(features[key]["dtype"])[entries] for key, at, entries in parts]
            if not isinstance(prompt := self._tasks[np.ravel(rows[0][task])[0]], str):
                raise ValueError(f"a task is {prompt!r:.40}, and not text")
            return {
                "images": {name: self._frame(episode, rows[at], key) for name, (key, at, _) in cameras.items()},
                "prompt": prompt,
                "state": np.concatenate(state) if state else None,
            }

    def _frame(self, episode: _Episode, row: dict[str, Any], key: str) -> np.ndarray:
        if key not in episode.videos:
            return read_picture(row[key], f"{key} in {self._folder / episode.data}")
        file, start = episode.videos[key]
        return read_video_frame(self._folder / file, start + row["timestamp"], tolerance=0.25 / self._info["fps"])

    def _shared_files(self, videos: list[str]) -> tuple[dict[int, str], list[_Episode]]:
        """v3.0, where a file holds many episodes and tables say which."""

        def file(template: str, row: dict[str, Any], stem: str, **names: str) -> str:
            numbers = {name: row[f"{stem}/{name}"] for name in ("chunk_index", "file_index")}
            return self._info[template].format(**numbers, **names)

        def video(row: dict[str, Any], key: str) -> tuple[str, float]:
            return file("video_path", row, f"videos/{key}", video_key=key), row[f"videos/{key}/from_timestamp"]

        episodes = [
            _Episode(
                row["episode_index"],
                row["length"],
                file("data_path", row, "data"),
                {key: video(row, key) for key in videos},
            )
            for path in sorted(self._folder.glob("meta/episodes/*/*.parquet"))
            for row in read_table(path)
        ]
        # The text is the index of a pandas table, which early releases left unnamed.
        rows = read_table(self._folder / "meta/tasks.parquet")
        return {row["task_index"]: row["task" if "task" in row else "__index_level_0__"] for row in rows}, episodes

    def _episode_files(self, videos: list[str]) -> tuple[dict[int, str], list[_Episode]]:
        """v2.1, where each episode has files of its own."""
        info, episodes = self._info, []
        for row in self._lines("meta/episodes.jsonl"):
            number = row["episode_index"]
            names = {"episode_index": number, "episode_chunk": number // info["chunks_size"]}
            files = {key: (info["video_path"].format(video_key=key, **names), 0.0) for key in videos}
            episodes.append(_Episode(number, row["length"], info["data_path"].format(**names), files))
        return {row["task_index"]: row["task"] for row in self._lines("meta/tasks.jsonl")}, episodes

    def _lines(self, name: str) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self._folder / name).read_bytes().splitlines() if line.strip()]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # A damaged file raises errors of many kinds.
            reason = f"{type(error).__name__}: {error}"
            raise InputError(f"the LeRobot dataset at {self._folder} is incomplete or damaged: {reason}") from None
