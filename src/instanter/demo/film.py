"""An animation of trials: the table, beside the prompt and the joints' traces."""

from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
from PIL import Image

from instanter.demo.camera import SIZE, Camera
from instanter.demo.canvas import INK, Box, Canvas
from instanter.demo.traces import draw_joint, outcome
from instanter.demo.trials import Trial
from instanter.demo.world import COLOURS, JOINTS, RATE

_TABLE, _MARGIN, _PANEL = 320, 16, 380
_TICKS_A_FRAME = 2
_FIRST_MS, _LAST_MS = 500, 700
"""An episode's first and last frames stay long enough to read."""
_VIEW, _POLICY_VIEW = Camera(_TABLE), Camera()


def write_gif(trials: Sequence[Trial], file: BinaryIO) -> None:
    frames, durations = [], []
    for trial in trials:
        ticks = [*range(0, trial.episode.ticks, _TICKS_A_FRAME), trial.episode.ticks]
        frames += [_frame(trial, tick) for tick in ticks]
        durations += [_FIRST_MS, *[1000 * _TICKS_A_FRAME // RATE] * (len(ticks) - 2), _LAST_MS]
    # With one palette and no dither, a pixel that stays the same is stored once.
    sample = Image.fromarray(np.vstack([np.asarray(frame) for frame in frames[:: len(frames) // 8 + 1]]))
    palette = sample.quantize(128, Image.Quantize.FASTOCTREE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(file, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)


def _frame(trial: Trial, tick: int) -> Image.Image:
    episode, left = trial.episode, _TABLE + 2 * _MARGIN
    canvas = Canvas(left + _PANEL + _MARGIN, _TABLE + 2 * _MARGIN)
    x: float = left
    for word in episode.prompt.split():
        x += canvas.text(x, 34, f"{word} ", 24, COLOURS.get(word, INK))
    x = left + canvas.text(left, 66, f"{tick / RATE:.2f} s   ", 15)
    if tick == episode.ticks:
        canvas.text(x, 66, outcome(trial), 15, INK)
    inset = left + _PANEL - SIZE
    canvas.text(inset - 8, 72, "the policy sees", 12, anchor="rm")
    for joint, name in enumerate(JOINTS):
        box = Box(left, 92 + 108 * joint, _PANEL, 100)
        draw_joint(canvas, box, trial, joint, tick)
        canvas.text(box.left + box.width - 8, box.top + 12, name, 12, anchor="rm")
    canvas.text(left, 314, "White: commands, 50 a second. Dots: a new chunk takes over.", 12)
    canvas.text(left, 331, "A small Pi0.5 on a demonstration task, served by Instanter.", 12)

    frame = canvas.finished()
    for camera, corner in ((_VIEW, _MARGIN), (_POLICY_VIEW, inset)):
        pixels = camera.render(episode.spots(tick), episode.path[tick]).astype(np.uint8)
        frame.paste(Image.fromarray(pixels), (corner, _MARGIN))
    return frame
