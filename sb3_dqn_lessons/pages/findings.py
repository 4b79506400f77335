"""A study's results as sentences."""

import math
from collections.abc import Iterable, Iterator

import pandas as pd

from ..experiments.statistics import MIN_SEEDS_TO_COMPARE
from ..experiments.studies.comparisons import Task
from ..experiments.studies.study import Study
from .formatting import (
    MAX_NAMES_PER_SENTENCE,
    format_interval,
    format_quantity,
    format_seeds_needed,
    get_arm_labels,
    get_full_label,
    join_names,
    summarize_names,
)
from .run_summary import describe_score, format_number


def list_findings(study: Study) -> list[str]:
    """Return the study's results: warnings, then the result across tasks, then each task's, then caveats.

    The first is the report's headline.
    """
    if study.runs.empty:
        return ["No run has finished yet. Repeat the study's command to train them."]
    if study.runs.score.isna().all():
        headline = f"Every run failed, so there is no score. The first cause: {study.runs.cause.iloc[0]}"
        return [headline, *_describe_failures(study), *_describe_schedule(study)]
    sentences = [*_describe_warnings(study), *_describe_aggregate(study)]
    for task in study.tasks.values():
        prefix = f"On {task.name}: " if len(study.tasks) > 1 else ""
        sentences += [prefix + sentence for sentence in (*_describe_task(study, task), *_describe_faults(study, task))]
    if study.runs.score.isna().any():
        sentences.append("A failed run has no score, and counts against its variant in the verdicts and the ranking.")
    return [*sentences, *_describe_failures(study), *_describe_caveats(study), *_describe_schedule(study)]


def _describe_warnings(study: Study) -> Iterator[str]:
    finished = study.runs[study.runs.status == "ok"].groupby("variant", sort=False)
    if untrained := [get_full_label(study, str(name)) for name, runs in finished if not runs.updates.any()]:
        subject = "No run" if len(untrained) == finished.ngroups else f"No run of {summarize_names(untrained)}"
        yield f"{subject} made an update, so these are the scores of untrained networks. Raise the budget."
    for task in study.tasks.values():
        if task.is_at_chance_level:
            yield (
                f"No run on {task.name} ends clearly better than it began. "
                "Raise the budget, or make the task easier, before you compare the variants."
            )


def _describe_aggregate(study: Study) -> Iterator[str]:
    if len(study.reference_scores) < 2 or study.aggregate.empty:
        return
    results = []
    for arm, label in list(get_arm_labels(study).items())[:MAX_NAMES_PER_SENTENCE]:
        iqm, low, high = (study.aggregate[column][arm] for column in ("iqm", "low", "high"))
        interval = "no interval" if math.isnan(low) else f"95% interval {low:.2f} to {high:.2f}"
        results.append(f"{iqm:.2f} for {label} ({interval})")
    rest = ", and no higher for the others" if len(study.aggregate) > len(results) else ""
    yield (
        f"Across {len(study.reference_scores)} tasks, the interquartile mean of the normalised scores is "
        f"{join_names(results)}{rest}."
    )


def _describe_task(study: Study, task: Task) -> Iterator[str]:
    if not len(task.scores):
        yield from ["every run failed."] if task.variants else []
        return
    baseline = study.labels[task.baseline]
    if len(task.ranking) > 1:
        yield _describe_ranking(study, task)
    if finished_count := task.runs[task.baseline].score.count():
        mean, low, high = (study.summary[column][task.baseline] for column in ("mean", "low", "high"))
        interval = "" if math.isnan(low) else f" (95% interval {format_interval(low, high)})"
        seeds = format_quantity(finished_count, "seed")
        yield f"{baseline} scores {format_number(mean)} on average over {seeds}{interval}."
    if len(task.comparisons) <= MAX_NAMES_PER_SENTENCE:
        yield from (_describe_comparison(study, task, name) for name in task.comparisons)
    else:
        for verdict, phrase in ("better", "Better than"), ("worse", "Worse than"), ("undecided", "Undecided against"):
            if names := [name for name, result in task.comparisons.items() if result.comparison.verdict == verdict]:
                yield f"{phrase} the baseline, {baseline}: {_summarize_labels(study, names)}."
    for verdict, adverb in ("better", "faster"), ("worse", "more slowly"):
        # Where runs failed, the verdict on the area is one on the failures, and says nothing about speed.
        if names := [
            name
            for name, result in task.speed.items()
            if result.comparison.verdict == verdict and not _has_failures(task, name, task.baseline)
        ]:
            subject = _summarize_labels(study, names) + (" learns" if len(names) == 1 else " learn")
            yield f"By the area under the learning curve, {subject} {adverb} than {baseline}."


def _describe_ranking(study: Study, task: Task) -> str:
    best, *others = task.ranking
    means = study.summary["mean"][list(task.ranking)]
    label, mean, highest = study.labels[best], format_number(means[best]), str(means.idxmax())
    if means.count() == 1:
        return f"{label} is the only variant with a finished run. Its mean score is {mean}."
    if highest != best:
        sentence = (
            f"{label} ranks first, with a mean score of {mean}, because failed runs count. {study.labels[highest]} "
            f"averages {format_number(means[highest])} where it finished, but {_format_failures(task, highest)}."
        )
    elif equal := [name for name in others if means[name] == means[best]]:
        sentence = f"{_summarize_labels(study, [best, *equal])} share the highest mean score, {mean}."
    elif _has_failures(task, best):
        sentence = f"{label} has the highest mean score, {mean} where it finished, but {_format_failures(task, best)}."
    else:
        sentence = f"{label} has the highest mean score, {mean}."
    subject = label if highest != best or (means == means[best]).sum() > 1 else "it"
    tied = [name for name in others if task.ranking[name] == "tied"]
    if not tied:
        return f"{sentence} The test puts {subject} ahead of every other variant."
    if task.baseline in tied and task.comparisons[best].comparison.verdict == "better":
        return (
            f"{sentence} Although {subject} beats the baseline, the stricter test among all pairs of variants leaves "
            f"its lead over {_summarize_labels(study, tied)} undecided."
        )
    return f"{sentence} Whether {subject} is ahead of {_summarize_labels(study, tied)} is undecided."


def _describe_comparison(study: Study, task: Task, name: str) -> str:
    comparison, seed_count, _, next_analysis = task.comparisons[name]
    label, baseline = study.labels[name], study.labels[task.baseline]
    has_failures = _has_failures(task, name, task.baseline)
    difference = format_number(comparison.difference, True) + (" on the runs that finished" if has_failures else "")
    if study.manifest.variants[name].until_decided and seed_count < len(task.runs[task.baseline]):
        difference += f" over the first {format_quantity(seed_count, 'seed')}"
    if not math.isnan(comparison.low):
        difference += f" (interval {format_interval(comparison.low, comparison.high, True)})"
    if math.isnan(comparison.difference):
        difference = "one of them has no finished run to compare"
    if comparison.verdict != "undecided":
        return (
            f"{label} is {comparison.verdict} than {baseline}{', counting failed runs' if has_failures else ''}: "
            f"{difference}. Run against run, it wins {comparison.p_improvement:.0%} of the time."
        )
    advice = ""
    if seed_count < MIN_SEEDS_TO_COMPARE:
        advice = f" A verdict needs at least {next_analysis or MIN_SEEDS_TO_COMPARE} seeds."
    elif not math.isnan(comparison.seeds_needed):
        seeds = format_seeds_needed(comparison.seeds_needed)
        advice = f" If more seeds look like these, {seeds} seeds each would decide it."
    return f"{label} against {baseline} is undecided: {difference}.{advice}"


def _describe_faults(study: Study, task: Task) -> Iterator[str]:
    """Name the variants in which at least half of the runs have runaway values, or forget."""
    rows = study.diagnosis[study.diagnosis.index.isin(task.variants)]
    if cases := [
        f"{study.labels[str(name)]} ({row.runs_away:.0f} of {row.runs:.0f} runs; as far as "
        f"{format_number(_get_extreme_value(study, str(name)))}, against bounds of "
        f"{format_interval(row.floor, row.ceiling)})"
        for name, row in rows[2 * rows.runs_away >= rows.runs].iterrows()
    ]:
        yield f"Values run away in {summarize_names(cases)}."
    if cases := [
        f"{study.labels[str(name)]} ({row.forgets:.0f} of {row.runs:.0f} runs; its error on old experience is "
        f"typically {row.forgetting:.1f} times that on the newest)"
        for name, row in rows[2 * rows.forgets >= rows.runs].iterrows()
    ]:
        yield f"The network forgets in {summarize_names(cases)}."


def _describe_failures(study: Study) -> Iterator[str]:
    failed = list(study.runs[study.runs.status != "ok"].groupby("variant", sort=False))
    for name, runs in failed[:MAX_NAMES_PER_SENTENCE]:
        total, label = format_quantity(len(study.curves[str(name)]), "run"), get_full_label(study, str(name))
        yield f"{len(runs)} of {total} of {label} failed. The first cause: {runs.cause.iloc[0]}"
    if len(failed) > MAX_NAMES_PER_SENTENCE:
        yield f"Runs of {format_quantity(len(failed) - MAX_NAMES_PER_SENTENCE, 'other variant')} failed too."


def _describe_caveats(study: Study) -> Iterator[str]:
    budgets = pd.Series({name: settings.get("total_timesteps", math.inf) for name, settings in study.variants.items()})
    over_budget = study.summary.index[study.summary.steps > 1.1 * budgets[study.summary.index]]
    if labels := [get_full_label(study, name) for name in over_budget]:
        yield f"{summarize_names(labels)} went over 10% beyond the budget, because SB3 finishes its current rollout."
    requested, tasks = study.manifest.baseline, study.tasks.values()
    if requested is not None and not any(requested in study.manifest.list_aliases(task.baseline) for task in tasks):
        yield f"{requested} cannot be the baseline, because none of its runs finished."
    if len(tasks) > 1:
        yield (
            f"The {len(tasks)} tasks may score in different units, so each verdict is within one task. "
            "To score variants that train differently on one task, give it as eval_env."
        )
    if any(len({describe_score(study.variants[name]) for name in task.runs}) > 1 for task in tasks):
        yield "The variants are not all scored in the same way, which may account for a part of their differences."
    if libraries := [library for library, versions in study.versions.items() if len(versions) > 1]:
        yield f"The runs did not all use the same version of {', '.join(libraries)}."


def _describe_schedule(study: Study) -> Iterator[str]:
    variants = study.manifest.variants
    results = [
        result
        for task in study.tasks.values()
        for name, result in task.comparisons.items()
        if variants[name].until_decided
    ]
    if any(result.comparison.verdict != "undecided" for result in results):
        yield "A comparison stops as soon as it is decided, which tends to overstate its difference."
    if study.missing:
        yield f"{format_quantity(study.missing, 'run')} still to do. Repeat the study's command to train them."
    elif next_analyses := [result.next_analysis for result in results if result.next_analysis]:
        yield f"The next interim analysis is at {min(next_analyses):,} seeds. Raise seeds to that or more to continue."


def _summarize_labels(study: Study, names: Iterable[str]) -> str:
    return summarize_names([study.labels[name] for name in names])


def _format_failures(task: Task, name: str) -> str:
    return f"failed on {task.runs[name].score.isna().sum()} of {len(task.runs[name])} seeds"


def _has_failures(task: Task, *names: str) -> bool:
    return any(task.runs[name].score.isna().any() for name in names)


def _get_extreme_value(study: Study, name: str) -> float:
    """Return the peak value of the largest magnitude among the variant's runs that ran away."""
    diagnoses = [run.diagnosis for run in study.curves[name].values()]
    return max((diagnosis.peak_value for diagnosis in diagnoses if diagnosis and diagnosis.runs_away), key=abs)
