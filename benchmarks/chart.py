"""Draw the README's chart from the figures that `benchmarks.pi --output` kept.

python -m benchmarks.chart benchmarks/h100.json docs/latency.svg
"""

import json
import sys
from pathlib import Path
from typing import Any

WIDTH, LEFT, RIGHT, ROW, GAP = 760, 190, 130, 22, 16
BARS = {"bf16": ("Instanter, bf16", "#2a6fb0"), "fp8": ("Instanter, FP8", "#1b8a5a")}


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y + 15:.0f}" {attributes}>{words}</text>'


def floor_mark(x: float, y: float) -> str:
    return f'<rect x="{x - 1.5:.1f}" y="{y}" width="3" height="{ROW - 2}" fill="#111"/>'


def chart(shapes: dict[str, Any]) -> str:
    scale = (WIDTH - LEFT - RIGHT) / max(shape["yardstick_ms"] for shape in shapes.values())
    parts, y = [text(12, 8, "Milliseconds for one chunk of actions on an H100, median", 'font-size="15"')], 38

    def bar(name: str, colour: str, ms: float, note: str = "") -> None:
        parts.append(text(LEFT - 8, y, name, 'text-anchor="end"'))
        parts.append(f'<rect x="{LEFT}" y="{y + 2}" width="{ms * scale:.1f}" height="{ROW - 6}" fill="{colour}"/>')
        parts.append(text(LEFT + ms * scale + 6, y, f"{ms:.1f}{note}"))

    for name, shape in shapes.items():
        title = "{name}: {views} views, {tokens} tokens, chunk {chunk}".format(name=name, **shape["bf16"])
        parts.append(text(12, y, title, 'font-weight="bold"'))
        y += ROW
        bar("torch.compile, one graph", "#a3a8ad", shape["yardstick_ms"])
        for precision, (label, colour) in BARS.items():
            report, y = shape[precision], y + ROW
            bar(label, colour, report["predict_ms"]["p50"], f" ({report['speed_up']:.2f}x)")
            parts.append(floor_mark(LEFT + sum(report["floor_ms"].values()) * scale, y))
        y += ROW + GAP
    parts += [floor_mark(LEFT, y), text(LEFT + 10, y, "The floor: only the arithmetic, or reading the weights")]
    size = f'width="{WIDTH}" height="{y + ROW + 10}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#222">'
    return "\n".join([opening, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(chart(json.loads(Path(sys.argv[1]).read_text())["shapes"]))
