"""Run a study from start to report."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .experiments.recipes import RecipeLike
from .experiments.studies.jobs import Workers
from .experiments.studies.planning import Request, StoredRuns, Variants, make_plan
from .experiments.studies.running import run_plan
from .experiments.studies.study import Study
from .pages.report import check_report_paths, write_report


def run_study(
    recipe: RecipeLike = "lesson1",
    variants: Variants | None = None,
    seeds: int | Iterable[int] = 30,
    out: str | os.PathLike[str] = "runs/study",
    n_jobs: int = -1,
    *,
    vary: Mapping[str, Iterable[Any]] | None = None,
    until_decided: bool = False,
    baseline: str | None = None,
    stored_runs: StoredRuns = "verify",
    save_models: bool = False,
    reference_scores: Mapping[str, tuple[float, float]] | None = None,
    scheduler: str | None = None,
    worker_timeout: float = 600,
    progress: bool = True,
    report: bool = True,
    **overrides: Any,
) -> Study:
    """Run every variant on every seed, skipping runs that ``out`` already holds, and write the report.

    :param recipe: A recipe's name, a :class:`Recipe`, or a dict of settings.
    :param variants: Names, or a dict from your own names to settings or recipes. By default lesson 1's four.
    :param seeds: The seeds, or how many, counted from 0.
    :param out: The study's directory.
    :param n_jobs: Worker processes, of one thread each; -1 for one per core.
    :param vary: Settings to sweep, each with its values. Every combination becomes a variant.
    :param until_decided: Take ``seeds`` as an upper limit, and stop a variant once its comparison is decided.
    :param baseline: The variant to compare the others with. By default the one that leaves the recipe unchanged.
    :param stored_runs: What to do with stored runs of your own code. ``"verify"`` trains one per variant again, and
        raises if the result differs; ``"retrain"`` then moves that variant's runs to previous/ instead of raising;
        ``"reuse"`` skips the check.
    :param save_models: Keep each run's best network. A stored run that has none is trained again.
    :param reference_scores: For each task's name, the scores that ``study.aggregate`` normalises to 0 and 1.
    :param scheduler: The address of a Dask scheduler whose workers should do the runs.
    :param worker_timeout: Raise ``TimeoutError`` once that scheduler has had no worker for this many seconds.
    :param progress: Show a progress bar.
    :param report: Write report.html, its figures, runs.csv and the TensorBoard logs.
    :param overrides: Changes to the recipe, such as ``algorithm``, ``env``, ``eval_env`` or ``callback``,
        as in :func:`make_model`.
    """
    workers, directory = Workers(n_jobs, scheduler, worker_timeout, progress), Path(out).expanduser()
    if report:
        check_report_paths(directory)
    request = Request(
        recipe,
        variants,
        seeds,
        vary or {},
        overrides,
        until_decided=bool(until_decided),
        baseline=baseline,
        stored_runs=stored_runs,
        save_models=bool(save_models),
        reference_scores=reference_scores,
    )
    return run_plan(make_plan(request, directory), directory, workers, write_report if report else None)
