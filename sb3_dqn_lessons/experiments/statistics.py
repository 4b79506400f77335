"""Confidence intervals and hypothesis tests over seeds. docs/statistics.md explains each and gives its error rate."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

ALPHA = 0.05
POWER = 0.8
MAX_SEEDS_NEEDED = 100_000
# With fewer seeds than these, a "95%" interval covers the true mean of lesson 1's scores under 90% of the time.
MIN_SEEDS_TO_COMPARE = 5
MIN_SEEDS_FOR_MEAN = 10
MIN_SEEDS_WITH_TIES = 30  # If a quarter of the runs tie at the highest or lowest score, rare outliers decide the mean.
MIN_SEEDS_PER_TASK = 5
RESAMPLE_COUNT = 10_000
# The seed count of each interim analysis, and its fraction of ALPHA. The fractions sum to 1 (Bonferroni). The schedule
# is independent of a study's seed limit, so a higher limit only appends analyses.
INTERIM_ANALYSES = {10: 0.15, 15: 0.15, 20: 0.15, 30: 0.15, 50: 0.15, 100: 0.15, 300: 0.05, 1_000: 0.03, 3_000: 0.02}


class Estimate(NamedTuple):
    """A value with its 95% interval, whose bounds are NaN if there is none."""

    value: float
    low: float
    high: float


class Comparison(NamedTuple):
    """A variant against a baseline.

    :param difference: Between the means of the runs that finished. ``low`` and ``high`` are corrected for the number
        of comparisons, and are NaN if there are too few runs.
    :param p_improvement: The probability that a run of the variant beats a run of the baseline; a tie counts half.
    :param verdict: ``"better"``, ``"worse"`` or ``"undecided"``.
    :param seeds_needed: If undecided, the seeds per variant that give 80% power for a true difference of this size;
        NaN if that cannot be estimated.
    """

    difference: float
    low: float
    high: float
    p_improvement: float
    verdict: str
    seeds_needed: float


def is_tied_at_bound(values: np.ndarray) -> np.ndarray:
    """Return whether a quarter of ``values``, and at least two, equal their maximum or their minimum, along axis 0."""
    tie_count = np.maximum((values == values.max(axis=0)).sum(axis=0), (values == values.min(axis=0)).sum(axis=0))
    return tie_count >= max(len(values) / 4, 2)


def compute_t_interval(values: ArrayLike) -> Estimate:
    """Return the mean and Student's interval along axis 0, for any sample size."""
    values = np.asarray(values, float)
    mean: Any = values.mean(axis=0)  # A float, or an array for curves.
    margin = stats.t.ppf(1 - ALPHA / 2, len(values) - 1) * stats.sem(values, axis=0) if len(values) > 1 else math.nan
    return Estimate(mean, mean - margin, mean + margin)


def compute_mean_interval(values: ArrayLike) -> Estimate:
    """Return the mean and its 95% interval along axis 0. The bounds are NaN if there are too few values.

    Scores have a long tail of bad runs, which a small sample tends to miss. So Student's interval is extended on the
    side of the tail, by the first term of the Cornish-Fisher expansion.
    """
    values = np.asarray(values, float)
    n, (mean, low, high) = len(values), compute_t_interval(values)
    if n > 1:
        t, variance = stats.t.ppf(1 - ALPHA / 2, n - 1), values.var(axis=0, ddof=1)
        shift = ((values - mean) ** 3).mean(axis=0) / np.where(variance > 0, variance, 1) * (2 * t**2 + 1) / (6 * n)
        low, high = low + np.minimum(shift, 0), high + np.maximum(shift, 0)
    min_seed_count = np.where(is_tied_at_bound(values), MIN_SEEDS_WITH_TIES, MIN_SEEDS_FOR_MEAN)
    is_valid = (n >= min_seed_count) & (np.ptp(values, axis=0) > 0)
    return Estimate(mean, np.where(is_valid, low, math.nan)[()], np.where(is_valid, high, math.nan)[()])  # type: ignore[arg-type]


def compute_binomial_interval(flags: ArrayLike) -> Estimate:
    """Return the fraction of true ``flags`` and its exact binomial interval."""
    flags = np.asarray(flags, bool)
    interval = stats.binomtest(int(flags.sum()), len(flags)).proportion_ci(1 - ALPHA)
    return Estimate(float(flags.mean()), interval.low, interval.high)


def impute_failures(*groups: np.ndarray) -> list[np.ndarray]:
    """Replace each NaN, which marks a failed run, with ``lowest - (highest - lowest)`` of the scores of all groups."""
    scores = np.concatenate([[], *(group[~np.isnan(group)] for group in groups)])
    penalty = scores.min() - (np.ptp(scores) or 1) if len(scores) else 0.0
    return [np.where(np.isnan(group), penalty, group) for group in groups]


def compute_welch_margin(scores: np.ndarray, baseline_scores: np.ndarray, alpha: float) -> np.ndarray:
    """Return half the width of Welch's interval, along the last axis.

    It is 0 for two constant samples, such as runs that all reach the maximum score. SciPy's gives NaN and a warning.
    """
    samples = scores, baseline_scores
    variances = [sample.var(axis=-1, ddof=1) / sample.shape[-1] for sample in samples]
    total = variances[0] + variances[1]
    denominator = variances[0] ** 2 / (scores.shape[-1] - 1) + variances[1] ** 2 / (baseline_scores.shape[-1] - 1)
    degrees_of_freedom = np.divide(total**2, denominator, out=np.ones_like(total), where=denominator > 0)
    return stats.t.ppf(1 - alpha / 2, degrees_of_freedom) * np.sqrt(total)


def compare(scores: ArrayLike, baseline: ArrayLike, n_comparisons: float = 1) -> Comparison:
    """Compare two samples of scores, with a 5% false positive rate over all ``n_comparisons`` (Bonferroni).

    A verdict requires both Welch's test and a permutation test to reject. Scores are often skewed, capped or bimodal,
    and the permutation test is valid for any distribution. NaN marks a failed run: it is excluded from the
    difference, and counts as worse than any score in the verdict.
    """
    samples = []
    for parameter, values in ("scores", scores), ("baseline", baseline):
        sample = np.asarray(values, float).ravel()
        if not len(sample) or np.isinf(sample).any():
            raise ValueError(f"{parameter} must hold at least one score, finite or NaN for a failed run, got {sample}.")
        samples.append(sample.tobytes())
    return _compare_samples(samples[0], samples[1], ALPHA / n_comparisons)


def get_interim_schedule(moved_analysis: int | None = None) -> dict[int, float]:
    """Return each interim analysis's seed count and fraction of ``ALPHA``, in order.

    :param moved_analysis: The seed count of an analysis that a stored study made off the schedule. It replaces the
        next scheduled analysis, whose fraction it has used.
    """
    schedule = dict(INTERIM_ANALYSES)
    if moved_analysis is not None and moved_analysis >= MIN_SEEDS_TO_COMPARE:
        replaced = next((seed_count for seed_count in schedule if seed_count >= moved_analysis), max(schedule))
        schedule[moved_analysis] = schedule.pop(replaced)
    return dict(sorted(schedule.items()))


def compare_until_decided(
    scores: Sequence[float],
    baseline: Sequence[float],
    max_seed_count: int,
    n_comparisons: float = 1,
    schedule: dict[int, float] = INTERIM_ANALYSES,
) -> tuple[Comparison | None, int]:
    """Make each interim analysis of at most ``max_seed_count`` seeds on the first scores, until one gives a verdict.

    :return: The last analysis made, or None; and the seed count required. That is the count of the next analysis if
        it only lacks scores, and otherwise of the last one made. Later scores have no effect.
    """
    comparison, required_count = None, max_seed_count
    for required_count in [seed_count for seed_count in schedule if seed_count <= max_seed_count]:
        if required_count > min(len(scores), len(baseline)):
            break
        samples = scores[:required_count], baseline[:required_count]
        comparison = compare(*samples, n_comparisons / schedule[required_count])
        if comparison.verdict != "undecided":
            break
    return comparison, required_count


@lru_cache(maxsize=1024)  # Each interim analysis repeats the earlier ones. The samples are bytes to be hashable.
def _compare_samples(score_bytes: bytes, baseline_bytes: bytes, alpha: float) -> Comparison:
    samples = [np.frombuffer(score_bytes), np.frombuffer(baseline_bytes)]
    finished = [sample[~np.isnan(sample)] for sample in samples]
    difference = float(finished[0].mean() - finished[1].mean()) if all(map(len, finished)) else math.nan
    has_interval = all(
        len(sample) >= MIN_SEEDS_TO_COMPARE and (len(sample) >= MIN_SEEDS_WITH_TIES or not is_tied_at_bound(sample))
        for sample in finished
    )
    margin = (float(compute_welch_margin(finished[0], finished[1], alpha)) or math.nan) if has_interval else math.nan

    scores, baseline_scores = impute_failures(*samples)
    ordered = np.sort(baseline_scores)
    half_wins = ordered.searchsorted(scores, "left") + ordered.searchsorted(scores, "right")  # A tie counts once.
    p_improvement = float(half_wins.sum() / (2 * len(scores) * len(baseline_scores)))
    imputed_difference = scores.mean() - baseline_scores.mean()
    if (
        min(len(scores), len(baseline_scores)) >= MIN_SEEDS_TO_COMPARE
        and abs(imputed_difference) > compute_welch_margin(scores, baseline_scores, alpha)
        and _compute_permutation_p_value(scores, baseline_scores, alpha) <= alpha
    ):
        verdict, seeds_needed = "better" if imputed_difference > 0 else "worse", math.nan
    else:
        verdict, seeds_needed = "undecided", _estimate_seeds_needed(scores, baseline_scores, alpha)
    return Comparison(difference, difference - margin, difference + margin, p_improvement, verdict, seeds_needed)


def _compute_permutation_p_value(scores: np.ndarray, baseline_scores: np.ndarray, alpha: float) -> float:
    """Return the two-sided p-value of the difference of means, from enough permutations to resolve ``alpha``."""
    result = stats.permutation_test(
        (scores, baseline_scores),
        lambda first, second, axis: first.mean(axis=axis) - second.mean(axis=axis),
        n_resamples=min(math.ceil(100 / alpha), max(50_000, math.ceil(4 / alpha))),
        batch=1000,
        rng=0,  # The same scores always get the same verdict.
    )
    return float(result.pvalue)


def _estimate_seeds_needed(scores: np.ndarray, baseline_scores: np.ndarray, alpha: float) -> float:
    """Return the seeds per variant that give ``POWER`` if the sample means and variances are the true ones."""
    difference, seed_count = scores.mean() - baseline_scores.mean(), min(len(scores), len(baseline_scores))
    if not difference or seed_count < 2:
        return math.nan
    z, variance = stats.norm.ppf(1 - alpha / 2), scores.var(ddof=1) + baseline_scores.var(ddof=1)
    estimate = (z + stats.norm.ppf(POWER)) ** 2 * variance / difference**2 + z**2 / 4
    # With n seeds each, the permutation test's smallest p-value is 2 / C(2n, n).
    min_count = next(n for n in range(MIN_SEEDS_TO_COMPARE, 100) if 2 / math.comb(2 * n, n) <= alpha)
    return float(min(max(np.ceil(estimate), min_count, seed_count + 1), MAX_SEEDS_NEEDED))


def estimate_iqm(score_matrix: np.ndarray) -> Estimate:
    """Return the interquartile mean of all runs, and its 95% interval by a bootstrap stratified by task.

    ``score_matrix`` has a row per seed and a column per task. The method is that of Agarwal and others, "Deep RL at the
    Edge of the Statistical Precipice" (2021).

    With few seeds the plain percentile interval is too narrow. Two standard corrections widen it: each resample has
    one seed fewer, which removes the bootstrap's downward bias in the variance, and the percentiles are taken from
    Student's distribution. Its degrees of freedom are those of one task, which may supply all of the middle scores.
    """
    seed_count, task_count = score_matrix.shape
    iqm = float(stats.trim_mean(score_matrix, 0.25, axis=None))
    if seed_count < MIN_SEEDS_PER_TASK or task_count < 2:
        return Estimate(iqm, math.nan, math.nan)
    rng = np.random.default_rng(0)  # The same scores always get the same interval.
    batch_count = math.ceil(RESAMPLE_COUNT * score_matrix.size / 1e6)  # Limits the memory.
    resampled_iqms = []
    for batch in np.array_split(range(RESAMPLE_COUNT), batch_count):
        indices = rng.integers(seed_count, size=(len(batch), seed_count - 1, task_count))
        resamples = score_matrix[indices, np.arange(task_count)].reshape(len(batch), -1)
        resampled_iqms.extend(stats.trim_mean(resamples, 0.25, axis=1))
    tail = stats.norm.cdf(stats.t.ppf(ALPHA / 2, seed_count - 1))
    low, high = np.quantile(resampled_iqms, [tail, 1 - tail])
    if math.isclose(low, high, abs_tol=1e-12):  # Ties make the bootstrap degenerate.
        return Estimate(iqm, math.nan, math.nan)
    return Estimate(iqm, min(float(low), iqm), max(float(high), iqm))
