"""The HTML of a run, a wobble report and a study in Jupyter. Their ``_repr_html_`` imports this on first use."""

from matplotlib.figure import Figure

from ..experiments.logs.analysis import RunWobble
from ..experiments.runs.training import Run
from ..experiments.studies.resampling import CURVE_WINDOW, compute_moving_mean
from ..experiments.studies.study import Study
from . import figures, formatting, render_template, tables
from .findings import list_findings
from .plot_style import COLORS, add_legend, encode_figure, make_axes, make_data_url, set_time_axis
from .run_summary import summarize_run
from .wobble_plot import make_wobble_figure


def render_run(run: Run) -> str:
    return _render_section(summarize_run(run), [], [plot_run(run)])


def render_wobble(run: RunWobble) -> str:
    return _render_section(str(run).splitlines(), [], [make_wobble_figure(run)])


def render_study(study: Study) -> str:
    sections = [_render_section([" ".join(formatting.describe_study(study)), *list_findings(study)], [], [])]
    if len(aggregate := tables.make_aggregate_table(study)) > 1:
        normalization = formatting.describe_normalization(study)
        sections.append(_render_section([normalization], [aggregate], [figures.plot_aggregate(study)], "Across tasks"))
    for task in [task for task in study.tasks.values() if len(task.scores)]:
        kind, groups = "training" if task.shares_training_task else "greedy", figures.group_variants(task)
        plots: list[Figure | None] = [figures.plot_scores(study, task)]
        plots += [figures.plot_mean_curves(study, names, kind) for names in groups[:3]]
        plots += [figures.plot_diagnosis(study, groups[0], measure) for measure in ("value", "forgetting")]
        title = task.name if len(study.tasks) > 1 else ""
        sections.append(_render_section([], [tables.make_ranking_table(study, task)], plots, title))
    return "".join(sections)


def plot_run(run: Run) -> Figure:
    """Plot a run's training returns and its greedy evaluations."""
    figure, axes = make_axes(3.0, 7)
    stride = max(1, len(run.returns) // 2_000)
    means = compute_moving_mean(run.returns)
    (episode_line,) = axes.plot(run.ends[::stride], run.returns[::stride], ".", color="#999999", markersize=3)
    (mean_line,) = axes.plot(run.ends[::stride], means[::stride], color=COLORS[0])
    # Another task's scores are in other units, so they get a second y axis.
    greedy_axes = axes if run.recipe.eval_env is None else axes.twinx()
    (greedy_line,) = greedy_axes.plot(*zip(*run.evaluations, strict=True), "o--", color=COLORS[1], markersize=4)
    greedy_axes.set_ylabel("Greedy return on eval_env")
    axes.set_ylabel("Return")
    set_time_axis(axes)
    lines = [("each episode", episode_line), (f"mean of {CURVE_WINDOW}", mean_line), ("greedy", greedy_line)]
    add_legend(figure, lines)
    return figure


def _render_section(sentences: list[str], rows: list[tables.Table], plots: list[Figure | None], title: str = "") -> str:
    images = [(make_data_url(encode_figure(plot, "png")), round(90 * plot.get_figwidth())) for plot in plots if plot]
    return render_template("notebook.html", title=title, sentences=sentences, tables=rows, images=images)
