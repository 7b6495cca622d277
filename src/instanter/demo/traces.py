"""Charts of what the joints were told to do."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from instanter.demo.camera import BACKGROUND
from instanter.demo.canvas import FAINT, GRID, INK, Box, Canvas, Colour
from instanter.demo.trials import Trial
from instanter.demo.world import COLOURS, JOINTS, RATE

_COLUMN, _ROW, _GAP, _LEFT, _TOP = 250, 140, 16, 96, 96


def plot(trials: Sequence[Trial]) -> Image.Image:
    """A column for each trial: both joints, then the speed, in which a jump at a seam would be a spike."""
    canvas = Canvas(_LEFT + max(2, len(trials)) * (_COLUMN + _GAP), _TOP + 3 * (_ROW + _GAP) + 16)
    canvas.text(_GAP, 24, "Joint traces of the demonstration task", 18, INK)
    canvas.text(_GAP, 48, "White: commands.   Colour: the named light.   Dots: a new chunk takes over.", 13)
    speeds = [RATE * np.linalg.norm(np.diff(trial.episode.commands, axis=0), axis=1) for trial in trials]
    fastest = int(max(each.max() for each in speeds)) + 1
    for row, (name, low, high) in enumerate([*((joint, -1, 1) for joint in JOINTS), ("speed", 0, fastest)]):
        top = _TOP + row * (_ROW + _GAP)
        canvas.text(_GAP, top + _ROW / 2, name, 14, INK)
        for share in (0, 0.5, 1):
            canvas.text(_LEFT - 8, top + 6 + share * (_ROW - 12), f"{high - share * (high - low):g}", 12, anchor="rm")

    for column, (trial, speed) in enumerate(zip(trials, speeds, strict=True)):
        episode, left = trial.episode, _LEFT + column * (_COLUMN + _GAP)
        boxes = [Box(left, _TOP + row * (_ROW + _GAP), _COLUMN, _ROW) for row in range(3)]
        canvas.text(left, _TOP - 14, episode.prompt, 14, COLOURS[episode.target])
        canvas.text(left + _COLUMN, _TOP - 14, outcome(trial), 13, anchor="rm")
        for joint in range(len(JOINTS)):
            draw_joint(canvas, boxes[joint], trial, joint, episode.ticks)
        _draw_frame(canvas, boxes[-1])
        _draw_commands(canvas, _placed(boxes[-1], 2 * speed / fastest - 1, episode.ticks, first=1), trial, first=1)
        bottom = boxes[-1].top + _ROW + 14
        canvas.text(left, bottom, "0", 12)
        canvas.text(left + _COLUMN, bottom, f"{episode.ticks / RATE:.2f} s", 12, anchor="rm")
    return canvas.finished()


def outcome(trial: Trial) -> str:
    episode = trial.episode
    return "caught" if episode.success else "wrong light" if episode.caught else "out of time"


def draw_joint(canvas: Canvas, box: Box, trial: Trial, joint: int, ticks: int) -> None:
    """The first `ticks` commands for one joint, over the named spot's position on that axis."""
    episode = trial.episode
    spot = list(COLOURS).index(episode.target)
    wanted = np.array([episode.spots(tick + 1).now[spot, joint] for tick in range(ticks)])
    _draw_frame(canvas, box)
    canvas.line(_placed(box, wanted, episode.ticks), _dimmed(COLOURS[episode.target]), 7)
    _draw_commands(canvas, _placed(box, np.array(episode.commands)[:ticks, joint], episode.ticks), trial)


def _draw_frame(canvas: Canvas, box: Box) -> None:
    canvas.fill(box, BACKGROUND)
    canvas.line([(box.left + x, box.top + box.height / 2) for x in (0, box.width)], GRID)


def _draw_commands(canvas: Canvas, points: list[tuple[float, float]], trial: Trial, first: int = 0) -> None:
    canvas.line(points, INK, 1.7)
    for (x, y), tick in zip(points, trial.ticks[first:], strict=False):
        if tick.seam or tick.held:
            canvas.dot(x, y, 3, FAINT if tick.held else INK)


def _placed(box: Box, values: np.ndarray, ticks: int, first: int = 0) -> list[tuple[float, float]]:
    """Points for `values` from -1 to 1, one a tick from tick `first`, in a box that spans `ticks`."""
    xs = box.left + 6 + (box.width - 12) * (first + np.arange(len(values))) / (ticks - 1)
    ys = box.top + box.height / 2 - (box.height / 2 - 6) * values.clip(-1, 1)
    return list(zip(xs.tolist(), ys.tolist(), strict=True))


def _dimmed(colour: Colour) -> Colour:
    red, green, blue = ((3 * part + ground) // 4 for part, ground in zip(colour, BACKGROUND, strict=True))
    return red, green, blue
