"""One image for each section: a panel for each name, of lines if its figures have an `x`, and of bars if not."""

from collections import defaultdict
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from benchmarks.figures import Figure

_OURS, _PEER = "#1f6fb4", "#b0b0b0"


def draw(figures: list[Figure], path: Path) -> None:
    panels = defaultdict(list)
    for figure in figures:
        if figure.ratio is not None:
            panels[figure.name].append(figure)
    path.unlink(missing_ok=True)
    if not panels:
        return
    columns = min(2, len(panels))
    rows = -(-len(panels) // columns)
    canvas = Canvas(figsize=(6 * columns, 2.6 * rows), layout="constrained")
    for number, (name, own) in enumerate(panels.items(), 1):
        axes = canvas.add_subplot(rows, columns, number)
        (_lines if all(figure.x is not None for figure in own) else _bars)(axes, own)
        axes.set_title(name, loc="left", fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
    canvas.savefig(path, dpi=80)


def _bars(axes: Axes, figures: list[Figure]) -> None:
    ticks = range(len(figures))
    ours = axes.barh([p - 0.2 for p in ticks], [f.ours or 0 for f in figures], 0.4, color=_OURS)
    theirs = axes.barh([p + 0.2 for p in ticks], [f.theirs or 0 for f in figures], 0.4, color=_PEER)
    axes.bar_label(ours, [f"ratio {f.ratio:.3g}" for f in figures], padding=3, fontsize=8)
    axes.bar_label(theirs, [f.peer for f in figures], padding=3, fontsize=8)
    axes.set_yticks(ticks, [f.case.replace(", ", ",\n", 1) for f in figures], fontsize=8)
    axes.set_xlabel(figures[0].unit)
    axes.margins(x=0.35)
    spare = max(0, 3 - len(figures)) / 2  # or a lone pair of bars would fill the panel
    axes.set_ylim(len(figures) - 0.5 + spare, -0.5 - spare)


def _lines(axes: Axes, figures: list[Figure]) -> None:
    series = defaultdict(list)
    for figure in sorted(figures, key=lambda figure: figure.x or 0):
        series[", ".join(filter(None, [figure.series, f"beside {figure.peer}"]))].append((figure.x, figure.ratio))
    for label, points in series.items():
        axes.plot(*zip(*points, strict=True), marker="o", label=label)
    ticks = sorted({figure.x or 0 for figure in figures})
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{x / 1024:g}K" if x >= 1024 and x % 1024 == 0 else f"{x:,g}" for x in ticks])
    axes.minorticks_off()
    axes.set_ylim(0, 1.15 * max(figure.ratio or 0 for figure in figures))
    axes.set_ylabel(f"ratio, {figures[0].ratio_of}")
    axes.legend(fontsize=8, frameon=False)
