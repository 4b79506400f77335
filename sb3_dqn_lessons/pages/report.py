"""Write a study's report: one self-contained HTML file, with its figures, tables and TensorBoard logs beside it."""

import itertools
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from ..callbacks.support.files import remove_temporary_files, write_text
from ..experiments.files import GENERATOR, check_output, has_signature_of, sanitize_file_name, write_bytes
from ..experiments.recipe_json import format_description
from ..experiments.studies.comparisons import Task
from ..experiments.studies.resampling import CURVE_WINDOW
from ..experiments.studies.study import Study
from ..experiments.studies.tensorboard_logs import write_tensorboard_logs
from . import figures, formatting, render_template, tables
from .findings import list_findings
from .plot_style import MAX_LINES, encode_figure, escape_missing_glyphs, make_data_url

REPORT_FILE, RUNS_FILE, LATEX_FILE, FIGURE_DIRECTORY = "report.html", "runs.csv", "summary.tex", "figures"
MAX_FIGURES_PER_KIND = 48
_FORMAT_2_FIGURE = re.compile(r"(seeds|curves|greedy|bias|value|forgetting|panel|heat-map|sweep-\w+)(-\d+)?\.png")


class Plot(NamedTuple):
    """A figure, or None if there is nothing to plot, with the report's section for it, its name and its alt text."""

    section: str
    name: str
    description: str
    figure: Figure | None


def check_report_paths(directory: Path) -> None:
    """Raise ``FileExistsError`` if the report would replace a file in ``directory`` that this package did not write."""
    check_output(directory / REPORT_FILE, "report")
    check_output(directory / RUNS_FILE, "table of runs")
    _check_replaceable(directory / LATEX_FILE)
    for name in FIGURE_DIRECTORY, "tensorboard":
        if (directory / name).is_file():
            raise FileExistsError(f"{directory / name} is a file, but the report needs a directory there. Move it.")


def write_report(study: Study) -> Path:
    """Write report.html, runs.csv, summary.tex, ``figures/`` and ``tensorboard/``; return the path of report.html."""
    directory = study.directory
    check_report_paths(directory)
    images = _write_figures(study)
    names = [*study.labels.values(), *study.list_scalar_tags(study.variants)]
    page = render_template(
        "report.html",
        study=study,
        findings=list_findings(study),
        images=images,
        escaped_names={name: escaped for name in names if (escaped := escape_missing_glyphs(name)) != name},
        formatting=formatting,
        tables=tables,
        format_description=format_description,
        window=CURVE_WINDOW,
        max_figure_count=MAX_FIGURES_PER_KIND,
    )
    write_text(directory / REPORT_FILE, page)
    write_text(directory / RUNS_FILE, tables.format_runs_csv(study))
    header = f"% Written by {_make_signature(directory / LATEX_FILE)}. It needs \\usepackage{{booktabs}}.\n"
    write_text(directory / LATEX_FILE, header + tables.format_summary_latex(study))
    write_tensorboard_logs(study)
    return directory / REPORT_FILE


def _write_figures(study: Study) -> dict[tuple[str | None, str], list[tuple[str, str]]]:
    """Write each figure as PNG and PDF, and delete outdated ones.

    :return: For each task, or None across tasks, and each section: the data URL and alt text of its figures.
    """
    directory, images, stems, written_paths = study.directory / FIGURE_DIRECTORY, defaultdict(list), set(), set()
    plots = {None: _plot_across_tasks(study)} | {name: _plot_task(study, task) for name, task in study.tasks.items()}
    for task_name, task_plots in plots.items():
        for section, name, description, figure in task_plots:
            if figure is None:
                continue
            name += f" on {task_name}" if task_name and len(study.tasks) > 1 else ""
            base = sanitize_file_name(re.sub(r"[^\w.=+]+", "-", name).strip("-"))
            candidates = itertools.chain([base], (f"{base}-{index}" for index in itertools.count(2)))
            stem = next(candidate for candidate in candidates if candidate.casefold() not in stems)
            stems.add(stem.casefold())
            for file_format in "png", "pdf":
                _check_replaceable(path := directory / f"{stem}.{file_format}")
                content = encode_figure(figure, file_format, _make_signature(path))
                write_bytes(path, content)
                written_paths.add(path)
                if file_format == "png":
                    images[task_name, section].append((make_data_url(content), description))
    for path in {*directory.glob("*.png"), *directory.glob("*.pdf")} - written_paths:
        if _has_signature(path) or (_FORMAT_2_FIGURE.fullmatch(path.name) and has_signature_of(path, "figure")):
            path.unlink()
    remove_temporary_files(directory)
    return images


def _plot_across_tasks(study: Study) -> Iterator[Plot]:
    if len(study.reference_scores) > 1 and (arms := list(study.aggregate.index)):
        description = "Interquartile mean of normalised scores, by variant"
        yield Plot("aggregate", "interquartile mean", description, figures.plot_aggregate(study))
        for group in itertools.batched(arms[:MAX_FIGURES_PER_KIND], MAX_LINES, strict=False):
            figure = figures.plot_performance_profiles(study, list(group))
            yield Plot("aggregate", "performance profiles", "Fraction of runs above each normalised score", figure)


def _plot_task(study: Study, task: Task) -> Iterator[Plot]:
    if len(task.scores):
        yield Plot("scores", "scores by seed", "The score of every seed, by variant", figures.plot_scores(study, task))
        settings = figures.get_swept_settings(study, task)
        heat_maps = figures.plot_heat_maps(study, task, *settings[:2]) if len(settings) > 1 else ()
        for title, heat_map in itertools.islice(heat_maps, MAX_FIGURES_PER_KIND):
            pair = f"{settings[0]} and {settings[1]} {title}".strip()
            yield Plot("heat maps", f"score over {pair}", f"Mean score over {pair}", heat_map)
        for setting in settings:
            description = f"Mean score against {setting}"
            yield Plot("sweeps", f"score vs {setting}", description, figures.plot_sweep(study, task, setting))

    # Returns and biases of different training tasks are in different units, and are not plotted together.
    mean_curves = [("curves", "training", "training return"), ("curves", "greedy", "greedy return")]
    mean_curves += [("bias", "bias", "value bias")]
    groups = figures.group_variants(task)[: MAX_FIGURES_PER_KIND // 4]
    for (section, kind, title), names in itertools.product(mean_curves, groups):
        if task.shares_training_task or kind == "greedy":
            description = f"Mean {title} of {_join_labels(study, names)}"
            yield Plot(section, title, description, figures.plot_mean_curves(study, names, kind))
    median_curves = {"value": "predicted value", "forgetting": "forgetting ratio"}
    for (kind, title), names in itertools.product(median_curves.items(), groups):
        description = f"Median {title} of {_join_labels(study, names)}"
        yield Plot("diagnosis", title, description, figures.plot_diagnosis(study, names, kind))
    tags = study.list_scalar_tags(task.variants)
    for tag, names in itertools.islice(itertools.product(tags, groups), MAX_FIGURES_PER_KIND):
        description = f"Mean {tag} of {_join_labels(study, names)}"
        yield Plot("scalars", f"logged {tag}", description, figures.plot_scalar(study, names, tag))

    for name in task.variants[:MAX_FIGURES_PER_KIND]:
        if any(run.by_step.size for run in study.curves[name].values()):
            label, figure = study.labels[name], figures.plot_seed_curves(study, task, name)
            yield Plot("seeds", f"seed curves of {label}", f"The training curve of each seed of {label}", figure)


def _join_labels(study: Study, names: list[str]) -> str:
    return formatting.join_names([study.labels[name] for name in names])


def _make_signature(path: Path) -> str:
    """Return the text that marks a file as generated. It depends on the name, so a renamed copy is the user's."""
    return f"{GENERATOR} {zlib.crc32(path.name.casefold().encode()):08x}"


def _has_signature(path: Path) -> bool:
    return path.is_file() and _make_signature(path).encode() in path.read_bytes()


def _check_replaceable(path: Path) -> None:
    if path.exists() and not _has_signature(path):
        raise FileExistsError(f"{path} exists and was not written by the report. Rename it, then rebuild the report.")
