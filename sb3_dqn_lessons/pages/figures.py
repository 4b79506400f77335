"""The figures of a study's scores, curves and sweeps."""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter, StrMethodFormatter

from ..callbacks.diagnosis import FORGETTING_THRESHOLD
from ..experiments.statistics import Estimate
from ..experiments.studies.comparisons import Task
from ..experiments.studies.manifest import Variant, format_sweep_name
from ..experiments.studies.resampling import CURVE_WINDOW
from ..experiments.studies.study import Study
from .formatting import get_arm_labels
from .plot_style import (
    COLORS,
    LINE_HEIGHT,
    MAX_LINES,
    WIDTH,
    add_height_for,
    add_legend,
    format_label,
    iterate_styles,
    make_axes,
    set_time_axis,
    set_title,
)
from .run_summary import format_number

MAX_SEEDS_PLOTTED = 100
_AXIS_LABELS = {
    "training": f"Training return, mean of {CURVE_WINDOW}",
    "greedy": "Greedy return",
    "bias": "Predicted minus obtained value",
    "value": "Predicted value",
    "forgetting": "Old error / new error",
}


def group_variants(task: Task) -> list[list[str]]:
    """Split the variants into groups that fit one figure, each with the baseline first."""
    others = [name for name in task.variants if name != task.baseline]
    group_count = max(1, -(-len(others) // (MAX_LINES - 1)))
    return [[task.baseline, *map(str, group)] for group in np.array_split(np.array(others, object), group_count)]


def plot_scores(study: Study, task: Task, width: float = WIDTH) -> Figure:
    """Plot a dot for every run's score, and each variant's mean with its 95% interval. The best is at the top."""
    rows = study.summary.loc[list(task.ranking)]
    labels = [study.labels[str(name)] + (f" ({count} failed)" if count else "") for name, count in rows.failed.items()]
    figure, axes, tops = _make_labeled_rows(labels, 0.42, width)
    for name, top in zip(task.ranking, tops, strict=True):
        scores = study.scores(name)
        jitter = 0.2 * (np.arange(len(scores)) * 0.618 % 1)
        color = COLORS[name == task.baseline]
        axes.scatter(scores, top + 0.04 + jitter, s=16, color=color, alpha=0.6, linewidths=0, zorder=3)
    _plot_estimates(axes, rows[["mean", "low", "high"]].to_numpy(), tops + 0.32)
    axes.set_xlabel("Score")
    return figure


def plot_aggregate(study: Study) -> Figure:
    """Plot each variant's interquartile mean across tasks, with its 95% interval. The highest is at the top."""
    labels = get_arm_labels(study)
    figure, axes, tops = _make_labeled_rows(list(labels.values()), 0.22)
    _plot_estimates(axes, study.aggregate.loc[list(labels), ["iqm", "low", "high"]].to_numpy(), tops + 0.1)
    axes.set_xlabel("Interquartile mean of normalised scores")
    return figure


def plot_performance_profiles(study: Study, arms: list[str]) -> Figure:
    """Plot, for these rows of ``study.aggregate``, the fraction of runs above each normalised score."""
    figure, axes = make_axes()
    profiles, labels, lines = study.performance_profiles, get_arm_labels(study), []
    thresholds = [profiles.index[0], *profiles.index]
    for arm, style in zip(arms, iterate_styles(), strict=False):
        (line,) = axes.step(thresholds, [1, *profiles[arm]], where="post", linewidth=2, **style)
        lines.append((labels[arm], line))
    axes.set(xlabel="Normalised score", ylabel="Runs with a higher score")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    add_legend(figure, lines)
    return figure


def plot_mean_curves(study: Study, names: list[str], kind: str = "training", width: float = WIDTH) -> Figure | None:
    """Plot these variants' mean curves with their 95% bands; None if they have no curve of this kind."""
    curves = {name: study.get_mean_curve(name, kind) for name in names}
    if not any(curves.values()):
        return None
    figure, axes = make_axes(width=width)
    add_legend(figure, _plot_curves(study, axes, curves))
    axes.set_ylabel(_AXIS_LABELS[kind])
    if kind != "bias":
        task = study.tasks[study.manifest.variants[names[0]].task]
        _set_y_range(axes, [getattr(run, kind) for name in task.variants for run in study.curves[name].values()])
    return figure


def plot_scalar(study: Study, names: list[str], tag: str) -> Figure | None:
    """Plot these variants' means of a scalar that the user's code logged; None if none of them logged it."""
    curves = {name: study.get_scalar_curve(name, tag) for name in names}
    if not any(curves.values()):
        return None
    figure, axes = make_axes()
    add_legend(figure, _plot_curves(study, axes, curves))
    set_title(figure, tag)
    return figure


def plot_diagnosis(study: Study, names: list[str], kind: str) -> Figure | None:
    """Plot these variants' median ``"value"`` or ``"forgetting"`` with its limits; None if it was not measured."""
    medians = {name: median for name in names if (median := study.get_median_curve(name, kind)) is not None}
    if not medians:
        return None
    figure, axes = make_axes()
    curves = dict.fromkeys(names) | {name: Estimate(median, np.nan, np.nan) for name, median in medians.items()}  # type: ignore[arg-type]
    lines = _plot_curves(study, axes, curves)
    bounds = study.diagnosis.reindex(list(medians))[["floor", "ceiling"]].dropna().round(6)
    limits = np.unique(bounds) if kind == "value" else np.array([FORGETTING_THRESHOLD])
    if limit_lines := [axes.axhline(limit, color="black", linewidth=1) for limit in limits]:
        lines.append(("value bounds" if kind == "value" else "forgets above", limit_lines[0]))
    scale = np.abs(limits).max(initial=0)
    if np.nanmax(np.abs(np.concatenate(list(medians.values())))) > 5 * scale > 0:
        # On a linear axis, divergent values of either sign would hide the rest.
        axes.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(scale)))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.set_ylabel(_AXIS_LABELS[kind])
    add_legend(figure, lines)
    return figure


def plot_seed_curves(study: Study, task: Task, name: str) -> Figure:
    """Plot the training curve of each of a variant's seeds against steps. A cross marks a failure."""
    figure, axes = make_axes(2.4, 3.6)
    runs = dict(itertools.islice(study.curves[name].items(), MAX_SEEDS_PLOTTED))
    alpha = float(np.clip(2 / np.sqrt(len(runs)), 0.2, 0.8))
    axes.add_collection(LineCollection([run.by_step.T for run in runs.values()], color=COLORS[0], lw=0.8, alpha=alpha))
    for seed, run in runs.items():
        if task.runs[name].status[seed] != "ok":
            axes.plot(*run.by_step[:, -1:], "x", color=COLORS[1], markeredgewidth=2, clip_on=False)
    task_curves = [(other, run.by_step) for other in task.variants for run in study.curves[other].values()]
    axes.set_xlim(0, max(steps.max(initial=1) for _, (steps, _) in task_curves))
    _set_y_range(axes, [returns for other, (_, returns) in task_curves if other == name or task.shares_training_task])
    set_time_axis(axes)
    set_title(figure, study.labels[name])
    axes.set_ylabel("Training return")
    return figure


def get_swept_settings(study: Study, task: Task) -> list[str]:
    """Return the settings that take several values within the task."""
    all_labels = [study.manifest.variants[name].labels for name in task.variants]
    keys = dict.fromkeys(key for labels in all_labels for key in labels)
    return [key for key in keys if len({labels[key] for labels in all_labels if key in labels}) > 1]


def plot_sweep(study: Study, task: Task, setting: str) -> Figure | None:
    """Plot the score against a setting, with a line for each combination of the others; None if those are too many."""
    slices = _group_by_other_settings(study, task, [setting])
    if len(slices) > MAX_LINES:
        return None
    ticks = _get_tick_labels(study, task, setting)
    figure, axes = make_axes()
    lines = []
    for (title, names), style in zip(slices.items(), iterate_styles(), strict=False):
        points = {index: names[label,] for index, label in enumerate(ticks) if (label,) in names}
        rows = study.summary.loc[list(points.values())]
        errors = [rows["mean"] - rows["low"], rows["high"] - rows["mean"]]
        lines.append((title, axes.errorbar(list(points), rows["mean"], errors, marker="o", capsize=3, **style)))
    _set_x_ticks(figure, axes, setting, list(ticks.values()))
    axes.set_ylabel("Mean score")
    if len(lines) > 1:
        add_legend(figure, lines)
    return figure


def plot_heat_maps(study: Study, task: Task, row_setting: str, column_setting: str) -> Iterator[tuple[str, Figure]]:
    """Plot the mean score over two settings for each combination of the others, which is yielded with its figure."""
    rows, columns = _get_tick_labels(study, task, row_setting), _get_tick_labels(study, task, column_setting)
    row_labels = [format_label(label, 14) for label in rows.values()]
    row_height = max(0.45, LINE_HEIGHT * (1.5 + max(label.count("\n") for label in row_labels)))
    slices = _group_by_other_settings(study, task, [row_setting, column_setting])
    means = study.summary["mean"][task.variants]
    intensities = (means - means.min()) / ((means.max() - means.min()) or 1)
    for title, names in slices.items():
        figure, axes = make_axes(1.1 + row_height * len(rows))
        grid = np.full((len(rows), len(columns)), np.nan)
        for (row, column), name in names.items():
            i, j = list(rows).index(row), list(columns).index(column)
            grid[i, j] = intensities[name]
            mark = "*" if study.summary.failed[name] else ""
            text = "failed" if np.isnan(means[name]) else format_number(means[name]) + mark
            size = 10 if len(columns) < 7 else 7
            axes.text(j, i, text, ha="center", va="center", color="white" if grid[i, j] > 0.6 else "black", size=size)
        axes.imshow(grid, cmap="Blues", vmin=-0.1, vmax=1.1, aspect="auto")
        _set_x_ticks(figure, axes, column_setting, list(columns.values()))
        axes.set_yticks(range(len(rows)), row_labels)
        axes.set_ylabel(format_label(row_setting, int(11 * figure.get_figheight()) - 6))
        set_title(figure, f"Mean score of {title}" if len(slices) > 1 else "Mean score")
        axes.grid(False)
        yield title if len(slices) > 1 else "", figure


def _plot_curves(study: Study, axes: Axes, curves: Mapping[str, Estimate | None]) -> list[tuple[str, object]]:
    """Plot each curve with its band, and return the legend's entries."""
    lines: list[tuple[str, object]] = []
    # A variant with no curve still takes its style, so that the others have the same style in every figure.
    for (name, curve), style in zip(curves.items(), iterate_styles(), strict=False):
        if curve:
            axis, marker = study.get_axis(name), "o" if np.isfinite(curve.value).sum() < 3 else ""
            lines.append((study.labels[name], axes.plot(axis, curve.value, linewidth=2, marker=marker, **style)[0]))
            axes.fill_between(axis, curve.low, curve.high, color=style["color"], alpha=0.15, linewidth=0)
    set_time_axis(axes, "Episode" if study.by_episodes else "Step")
    return lines


def _make_labeled_rows(labels: list[str], row_height: float, width: float = WIDTH) -> tuple[Figure, Axes, np.ndarray]:
    """Return a figure with a row under each label, and the top of each row. Its y axis is in inches, downwards."""
    wrapped_labels = [format_label(label, int(10.5 * width)) for label in labels]
    label_heights = np.array([0.04 + LINE_HEIGHT * (1 + label.count("\n")) for label in wrapped_labels])
    edges = np.cumsum([0, *(label_heights + row_height)])
    figure, axes = make_axes(min(0.6 + edges[-1], 200), width)
    for label, edge in zip(wrapped_labels, edges, strict=False):
        text = axes.text(0, edge + 0.04, label, transform=axes.get_yaxis_transform(), size=10, va="top", zorder=2)
        text.set(bbox={"facecolor": "white", "linewidth": 0, "pad": 0}, in_layout=False)
        axes.axhline(edge, color="#cccccc", linewidth=0.8, zorder=2.5)
    axes.set(ylim=(edges[-1], 0), yticks=[])
    axes.xaxis.set_major_locator(MaxNLocator(6))
    axes.spines["left"].set_visible(False)
    return figure, axes, edges[:-1] + label_heights


def _plot_estimates(axes: Axes, estimates: np.ndarray, heights: np.ndarray) -> None:
    """Plot a diamond with an error bar for each row of ``estimates``: value, low and high."""
    values, lows, highs = estimates.T
    errors = [values - lows, highs - values]
    axes.errorbar(values, heights, xerr=errors, fmt="D", color="black", markersize=4, capsize=3, zorder=3)


def _set_y_range(axes: Axes, curves: list[np.ndarray]) -> None:
    """Show the range of ``curves``, so that figures of one kind share their y axis."""
    values = np.concatenate([[], *curves])
    if len(values := values[np.isfinite(values)]):
        margin = np.ptp(values) / 20 or 1
        axes.set_ylim(values.min() - margin, values.max() + margin)


def _set_x_ticks(figure: Figure, axes: Axes, setting: str, labels: list[str]) -> None:
    is_rotated = len(labels) > 6
    labels = [format_label(label, 20 if is_rotated else max(7, 38 // len(labels))) for label in labels]
    axes.set_xticks(range(len(labels)), labels, rotation=90 if is_rotated else 0)
    axes.set_xlabel(format_label(setting, 36))
    add_height_for(figure, max(labels, key=lambda label: label.count("\n")))


def _get_swept_variants(study: Study, task: Task, settings: list[str]) -> dict[str, Variant]:
    variants = {name: study.manifest.variants[name] for name in task.variants}
    return {name: variant for name, variant in variants.items() if variant.labels.keys() >= {*settings}}


def _get_tick_labels(study: Study, task: Task, setting: str) -> dict[str, str]:
    """Map the stored label of each of the setting's values to its tick label; numbers are sorted and shortened."""
    variants = _get_swept_variants(study, task, [setting]).values()
    values = {variant.labels[setting]: variant.swept["values"][setting] for variant in variants if variant.swept}
    if not all(type(value) in (int, float) for value in values.values()):
        return {label: label for label in values}
    ordered = sorted(values.items(), key=lambda item: item[1])
    return {label: f"{value:g}" if type(value) is float else label for label, value in ordered}


def _group_by_other_settings(study: Study, task: Task, settings: list[str]) -> dict[str, dict[tuple[str, ...], str]]:
    """Group the variants by everything but ``settings``. Each group maps the labels of those to a variant's name."""
    slices: dict[str, dict[tuple[str, ...], str]] = {}
    other_settings = [key for key in get_swept_settings(study, task) if key not in settings]
    for name, variant in _get_swept_variants(study, task, settings).items():
        other_labels = {key: variant.labels[key] for key in other_settings if key in variant.labels}
        title = format_sweep_name((variant.swept or {})["variant"], other_labels)
        slices.setdefault(title, {})[tuple(variant.labels[key] for key in settings)] = name
    return slices
