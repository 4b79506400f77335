"""Draw the manual's plots from stored studies.

python benchmarks/doc_figures.py runs/lesson1 runs/check runs/parts
"""

import sys
from pathlib import Path

from matplotlib.figure import Figure

from sb3_dqn_lessons import Study, load_study
from sb3_dqn_lessons.pages.figures import plot_mean_curves, plot_scores

WIDTH = 6.4
LESSON_SCORES = {
    "full": [193, 200, 194, 191, 134],
    "no-target": [193, 191, 157, 157, 164],
    "no-replay": [110, 102, 114, 107, 142],
    "neither": [145, 75, 191, 163, 10],
}


def plot_seeds(study: Study) -> Figure:
    (task,) = study.tasks.values()
    return plot_scores(study, task, WIDTH)


def plot_curves(study: Study, kind: str = "training") -> Figure:
    figure = plot_mean_curves(study, list(study.variants), kind, WIDTH)
    return figure or sys.exit(f"The study in {study.directory} has no {kind} curves.")


def plot_with_lesson_scores(study: Study) -> Figure:
    figure = plot_seeds(study)
    axes = figure.axes[0]
    row_height = axes.get_ylim()[0] / len(study.ranking)
    for index, name in enumerate(study.ranking.index):
        heights = [(index + 0.32) * row_height] * 5
        marks = axes.scatter(LESSON_SCORES[name], heights, 34, "white", marker="v", edgecolors="k", zorder=3)
    figure.legend([marks], ["the lesson's five seeds"], loc="outside upper right", frameon=False)
    figure.set_figheight(4)
    return figure


if __name__ == "__main__":
    lesson1, check, parts = map(Path, sys.argv[1:])
    tricks, lesson2 = load_study(lesson1), load_study(check / "lesson2")
    figures = {
        "tricks-seeds": plot_with_lesson_scores(tricks),
        "tricks-curves": plot_curves(tricks),
        "lesson2-curves": plot_curves(lesson2),
        "lesson2-bias": plot_curves(lesson2, "bias"),
        "parts": plot_seeds(load_study(parts)),
    }
    for name, figure in figures.items():
        figure.savefig(Path(__file__).parent.parent / "docs" / "figures" / f"{name}.png")
