"""Compare and rank the variants of one task."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..statistics import (
    INTERIM_ANALYSES,
    Comparison,
    compare,
    compare_until_decided,
    get_interim_schedule,
    impute_failures,
)
from .manifest import TASK_SETTINGS, Manifest

FIRST_ANALYSIS = min(INTERIM_ANALYSES)


class PairResult(NamedTuple):
    """The comparison of two variants.

    :param seed_count: The seeds of each that the comparison uses.
    :param required_count: With ``until_decided``, the seeds of each that should be run now.
    :param next_analysis: With ``until_decided``, the seed count of the next interim analysis, if undecided.
    """

    comparison: Comparison
    seed_count: int
    required_count: int = FIRST_ANALYSIS
    next_analysis: int | None = None


@dataclass
class Task:
    """The variants that are scored on one task. They are compared with each other, and with no others.

    :param runs: For each variant, its rows of ``Study.runs``, indexed by seed.
    :param comparison_count: The number of comparisons with a baseline in the whole study.
    :param initial_returns: The returns of the first episodes of the runs that train on this task, which are random.
    """

    name: str
    runs: dict[str, pd.DataFrame]
    manifest: Manifest
    comparison_count: int
    initial_returns: list[float]

    @property
    def variants(self) -> list[str]:
        """The variants that have a run, in order."""
        return [name for name, runs in self.runs.items() if len(runs)]

    @property
    def shares_training_task(self) -> bool:
        """Whether the training returns of all variants are in the same units."""
        return len({self.manifest.variants[name].trained_on for name in self.runs}) == 1

    @property
    def has_eval_env(self) -> bool:
        """Whether a variant trains on another task than this, so that only greedy evaluations can be compared."""
        return any("eval_env" in self.manifest.variants[name].settings for name in self.runs)

    @cached_property
    def baseline(self) -> str:
        """The requested variant, or else the one that leaves the recipe unchanged, or else the first.

        A variant with a finished run is preferred to any without.
        """
        manifest, ignored_keys = self.manifest, {*TASK_SETTINGS, "collapse_below"}

        def get_priority(name: str) -> tuple[bool, ...]:
            variant, scores = manifest.variants[name], self.runs[name].score
            if variant.until_decided:  # Later runs must not change the choice.
                scores = scores[scores.index.isin(variant.seeds[:FIRST_ANALYSIS])]
            changed_keys = {
                key
                for key in {*variant.settings, *manifest.settings}
                if variant.settings.get(key) != manifest.settings.get(key)
            }
            is_requested = [manifest.baseline == alias for alias in manifest.list_aliases(name)]
            return scores.count() > 0, len(scores) > 0, *is_requested, not changed_keys, changed_keys <= ignored_keys

        return max(self.runs, key=get_priority)

    @cached_property
    def scores(self) -> np.ndarray:
        """The scores of all runs that finished."""
        return np.concatenate([runs.score.dropna() for runs in self.runs.values()])

    @cached_property
    def collapse_below(self) -> float:
        """The recipe's threshold, or else halfway from a random policy to the best variant's typical score.

        It is NaN if the best variant does not beat a random policy, since there is nothing to collapse from.
        """
        if (threshold := self.manifest.variants[self.baseline].settings.get("collapse_below")) is not None:
            return float(threshold)
        if not len(self.scores) or self.is_at_chance_level:
            return math.nan
        best_scores = self.runs[next(iter(self.ranking))].score
        typical_score = min(best_scores.mean(), best_scores.median())
        random_score = np.mean(self.initial_returns) if self.initial_returns else self.scores.min()
        return float(random_score + typical_score) / 2 if typical_score > random_score else math.nan

    @property
    def is_at_chance_level(self) -> bool:
        """Whether no run scores more than a random policy, as the first episodes or first evaluations measure it."""
        if not len(self.scores):
            return False
        if len(self.initial_returns) < 2:
            areas = np.concatenate([runs.area.dropna() for runs in self.runs.values()])
            return bool(np.allclose([*self.scores, *areas], self.scores[0]))
        episode_count = self.manifest.variants[self.baseline].settings["score_episodes"]
        standard_error = np.std(self.initial_returns) * math.sqrt(1 / episode_count + 1 / len(self.initial_returns))
        return bool(self.scores.max() <= np.mean(self.initial_returns) + 3 * standard_error)

    @cached_property
    def comparisons(self) -> dict[str, PairResult]:
        """Each other variant's scores against the baseline's."""
        names = [name for name in self.variants if name != self.baseline]
        return {name: self._compare_pair(name, self.baseline, "score", self.comparison_count) for name in names}

    @cached_property
    def speed(self) -> dict[str, PairResult]:
        """As ``comparisons``, for the area under the learning curve."""
        names = self.comparisons
        return {name: self._compare_pair(name, self.baseline, "area", self.comparison_count) for name in names}

    @cached_property
    def ranking(self) -> dict[str, str]:
        """The variants by descending mean score, with failures imputed, each "best", "tied" or "behind"."""
        if not self.variants:
            return {}
        imputed_scores = impute_failures(*(self.runs[name].score.to_numpy() for name in self.variants))
        means = dict(zip(self.variants, map(np.mean, imputed_scores), strict=True))
        best, *others = sorted(means, key=lambda name: (-means[name], name != self.baseline))
        # Every row gets the same test. A best variant other than the baseline was selected by these same scores, so
        # the correction is then for all k (k - 1) / 2 pairs, and not for the k - 1 planned ones.
        comparison_count = self.comparison_count * (1 if best == self.baseline else len(means) / 2)
        verdicts = {name: self._compare_pair(name, best, "score", comparison_count)[0].verdict for name in others}
        return {best: "best"} | {name: "behind" if verdicts[name] == "worse" else "tied" for name in others}

    @cached_property
    def required_seeds(self) -> dict[str, set[int]]:
        """The seeds that each variant should have now: all, or with ``until_decided`` those of its current analysis."""
        counts = dict.fromkeys(self.runs, FIRST_ANALYSIS)
        counts |= {name: result.required_count for name, result in self.comparisons.items()}
        counts[self.baseline] = max(counts.values())
        variants = {name: self.manifest.variants[name] for name in self.runs}
        return {
            name: set(variant.seeds[: counts[name]] if variant.until_decided else variant.seeds)
            for name, variant in variants.items()
        }

    def _compare_pair(self, name: str, other_name: str, column: str, comparison_count: float) -> PairResult:
        variants = self.manifest.variants[name], self.manifest.variants[other_name]
        samples = self.runs[name][column], self.runs[other_name][column]
        if not any(variant.until_decided for variant in variants):
            return PairResult(compare(*samples, comparison_count), min(map(len, samples)))

        # Runs finish in any order. A result is used only once those of all earlier seeds are stored.
        scores, other_scores = (
            sample[list(takewhile(sample.index.__contains__, variant.seeds))].tolist()
            for sample, variant in zip(samples, variants, strict=True)
        )
        schedule = get_interim_schedule(min(variant.moved_analysis or 0 for variant in variants))
        max_seed_count = min(len(variant.seeds) for variant in variants)
        comparison, required_count = compare_until_decided(
            scores, other_scores, max_seed_count, comparison_count, schedule
        )
        available_count = min(len(scores), len(other_scores), required_count)
        if comparison is None:  # Before the first analysis, the difference is shown and not tested.
            untested = compare(*samples, comparison_count / INTERIM_ANALYSES[FIRST_ANALYSIS])
            comparison = untested._replace(low=math.nan, high=math.nan, verdict="undecided")
            seed_count, next_analysis = min(map(len, samples)), min(schedule)
        else:
            seed_count = max(count for count in schedule if count <= available_count)
            next_analysis = next((count for count in schedule if count > seed_count), 0)
        if comparison.verdict != "undecided" or not next_analysis:
            return PairResult(comparison, seed_count, required_count)
        # A verdict can only come at an analysis.
        needed = next((count for count in schedule if count >= comparison.seeds_needed), comparison.seeds_needed)
        return PairResult(comparison._replace(seeds_needed=float(needed)), seed_count, required_count, next_analysis)
