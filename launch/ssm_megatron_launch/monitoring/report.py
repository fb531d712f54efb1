"""`report`: the loss, gradient norm and throughput of runs, in one image."""

import array
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.monitoring.metrics import METRICS_FILE, read_metrics

_FORMATS = (".png", ".svg", ".pdf")
_FIGURES = ("step", "loss", "validation_loss", "grad_norm", "tokens_per_second")
_POINTS = 500  # of a line. Longer runs are drawn as means, in a band from the least value to the greatest
_LINE_STYLES = ("-", "--", ":", "-.")


class Run(NamedTuple):
    label: str
    figures: dict[str, np.ndarray]  # a value for each step, NaN where there is none

    @property
    def skipped(self) -> np.ndarray:
        return self.figures["step"][np.isnan(self.figures["grad_norm"])]


def draw_report(runs: Sequence[str], output: str) -> None:
    path = Path(os.path.expanduser(output))
    if path.suffix.lower() not in _FORMATS:
        raise UserError(f"--output must end in {', '.join(_FORMATS[:-1])} or {_FORMATS[-1]}, unlike {output}")
    figure = draw(read_runs(runs))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=130)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from None


def read_runs(names: Sequence[str]) -> list[Run]:
    files = list(dict.fromkeys(_metrics_file(name) for name in names))
    paths = [file.parent if file.name == METRICS_FILE else file for file in files]
    return [Run(_label(path, paths), _read(file)) for file, path in zip(files, paths, strict=True)]


def _metrics_file(name: str) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(name)))
    file = path if os.path.isfile(path) else path / METRICS_FILE
    if not os.path.isfile(file):
        reason = "it has no metrics.jsonl" if os.path.isdir(path) else "there is no such folder"
        raise UserError(f"{name} is not a run: {reason}")
    return file


def _label(path: Path, paths: list[Path]) -> str:
    """The shortest end of its path that no other run shares."""
    for count in range(1, len(path.parts)):
        if sum(other.parts[-count:] == path.parts[-count:] for other in paths) == 1:
            return str(Path(*path.parts[-count:]))
    return str(path)


def _read(file: Path) -> dict[str, np.ndarray]:
    columns = {name: array.array("d") for name in _FIGURES}
    try:
        for line in read_metrics(file):
            for name, column in columns.items():
                value = line.get(name)
                column.append(value if isinstance(value, int | float) and math.isfinite(value) else math.nan)
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from None
    return {name: np.array(column) for name, column in columns.items()}


def draw(runs: Sequence[Run]) -> Figure:
    if not any(len(run.figures["step"]) for run in runs):
        raise UserError(f"there is nothing to draw: no step is recorded yet in {', '.join(run.label for run in runs)}")
    figure = Figure(figsize=(8, 7.5 + 0.1 * len(runs)), layout="constrained")
    loss, norm, speed = panels = figure.subplots(3, sharex=True, height_ratios=(2, 1, 1))
    handles = []
    for index, run in enumerate(runs):
        dashes = _LINE_STYLES[index // 10 % len(_LINE_STYLES)]
        style: dict[str, Any] = {"color": colormaps["tab10"](index % 10), "linestyle": dashes}
        for axes, name in zip(panels, ("loss", "grad_norm", "tokens_per_second"), strict=True):
            _curve(axes, run.figures["step"], run.figures[name], style)
        _marks(loss, norm, run, style["color"])
        handles.append(Line2D([], [], label=_caption(run), **style))
    if any(np.isfinite(run.figures["validation_loss"]).any() for run in runs):
        handles.append(Line2D([], [], color="0.3", marker="o", mec="white", linestyle="", label="validation"))
    if any(len(run.skipped) for run in runs):
        handles.append(Line2D([], [], color="0.3", marker="x", linestyle="", label="skipped step"))

    _arrange(loss, norm, speed)
    columns = 2 if max(len(str(handle.get_label())) for handle in handles) < 50 else 1
    legend = figure.legend(handles=handles, loc="outside upper center", ncols=columns, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a folder's name may hold dollar signs
    return figure


def _caption(run: Run) -> str:
    label = f" {run.label}"  # matplotlib leaves out a label that starts with an underscore
    if not len(run.figures["step"]):
        return f"{label} (no steps yet)"
    validated = run.figures["validation_loss"][np.isfinite(run.figures["validation_loss"])]
    return f"{label} (validation {validated[-1]:.3f})" if len(validated) else label


def _curve(axes: Axes, steps: np.ndarray, values: np.ndarray, style: dict) -> None:
    steps, values = steps[np.isfinite(values)], values[np.isfinite(values)]
    if len(steps) > _POINTS:
        starts = np.linspace(0, len(steps), _POINTS, endpoint=False).astype(int)
        sizes = np.diff(starts, append=len(steps))
        least, greatest = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        steps, values = (np.add.reduceat(series, starts) / sizes for series in (steps, values))
        axes.fill_between(steps, least, greatest, color=style["color"], alpha=0.2, linewidth=0.8)  # a spike has no area
    axes.plot(steps, values, linewidth=1.2, marker="." if len(steps) == 1 else "", **style)


def _marks(loss: Axes, norm: Axes, run: Run, color: object) -> None:
    measured = np.flatnonzero(np.isfinite(run.figures["validation_loss"]))
    shown = measured[::-1][:: max(1, -(-len(measured) // 60))]  # more would hide the line; the last is always there
    points = run.figures["step"][shown], run.figures["validation_loss"][shown]
    loss.plot(*points, "o", color=color, mec="white", markersize=6, zorder=3)
    skipped = run.skipped[:: max(1, len(run.skipped) // _POINTS)]
    norm.plot(
        skipped, np.full(len(skipped), 0.95), "x", color=color, markersize=5, transform=norm.get_xaxis_transform()
    )


def _arrange(loss: Axes, norm: Axes, speed: Axes) -> None:
    for axes, label in ((loss, "loss"), (norm, "gradient norm"), (speed, "tokens a second")):
        axes.set_ylabel(label)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    for axes in (loss, norm):  # the first steps, or one spike, would otherwise flatten the rest
        low, high = axes.dataLim.intervaly
        if 0 < 4 * low < high < math.inf:
            axes.set_yscale("log")
            ticks = (
                (1, 1.5, 2, 3, 4, 6, 8) if high < 15 * low and axes is loss else (1, 3) if high < 300 * low else (1,)
            )
            axes.yaxis.set_major_locator(ticker.LogLocator(subs=ticks))
            axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
            axes.yaxis.set_minor_locator(ticker.NullLocator())
    if math.isfinite(fastest := speed.dataLim.y1) and fastest > 0:
        speed.set_ylim(0, 1.1 * fastest)
    speed.yaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    speed.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    speed.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
    speed.set_xlabel("step")
    loss.figure.align_ylabels()
