"""A stored study, and its results as tables."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from ..recipe_json import JsonSettings, format_description
from ..statistics import Comparison, Estimate, compute_mean_interval, estimate_iqm
from .comparisons import Task
from .manifest import MANIFEST, Manifest, ReferenceScores, check_reference_scores
from .records import RunRecord, list_stored_seeds, read_record
from .resampling import RunCurves, compute_area, get_budget, make_axis

_NUMERIC_COLUMNS = ["score", "area", "best_score", "last_score", "wobble", "dips"]
_NUMERIC_COLUMNS += ["episodes", "steps", "updates", "seconds"]
_COLUMNS = ["variant", "task", "seed", "status", "cause", *_NUMERIC_COLUMNS]


class Study:
    """The results in a study's directory. :func:`load_study` explains the parameters.

    :ivar runs: A row per run. One that failed has no score.
    :ivar variants: Each variant's settings, in order.
    :ivar tasks: The tasks that score the variants, by name.
    :ivar curves: For each variant, the resampled curves of each seed.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        baseline: str | None = None,
        reference_scores: ReferenceScores | None = None,
    ) -> None:
        self.directory = Path(directory).expanduser()
        if not (self.directory / MANIFEST).is_file():
            raise FileNotFoundError(
                f"There is no study in {directory}: it has no {MANIFEST}. Pass a study's directory."
            )
        self.manifest = Manifest.load(self.directory)
        self.manifest.set_baseline(baseline)
        self.variants: dict[str, JsonSettings] = {
            name: entry.settings for name, entry in self.manifest.variants.items()
        }
        self.by_episodes = all("total_timesteps" not in settings for settings in self.variants.values())
        self.curves: dict[str, dict[int, RunCurves]] = {name: {} for name in self.variants}
        self.versions: dict[str, set[str]] = {}
        names_by_task: dict[str, list[str]] = {}
        for name, variant in self.manifest.variants.items():
            names_by_task.setdefault(variant.task, []).append(name)
        if reference_scores is not None:
            self.manifest.reference_scores = check_reference_scores(reference_scores, names_by_task)
        rows = [
            row
            for name, variant in self.manifest.variants.items()
            for row in self._read_runs(name, names_by_task[variant.task])
        ]
        self.runs = pd.DataFrame(rows, columns=_COLUMNS).astype(dict.fromkeys(_NUMERIC_COLUMNS, float))
        comparison_count = len(self.variants) - len(names_by_task)
        self.tasks = {task: self._make_task(task, names, comparison_count) for task, names in names_by_task.items()}
        thresholds = self.runs.task.map({name: task.collapse_below for name, task in self.tasks.items()})
        self.runs["collapsed"] = self.runs.score.isna() | (self.runs.score < thresholds.astype(float))

    def __repr__(self) -> str:
        return f"<Study of {len(self.variants)} variants and {len(self.runs)} runs in {self.directory}>"

    def _repr_html_(self) -> str:
        return import_module("sb3_dqn_lessons.pages.notebook").render_study(self)

    @property
    def baseline(self) -> str:
        """The variant that the others are compared with. Where there are several tasks, this is the first task's."""
        return next(iter(self.tasks.values())).baseline

    def records(self, variant: str) -> Iterator[RunRecord]:
        """Yield each stored run of ``variant`` in full, with its returns and evaluations, in order of seed."""
        return (read_record(self.directory, variant, seed) for seed in list_stored_seeds(self.directory, variant))

    def scores(self, variant: str) -> np.ndarray:
        """Return the variant's scores in order of seed, with NaN for a run that failed, as ``compare`` takes them."""
        return self.runs.score[self.runs.variant == variant].to_numpy()

    def get_axis(self, variant: str) -> np.ndarray:
        """Return the episodes, or the steps, at which the variant's curves are sampled."""
        return make_axis(get_budget(self.variants[variant], self.by_episodes))

    def get_mean_curve(self, variant: str, kind: str = "training") -> Estimate | None:
        """Return the mean curve of the runs that finished, with its 95% band, or None if there is none.

        :param kind: ``"training"``, ``"greedy"`` or ``"bias"``.
        """
        curves = [getattr(run, kind) for run in self._get_finished_curves(variant)]
        curves = [curve for curve in curves if np.isfinite(curve).any()]
        return compute_mean_interval(curves) if curves else None

    def get_median_curve(self, variant: str, kind: str) -> np.ndarray | None:
        """Return the median over runs, failed ones included, or None. One diverging run would dominate a mean.

        :param kind: ``"value"`` or ``"forgetting"``.
        """
        curves = pd.DataFrame([getattr(run, kind) for run in self.curves[variant].values()]).dropna(how="all")
        median = curves.median().where(2 * curves.count() >= len(curves))  # Only where half of the runs have a value.
        return median.to_numpy() if median.notna().any() else None

    def list_scalar_tags(self, variants: Iterable[str]) -> list[str]:
        """List the tags that the user's code logged in any run of ``variants``."""
        return sorted({tag for name in variants for run in self.curves[name].values() for tag in run.scalars})

    def get_scalar_curve(self, variant: str, tag: str) -> Estimate | None:
        """Return the mean of a logged scalar over the finished runs that have a value at each point, or None.

        The 95% band is NaN at a point where a run has no value.
        """
        curves = [run.scalars[tag] for run in self._get_finished_curves(variant) if tag in run.scalars]
        return compute_mean_interval(curves)._replace(value=pd.DataFrame(curves).mean().to_numpy()) if curves else None  # type: ignore[arg-type]

    @cached_property
    def summary(self) -> pd.DataFrame:
        """A row per variant: the mean, interval and median score of the runs that finished, and their other means."""
        rows = {}
        for name, runs in self.runs.groupby("variant", sort=False):
            finished = runs[runs.status == "ok"]
            estimate = compute_mean_interval(finished.score) if len(finished) else [math.nan] * 3
            rows[name] = {
                "task": runs.task.iloc[0],
                "runs": len(runs),
                "failed": len(runs) - len(finished),
                **dict(zip(("mean", "low", "high"), estimate, strict=True)),
                "median": finished.score.median(),
                "collapsed": runs.collapsed.mean(),
                **finished[["area", "wobble", "best_score", "last_score", "steps", "updates"]].mean(),
            }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("variant")

    @cached_property
    def comparisons(self) -> pd.DataFrame:
        """A row per variant but the baselines, with the fields of :class:`.statistics.Comparison`.

        ``seeds`` is the number of runs of each side that the comparison uses.
        """
        return self._make_comparison_table("comparisons")

    @cached_property
    def speed(self) -> pd.DataFrame:
        """As ``comparisons``, for the area under the learning curve."""
        return self._make_comparison_table("speed")

    @cached_property
    def ranking(self) -> pd.DataFrame:
        """A row per variant, each task's best first. A ``standing`` of ``"tied"`` means not shown to be behind it."""
        rows = [
            (name, task.name, rank, standing)
            for task in self.tasks.values()
            for rank, (name, standing) in enumerate(task.ranking.items(), 1)
        ]
        return pd.DataFrame(rows, columns=["variant", "task", "rank", "standing"]).set_index("variant")

    @cached_property
    def diagnosis(self) -> pd.DataFrame:
        """A row per variant of the DQN family.

        Of the ``runs`` that were measured, ``runs_away`` and ``forgets`` count those with each fault. ``peak_value``
        and ``forgetting`` are medians over runs. The rewards allow values from ``floor`` to ``ceiling``.
        """
        reductions = {"runs_away": "sum", "peak_value": "median", "floor": "min", "ceiling": "max"}
        reductions |= {"forgets": "sum", "forgetting": "median"}
        rows = [
            (name, *(getattr(run.diagnosis, column) for column in reductions))
            for name, runs in self.curves.items()
            for run in runs.values()
            if run.diagnosis
        ]
        table = pd.DataFrame(rows, columns=["variant", *reductions]).astype({"floor": float, "ceiling": float})
        groups = table.groupby("variant", sort=False)
        return pd.concat([groups.size().rename("runs"), groups.agg(reductions)], axis=1)

    @cached_property
    def arms(self) -> dict[str, str]:
        """Each variant's name without the swept values that select its task, which matches it across tasks."""
        arms = {
            name: (self.manifest.get_arm_name(name), variant.task) for name, variant in self.manifest.variants.items()
        }
        counts = Counter(arms.values())
        return {name: arm if counts[arm, task] == 1 else name for name, (arm, task) in arms.items()}

    @cached_property
    def algorithms(self) -> dict[str, str]:
        """The name of each variant's algorithm."""
        return {
            name: format_description(settings.get("algorithm", "LessonDQN")) for name, settings in self.variants.items()
        }

    @cached_property
    def labels(self) -> dict[str, str]:
        """What reports call each variant within its task: its arm, with its algorithm if the study has several."""
        bases = {name: self.manifest.list_aliases(name)[-1] for name in self.variants}  # Before any swept value.
        has_several_bases, has_several_algorithms = len({*bases.values()}) > 1, len({*self.algorithms.values()}) > 1
        labels = {}
        for name, arm in self.arms.items():
            # A stored name omits "full" before swept values.
            label = f"{bases[name]}, {arm}" if has_several_bases and not arm.startswith(bases[name]) else arm
            algorithm = self.algorithms[name]
            labels[name] = f"{label} ({algorithm})" if has_several_algorithms and algorithm not in label else label
        return labels

    @cached_property
    def reference_scores(self) -> dict[str, tuple[float, float]]:
        """For each task, the scores that are normalised to 0 and 1: those given, or else its lowest and highest.

        A task with no given reference and no two different scores cannot be normalised, and is left out.
        """
        references = {}
        for name, task in self.tasks.items():
            observed = task.scores.min(initial=math.inf), task.scores.max(initial=-math.inf)
            low, high = self.manifest.reference_scores.get(name, observed)
            if low < high:
                references[name] = float(low), float(high)
        return references

    @cached_property
    def normalized_scores(self) -> dict[str, np.ndarray]:
        """For each arm that ran on all tasks of ``reference_scores``, a row per seed and a column per task.

        Tasks weigh equally, so each contributes as many of its first seeds as the task with the fewest has.
        A failed run gets the low reference score, or the task's lowest score if that is lower.
        """
        columns: dict[str, list[np.ndarray]] = {}
        for task_name, (low, high) in self.reference_scores.items():
            task = self.tasks[task_name]
            for name in task.variants:
                scores = np.nan_to_num(self.scores(name), nan=task.scores.min(initial=low))
                columns.setdefault(self.arms[name], []).append((scores - low) / (high - low))
        return {
            arm: np.array(list(zip(*task_scores, strict=False)))
            for arm, task_scores in columns.items()
            if len(task_scores) == len(self.reference_scores)
        }

    @cached_property
    def aggregate(self) -> pd.DataFrame:
        """A row per variant across tasks, with the interquartile mean (``iqm``) of its ``normalized_scores``.

        ``low`` and ``high`` are its 95% interval, and ``seeds`` is the number of runs used from each of ``tasks``.
        """
        rows = [(arm, *estimate_iqm(scores), *scores.shape) for arm, scores in self.normalized_scores.items()]
        return pd.DataFrame(rows, columns=["variant", "iqm", "low", "high", "seeds", "tasks"]).set_index("variant")

    @cached_property
    def performance_profiles(self) -> pd.DataFrame:
        """A column per variant across tasks: the fraction of its runs whose normalised score exceeds the index.

        The index has every score at which a fraction changes.
        """
        samples = {arm: scores.ravel() for arm, scores in self.normalized_scores.items()}
        thresholds = np.unique(np.concatenate([[], *samples.values()]))
        profiles = {arm: stats.ecdf(scores).sf.evaluate(thresholds) for arm, scores in samples.items()}
        return pd.DataFrame(profiles, index=pd.Index(thresholds, name="threshold"))

    @property
    def required_seeds(self) -> dict[str, set[int]]:
        """The seeds that each variant should have now."""
        return {name: seeds for task in self.tasks.values() for name, seeds in task.required_seeds.items()}

    @property
    def missing(self) -> int:
        """The number of required runs that have no result yet."""
        return sum(len(seeds - self.curves[name].keys()) for name, seeds in self.required_seeds.items())

    def _read_runs(self, name: str, task_variants: list[str]) -> Iterator[dict[str, object]]:
        """Yield a row for each run. Records are read one at a time, and only their resampled curves are kept."""
        task_settings, axis = [self.variants[other] for other in task_variants], self.get_axis(name)
        exact_budgets = [settings for settings in task_settings if self.by_episodes or "total_timesteps" in settings]
        horizon = min(get_budget(settings, self.by_episodes) for settings in exact_budgets or task_settings)
        has_eval_env = any("eval_env" in settings for settings in task_settings)
        for record in self.records(name):
            self.curves[name][record.seed] = RunCurves.from_record(record, axis, self.by_episodes)
            for library, version in record.versions.items():
                self.versions.setdefault(library, set()).add(version)
            row = {column: getattr(record, column, None) for column in _COLUMNS}
            area = compute_area(record, horizon, self.by_episodes, has_eval_env)
            yield row | {"task": self.manifest.variants[name].task, "area": area}

    def _get_finished_curves(self, variant: str) -> list[RunCurves]:
        seeds = self.runs.seed[(self.runs.variant == variant) & (self.runs.status == "ok")]
        return [self.curves[variant][seed] for seed in seeds]

    def _make_task(self, task_name: str, names: list[str], comparison_count: int) -> Task:
        runs = {name: self.runs[self.runs.variant == name].set_index("seed") for name in names}
        initial_returns = [
            value
            for name in names
            if self.manifest.variants[name].trained_on == task_name
            for run in self.curves[name].values()
            for value in run.initial_returns
        ]
        return Task(task_name, runs, self.manifest, comparison_count, initial_returns)

    def _make_comparison_table(self, attribute: str) -> pd.DataFrame:
        rows = [
            (name, *result.comparison, result.seed_count, task.baseline, task.name)
            for task in self.tasks.values()
            for name, result in getattr(task, attribute).items()
        ]
        columns = ["variant", *Comparison._fields, "seeds", "baseline", "task"]
        return pd.DataFrame(rows, columns=columns).set_index("variant")


def load_study(
    directory: str | os.PathLike[str], baseline: str | None = None, reference_scores: ReferenceScores | None = None
) -> Study:
    """Open the study in ``directory``, finished or not.

    :param baseline: The variant to compare the others with, instead of the study's own.
    :param reference_scores: For each task's name, the scores that ``aggregate`` normalises to 0 and 1, instead of the
        study's own.
    """
    return Study(directory, baseline, reference_scores)
