"""Draws the chart of docs/performance.md from its first table: a bar for each ratio, and a tick at its target."""

from html import escape
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).parents[1] / "docs"
CHART = DOCS / "images" / "speed.svg"

# In pixels.
WIDTH = 860
ROW_HEIGHT = 28
BAR_HEIGHT = 18
TOP = 56
BARS_START = 345
RATIO_OF_1 = 230

FASTER_COLOUR = "#1a7f37"
SLOWER_COLOUR = "#8c959f"


class Row(NamedTuple):
    work: str
    ratio: float
    target: float


def first_table(page: str) -> list[Row]:
    """Read the rows of the table whose columns are the work, both sides' figures, the ratio and the target."""
    from_table = dropwhile(lambda line: not line.startswith("|"), page.splitlines())
    _heading, _rule, *lines = takewhile(lambda line: line.startswith("|"), from_table)
    rows = []
    for line in lines:
        work, _ours, _theirs, ratio, target = line.strip("| ").split(" | ")
        rows.append(Row(work, ratio=float(ratio), target=float(target)))
    return rows


def _x(ratio: float) -> int:
    return BARS_START + round(ratio * RATIO_OF_1)


def _bar(row: Row, top: int) -> list[str]:
    colour = FASTER_COLOUR if row.ratio >= 1 else SLOWER_COLOUR
    length = _x(row.ratio) - BARS_START
    baseline = top + BAR_HEIGHT - 4
    return [
        f'<text x="{BARS_START - 10}" y="{baseline}" text-anchor="end">{escape(row.work)}</text>',
        f'<rect x="{BARS_START}" y="{top}" width="{length}" height="{BAR_HEIGHT}" fill="{colour}"/>',
        f'<path d="M{_x(row.target)} {top - 2} v{BAR_HEIGHT + 4}" stroke="#bc4c00" stroke-width="2"/>',
        f'<text x="{_x(max(row.ratio, row.target, 1)) + 8}" y="{baseline}">{row.ratio:.2f}</text>',
    ]


def chart(rows: list[Row]) -> str:
    """Return the SVG. It has its own background, so that it reads on a light page and on a dark one."""
    bottom = TOP + ROW_HEIGHT * len(rows)
    height = bottom + 30
    title = "The speed of samebits over its inexact peer's, on an H200 at Qwen3-8B's geometry"
    elements = [
        f"<title>{title}</title>",
        f'<rect width="{WIDTH}" height="{height}" rx="10" fill="#f6f8fa"/>',
        f'<text x="{WIDTH // 2}" y="30" text-anchor="middle" font-weight="bold">{title}</text>',
    ]
    for index, row in enumerate(rows):
        elements += _bar(row, top=TOP + ROW_HEIGHT * index)
    elements += [
        f'<path d="M{_x(1)} {TOP - 8} V{bottom}" stroke="#1f2328" stroke-dasharray="4 3"/>',
        f'<text x="{_x(1)}" y="{bottom + 18}" text-anchor="middle">The peer</text>',
        f'<text x="{WIDTH - 20}" y="{bottom + 18}" text-anchor="end" fill="#bc4c00">A tick is the target</text>',
    ]
    size = f'viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" height="{height}"'
    font = 'font-family="Helvetica, Arial, sans-serif" font-size="14" fill="#1f2328"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img" {font}>', *elements, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(chart(first_table((DOCS / "performance.md").read_text())))
