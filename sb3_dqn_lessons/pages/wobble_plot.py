"""Plot a run's curve, its drawdown and its dips."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from ..experiments.files import check_output, write_bytes
from ..experiments.logs.analysis import RunWobble
from .plot_style import COLORS, encode_figure

BLUE, ORANGE, GREY = COLORS[0], COLORS[4], "#999999"
MAX_POINTS = 4000


def plot_wobble(run: RunWobble, path: str | os.PathLike[str]) -> None:
    """Save the plot of a result of :func:`analyse_run` as a PNG file."""
    if Path(path).suffix.lower() != ".png":
        raise ValueError(f"path={str(path)!r} must end in .png.")
    check_output(path, "wobble plot")
    write_bytes(path, encode_figure(make_wobble_figure(run), "png"))


def make_wobble_figure(run: RunWobble) -> Figure:
    """Return the figure that :func:`plot_wobble` saves."""
    steps, values, report = run.curve.timesteps, run.curve.values, run.report
    mean = pd.Series(values).rolling(report.window).mean().to_numpy()
    peak = np.fmax.accumulate(mean)
    indices = _select_extremes(mean)

    figure = Figure(figsize=(9, 5.5), dpi=130, layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    if report.window > 1:
        stride = -(-len(values) // MAX_POINTS)
        label = f"each {report.unit}" if stride == 1 else f"one {report.unit} in {stride:,}"
        top.plot(steps[::stride], values[::stride], ".", color=GREY, markersize=3, alpha=0.6, label=label)
    label, marker = (f"mean of {report.window}", "") if report.window > 1 else (f"each {report.unit}", ".")
    top.plot(steps[indices], mean[indices], color=BLUE, marker=marker if len(mean) < 200 else "", label=label)
    top.plot(steps[indices], peak[indices], "k--", linewidth=1, drawstyle="steps-post", label="running peak")
    bottom.fill_between(steps[indices], (peak - mean)[indices], color=BLUE, alpha=0.6, linewidth=0)
    ends = [(steps[dip.start], steps[-1 if dip.recovery is None else dip.recovery]) for dip in report.dips]
    for axes in top, bottom:
        if ends:
            style = {"facecolor": ORANGE, "alpha": 0.3, "zorder": 0, "transform": axes.get_xaxis_transform()}
            axes.broken_barh([(start, end - start) for start, end in ends], (0, 1), label="dip", **style)
        axes.spines[["top", "right"]].set_visible(False)
    top.set_title(str(report).splitlines()[0], loc="left", fontsize=11)
    top.set_ylabel(run.curve.quantity, parse_math=False)
    bottom.set(xlabel=run.curve.axis, ylabel="Drawdown")
    bottom.set_ylim(report.max_drawdown * 1.05 or 1, 0)
    bottom.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.legend(*top.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def _select_extremes(mean: np.ndarray) -> np.ndarray:
    """Return the indices to plot: the lowest and highest of each slice, so that a long run loses no peak or trough."""
    series = pd.Series(mean).dropna()
    slices = series.groupby(series.index // -(-len(mean) // MAX_POINTS))
    return np.union1d(slices.idxmin(), slices.idxmax()).astype(int)
