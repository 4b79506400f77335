import json
import math
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from sb3_dqn_lessons.experiments import statistics
from sb3_dqn_lessons.experiments.statistics import (
    compare,
    compare_until_decided,
    compute_binomial_interval,
    compute_mean_interval,
    compute_t_interval,
    get_interim_schedule,
)

REAL = json.loads((Path(__file__).parent.parent / "benchmarks/lesson1_scores.json").read_text())
SHAPES = {
    "normal": lambda rng, size: rng.normal(size=size),
    "capped": lambda rng, size: np.clip(230 - rng.exponential(50, size), 9, 200),
    "bimodal": lambda rng, size: np.where(rng.random(size) < 0.45, rng.normal(100, 20, size), 500),
}


def test_the_lessons_five_seeds_decide_nothing_about_the_target_network():
    result = compare([193, 191, 157, 157, 164], [193, 200, 194, 191, 134])
    assert (result.verdict, result.difference) == ("undecided", pytest.approx(-10))
    assert result.p_improvement == (2 + 1 + 0.5 + 1 + 0.5 + 1 + 1) / 25
    assert 70 < result.seeds_needed < 100


@pytest.mark.parametrize("n_comparisons", [1, 3])
def test_the_interval_is_welchs(n_comparisons):
    scores, baseline = np.random.default_rng(0).normal(3, 2, 12), np.random.default_rng(1).normal(0, 1, 7)
    expected = stats.ttest_ind(scores, baseline, equal_var=False).confidence_interval(1 - 0.05 / n_comparisons)
    assert compare(scores, baseline, n_comparisons)[1:3] == pytest.approx(expected)
    assert (compare(scores, baseline).verdict, compare(baseline, scores).verdict) == ("better", "worse")


def test_intervals_by_hand():
    assert compute_mean_interval(range(11)) == pytest.approx(
        (5, 5 - 2.2281, 5 + 2.2281), abs=1e-3
    )  # its standard error is 1
    assert compute_binomial_interval([True] * 5) == pytest.approx((1, 0.025**0.2, 1))


@pytest.mark.filterwarnings("error")
def test_too_little_evidence_gives_no_interval_or_verdict():
    assert math.isnan(compute_mean_interval([3]).low)
    assert math.isnan(compare([3], [100]).low)
    assert compare([500] * 30, [500] * 30).verdict == "undecided"
    assert compare([500] * 2, [9] * 2)[-2:] == ("undecided", 5)
    assert compare([500] * 5, [9] * 5).verdict == "better"


@pytest.mark.parametrize("seed_count", [5, 30])
@pytest.mark.parametrize("shape", SHAPES)
def test_false_positive_rate_does_not_exceed_alpha(shape, seed_count):
    trials = SHAPES[shape](np.random.default_rng(seed_count), (600, 2, seed_count))
    false_count = sum(compare(*pair).verdict != "undecided" for pair in trials)
    assert stats.binomtest(false_count, len(trials), 0.05, alternative="greater").pvalue > 0.05


def test_seeds_needed_gives_80_percent_power():
    needed = int(compare(np.array([-1, 0, 1]) + 0.8, [-1, 0, 1]).seeds_needed)
    trials = np.random.default_rng(0).normal(size=(150, 2, needed))
    assert np.mean(
        [compare(scores + 0.8, baseline).verdict == "better" for scores, baseline in trials]
    ) == pytest.approx(0.8, abs=0.1)


def test_interval_is_extended_on_the_side_of_the_skew():
    scores = np.array([*range(191, 200), 100.0])
    student, interval = stats.t.interval(0.95, 9, scores.mean(), stats.sem(scores)), compute_mean_interval(scores)
    skew = np.mean((scores - scores.mean()) ** 3) / scores.std(ddof=1) ** 3
    extension = skew * (2 * 2.2622**2 + 1) / (6 * 10**0.5) * stats.sem(scores)
    assert interval[1:] == pytest.approx((student[0] + extension, student[1]), abs=1e-2)
    assert compute_mean_interval(-scores)[1:] == pytest.approx((-interval.high, -interval.low))


@pytest.mark.parametrize("column", ["score", "last_score"])
def test_the_intervals_shown_cover_lesson_1s_real_scores(column):
    rng, seed_counts = np.random.default_rng(0), set()
    for scores in REAL[column].values():
        for n in 4, 5, 10, 20, 30:
            _, low, high = compute_mean_interval(rng.choice(scores, (n, 2_000)))
            if (shown := ~np.isnan(low)).sum() > 100:
                seed_counts.add(n)
                assert np.mean(((low <= np.mean(scores)) & (np.mean(scores) <= high))[shown]) > 0.9
    assert seed_counts == {10, 20, 30}
    _, low, high = compute_t_interval(rng.choice(REAL[column]["full"], (4, 2_000)))
    assert np.mean((low <= np.mean(REAL[column]["full"])) & (np.mean(REAL[column]["full"]) <= high)) < 0.9


def test_a_failed_run_is_in_no_difference_and_loses_every_pair():
    result = compare([math.nan] * 8 + [30, 31], np.arange(10))
    assert (result.difference, result.p_improvement, result.verdict) == (26, 0.2, "worse")
    assert compare([math.nan] * 5, [7] * 5).verdict == "worse"


def test_each_analysis_uses_its_fraction_of_alpha_and_ignores_later_scores():
    scores, baseline = np.random.default_rng(0).normal([[5], [0]], 1, (2, 100)).tolist()
    result, seed_count = compare_until_decided(scores, baseline, 100, n_comparisons=3)
    expected = stats.ttest_ind(scores[:10], baseline[:10], equal_var=False).confidence_interval(1 - 0.05 * 0.15 / 3)
    assert (seed_count, result[1:3]) == (10, pytest.approx(expected))
    assert compare_until_decided(scores[:9], baseline, 100) == (None, 10)
    assert compare_until_decided(scores, baseline, 9) == (None, 9)
    assert compare_until_decided(baseline[:17], baseline, 100)[1] == 20
    assert compare_until_decided(baseline, baseline, 49)[1] == 30


@pytest.mark.parametrize("moved_analysis", [None, 2, 7, 12, 30, 40, 5_000])
def test_schedule_uses_alpha_exactly_once(moved_analysis):
    assert sum(get_interim_schedule(moved_analysis).values()) == pytest.approx(1)


def test_raising_the_seed_limit_never_changes_a_verdict():
    decided_count = 0
    for scores, baseline in np.random.default_rng(0).normal([[0.6], [0]], 1, (12, 2, 50)).tolist():
        results = [compare_until_decided(scores[:ceiling], baseline[:ceiling], ceiling) for ceiling in range(10, 51)]
        decided = [result for result in results if result[0].verdict != "undecided"]
        assert not decided or results[-len(decided) :] == [decided[0]] * len(decided)
        decided_count += bool(decided)
    assert decided_count > 4


@pytest.mark.parametrize("shape", SHAPES)
def test_false_positive_rate_of_interim_analyses_does_not_exceed_alpha(shape):
    trials = SHAPES[shape](np.random.default_rng(0), (120, 2, 100)).tolist()
    false_count = sum(compare_until_decided(*pair, 100)[0].verdict != "undecided" for pair in trials)
    assert stats.binomtest(false_count, len(trials), 0.05, alternative="greater").pvalue > 0.05


def test_iqm_interval_covers_five_seeds_of_five_tasks(monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLE_COUNT", 1_000)
    tasks = np.array([*REAL["score"].values(), REAL["last_score"]["full"]]).T
    true_iqm, rng = stats.trim_mean(tasks, 0.25, axis=None), np.random.default_rng(0)
    samples = np.take_along_axis(tasks[None], rng.integers(100, size=(200, 5, 5)), axis=1)
    iqms, lows, highs = np.array([statistics.estimate_iqm(sample) for sample in samples]).T
    assert np.mean((lows <= true_iqm) & (true_iqm <= highs)) > 0.92
    assert np.mean(highs - lows) < 1.6 * np.ptp(np.percentile(iqms, [2.5, 97.5]))


def test_iqm_resamples_within_each_task():
    # Resampling across tasks would often drop a task, and give an interval hundreds wide.
    scores = np.random.default_rng(0).normal([0, 1_000], 1, (5, 2))
    iqm, low, high = statistics.estimate_iqm(scores)
    assert iqm == pytest.approx(np.sort(scores, axis=None)[2:-2].mean())
    assert 0 < high - low < 5
    assert math.isnan(statistics.estimate_iqm(scores[:4]).low)
    assert math.isnan(statistics.estimate_iqm(np.ones((5, 5))).low)
