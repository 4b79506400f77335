"""Measure how often a study's verdicts are false, how often its intervals miss, and how soon it stops.

python benchmarks/false_verdicts.py [false | coverage | aggregate | stopping | keep] [--study DIRECTORY]

`false` simulates studies of identical variants. The next three resample real scores of lesson 1: those in
lesson1_scores.json, or those of a `dqn-lessons study lesson1` in DIRECTORY. `keep` stores the latter in that file.
"""

import argparse
import itertools
import json
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from scipy import stats

from sb3_dqn_lessons import compare, load_study
from sb3_dqn_lessons.experiments.statistics import (
    ALPHA,
    INTERIM_ANALYSES,
    MIN_SEEDS_TO_COMPARE,
    compare_until_decided,
    compute_mean_interval,
    compute_t_interval,
    compute_welch_margin,
    estimate_iqm,
)

RNG = np.random.default_rng(1)
CEILING = 100
SCORES_FILE = Path(__file__).with_name("lesson1_scores.json")
DISTRIBUTIONS: dict[str, Callable[[tuple[int, ...]], np.ndarray]] = {
    "Normal": lambda size: RNG.normal(size=size),
    "Skewed, capped at 200": lambda size: np.clip(230 - RNG.exponential(50, size), 9, 200),
    "Bimodal": lambda size: np.where(RNG.random(size) < 0.45, RNG.normal(100, 20, size), 500),
}
type Scores = dict[str, dict[str, list[float]]]  # For `score` and `last_score`, each variant's.


def print_row(title: str, cells: Iterable[object]) -> None:
    print(f"| {title} |", " | ".join(map(str, cells)), "|", flush=True)


def is_significant(scores: np.ndarray, baseline: np.ndarray, alpha: float) -> np.ndarray:
    """Return, for many pairs at once, whether Welch's test rejects. No verdict is possible otherwise."""
    return np.abs(scores.mean(axis=-1) - baseline.mean(axis=-1)) > compute_welch_margin(scores, baseline, alpha)


def measure_fixed(studies: np.ndarray) -> float:
    """Return the fraction of ``studies``, of shape (trial, variant, seed), with a verdict against variant 0."""
    comparison_count = studies.shape[1] - 1
    candidates = np.argwhere(is_significant(studies[:, 1:], studies[:, :1], ALPHA / comparison_count))
    false_trials = {
        trial
        for trial, index in candidates
        if compare(studies[trial, index + 1], studies[trial, 0], comparison_count).verdict != "undecided"
    }
    return len(false_trials) / len(studies)


def measure_raised_ceiling(studies: np.ndarray) -> float:
    """As ``measure_fixed`` with ``until_decided``, raising the ceiling by one seed at a time until a verdict comes."""
    comparison_count, ceilings = studies.shape[1] - 1, range(MIN_SEEDS_TO_COMPARE, studies.shape[2] + 1)
    # The filter tests at every seed count, so that it assumes nothing about the schedule but its largest alpha.
    alpha = ALPHA * max(INTERIM_ANALYSES.values()) / comparison_count
    passes = [is_significant(studies[:, 1:, :ceiling], studies[:, :1, :ceiling], alpha) for ceiling in ceilings]
    false_trials = set()
    for trial, index in np.argwhere(np.any(passes, axis=0)):
        scores, baseline = studies[trial, [index + 1, 0]].tolist()
        results = (compare_until_decided(scores, baseline, ceiling, comparison_count)[0] for ceiling in ceilings)
        if any(result and result.verdict != "undecided" for result in results):
            false_trials.add(trial)
    return len(false_trials) / len(studies)


def print_false_verdicts(trial_count: int) -> None:
    print_row("Study", DISTRIBUTIONS)
    for variant_count, seed_count in itertools.product((2, 4), (5, 30, CEILING)):
        measure = measure_raised_ceiling if seed_count == CEILING else measure_fixed
        rates = (measure(sample((trial_count, variant_count, seed_count))) for sample in DISTRIBUTIONS.values())
        seeds = f"until decided, ceiling raised to {CEILING}" if seed_count == CEILING else f"{seed_count} seeds"
        print_row(f"{variant_count} variants, {seeds}", (f"{rate:.1%}" for rate in rates))


def format_coverage(low: np.ndarray, high: np.ndarray, true_value: float | np.ndarray) -> str:
    """Format the fraction of the intervals shown that contain ``true_value``, and the fraction that are shown."""
    is_shown = ~np.isnan(low)
    covers = ((low <= true_value) & (true_value <= high))[is_shown]
    if not len(covers):
        return "none"
    return f"{covers.mean():.1%}" + ("" if is_shown.all() else f" of {is_shown.mean():.1%} shown")


def print_coverage(real_scores: Scores, trial_count: int) -> None:
    seed_counts = 4, 5, 7, 10, 15, 20, 30, 50
    print_row("Seeds", seed_counts)
    for column, variants in real_scores.items():
        for name, scores in variants.items():
            for title, method in ("Student's", compute_t_interval), ("corrected", compute_mean_interval):
                bounds = [np.array(method(RNG.choice(scores, (count, 10 * trial_count)))[1:]) for count in seed_counts]
                cells = [format_coverage(low, high, float(np.mean(scores))) for low, high in bounds]
                print_row(f"{column} of {name}, {title}", cells)
        for name in list(variants)[1:]:
            scores, baseline, cells = variants[name], variants["full"], []
            for count in seed_counts:
                pairs = ((RNG.choice(scores, count), RNG.choice(baseline, count)) for _ in range(trial_count // 2))
                low, high = np.array([compare(*pair)[1:3] for pair in pairs]).T
                cells.append(format_coverage(low, high, float(np.mean(scores) - np.mean(baseline))))
            print_row(f"{column} of {name} minus full's", cells)


def print_aggregate_coverage(real_scores: Scores, trial_count: int) -> None:
    """Treat each set of scores as a task, and count the intervals that contain the IQM of all of the tasks' scores."""
    populations = {
        "Lesson 1's scores": [scores for variants in real_scores.values() for scores in variants.values()],
        "Normal, far apart": list(RNG.normal(np.linspace(0.1, 0.9, 8), 0.05, (1_000, 8)).T),
        "Bimodal": list(np.where(RNG.random((1_000, 8)) < np.linspace(0.15, 0.6, 8), RNG.random((1_000, 8)) / 3, 1).T),
    }
    shapes = (5, 2), (5, 5), (10, 5)
    print_row("Tasks", (f"{seed_count} seeds of {task_count} tasks" for seed_count, task_count in shapes))
    for (name, population), uses_sample_range in itertools.product(populations.items(), (False, True)):
        cells = []
        for seed_count, task_count in shapes:
            results = []
            for _ in range(trial_count // 2):
                tasks = [population[index] for index in RNG.choice(len(population), task_count, replace=False)]
                # Two identical variants, of which the first is estimated.
                runs = np.transpose([RNG.choice(scores, 2 * seed_count) for scores in tasks])
                offset, scale = (runs.min(axis=0), np.ptp(runs, axis=0)) if uses_sample_range else (0, 1)
                scale = np.where(scale > 0, scale, 1)
                _, low, high = estimate_iqm((runs[:seed_count] - offset) / scale)
                results.append((low, high, stats.trim_mean((np.transpose(tasks) - offset) / scale, 0.25, axis=None)))
            cells.append(format_coverage(*np.transpose(results)))
        print_row(f"{name}, {'lowest and highest' if uses_sample_range else 'given references'}", cells)


def print_stopping(real_scores: Scores, trial_count: int) -> None:
    run_counts, correct_count = [], 0
    for _ in range(trial_count // 4):
        baseline, *others = (RNG.choice(scores, CEILING).tolist() for scores in real_scores["score"].values())
        results = [compare_until_decided(scores, baseline, CEILING, len(others)) for scores in others]
        seed_counts = [seed_count for _, seed_count in results]
        run_counts.append(sum(seed_counts) + max(seed_counts))  # The baseline runs as long as any other variant.
        correct_count += all(result and result.verdict == "worse" for result, _ in results)
    low, median, high = np.percentile(run_counts, [10, 50, 90])
    print(f"Runs until all are decided: median {median:.0f}, 10th to 90th percentile {low:.0f} to {high:.0f}.")
    print(f"All were called worse than full in {correct_count} of {len(run_counts)} resampled studies.")


def load_real_scores(directory: Path | None) -> Scores:
    if directory is None:
        return json.loads(SCORES_FILE.read_text())
    runs = load_study(directory).runs.query("status == 'ok'").groupby("variant", sort=False)
    return {
        column: {str(name): rows[column].round(2).tolist() for name, rows in runs} for column in ("score", "last_score")
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=["false", "coverage", "aggregate", "stopping", "keep"])
    parser.add_argument("--study", type=Path, metavar="DIRECTORY")
    parser.add_argument("--trials", type=int, default=2_000)
    args = parser.parse_args()
    if args.part in (None, "false"):
        print_false_verdicts(args.trials)
    for part, print_part in (
        ("coverage", print_coverage),
        ("aggregate", print_aggregate_coverage),
        ("stopping", print_stopping),
    ):
        if args.part in (None, part):
            print_part(load_real_scores(args.study), args.trials)
    if args.part == "keep":
        SCORES_FILE.write_text(json.dumps(load_real_scores(args.study)) + "\n")
