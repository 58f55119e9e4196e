"""Puts a suite's results into the manual: its table, and for the loaders a chart."""

import re
from collections.abc import Sequence
from pathlib import Path

from harness import Row

DOCS = Path(__file__).parents[1] / "docs"


def replace_table(suite: str, table: str) -> None:
    """The table is the first one under the suite's heading."""
    page = DOCS / "benchmarks.md"
    pattern = re.compile(rf"(^## {suite}\n(?:[^|\n].*\n|\n)*)(?:\|.*\n)+", re.MULTILINE)
    text, count = pattern.subn(lambda found: f"{found[1]}{table}\n", page.read_text())
    if count != 1:
        raise LookupError(f"{page} has no table under a heading '## {suite}'")
    page.write_text(text)


def milliseconds(shown: str) -> float:
    return float(shown.removesuffix(" ms").replace(",", ""))


def draw_chart(rows: Sequence[Row]) -> None:
    """A panel for each work, with a bar for each contestant."""
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "0", "font.size": 9})
    from matplotlib import pyplot

    panels: dict[str, dict[str, float]] = {}
    for row in rows:
        if row.work:
            times = panels[row.work] = {"tensorhaul": milliseconds(row.ours)}
        times[row.peer] = milliseconds(row.theirs)
    height = (len(panels) + 1) // 2
    figure, grid = pyplot.subplots(height, 2, figsize=(10, 2.1 * height), layout="constrained")
    for axes in grid.flat:
        axes.set_visible(False)
    for axes, (work, times) in zip(grid.flat, panels.items(), strict=False):
        names = sorted(times, key=times.__getitem__, reverse=True)
        colours = ["#0b62c4" if name.startswith("tensorhaul") else "#aab2bb" for name in names]
        bars = axes.barh(names, [times[name] for name in names], color=colours)
        axes.bar_label(bars, fmt="{:,.0f} ms", padding=3)
        axes.set(visible=True, xticks=[], xlim=(0, 1.25 * max(times.values())))
        axes.set_title(work, fontsize=9, fontweight="bold", loc="right")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(DOCS / "benchmarks.svg", metadata={"Date": None, "Creator": None})
