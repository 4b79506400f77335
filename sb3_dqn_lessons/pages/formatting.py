"""Format a study's numbers, names and settings as text, for the terminal, the report and notebooks."""

import math

from ..experiments.recipe_json import JsonSettings, format_description
from ..experiments.statistics import MAX_SEEDS_NEEDED
from ..experiments.studies.study import Study
from .run_summary import describe_score, format_number

MAX_NAMES_PER_SENTENCE = 4


def format_interval(low: float, high: float, signed: bool = False) -> str:
    """Format an interval, or return "none" if its bounds are NaN."""
    return "none" if math.isnan(low) else f"{format_number(low, signed)} to {format_number(high, signed)}"


def format_count(count: float) -> str:
    """Format an integer, or return a dash for NaN."""
    return "-" if math.isnan(count) else f"{count:,.0f}"


def format_quantity(count: int, noun: str) -> str:
    """Format a count with its noun in the singular or the plural."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_seeds_needed(seed_count: float) -> str:
    return f"over {MAX_SEEDS_NEEDED:,}" if seed_count == MAX_SEEDS_NEEDED else f"about {format_count(seed_count)}"


def join_names(names: list[str]) -> str:
    """Join names with commas and a final "and". Names that contain commas, as in a sweep, get semicolons."""
    separator = "; " if any("," in name for name in names) else ", "
    return " and ".join(filter(None, [separator.join(names[:-1]), *names[-1:]]))


def summarize_names(names: list[str]) -> str:
    """Join a few variants' names, or return their count if there are more. The tables list them all."""
    return join_names(names) if len(names) <= MAX_NAMES_PER_SENTENCE else f"{len(names)} variants"


def get_full_label(study: Study, name: str) -> str:
    """Return a variant's label, followed by its task if the study has several."""
    return study.labels[name] + (f" on {study.manifest.variants[name].task}" if len(study.tasks) > 1 else "")


def get_arm_labels(study: Study) -> dict[str, str]:
    """Return the label of each row of ``study.aggregate``, by descending interquartile mean."""
    labels = {arm: study.labels[name] for name, arm in study.arms.items()}
    return {arm: labels[arm] for arm in study.aggregate.iqm.sort_values(ascending=False, kind="stable").index}


def get_changed_settings(study: Study) -> dict[str, JsonSettings]:
    """Return the settings in which each variant differs from the recipe, except those that its algorithm lacks."""
    base, changed = study.manifest.settings, {}
    for name, settings in study.variants.items():
        keys = settings if settings.get("algorithm") != base.get("algorithm") else base | settings
        changed[name] = {
            key: settings.get(key) for key in keys if settings.get(key) != base.get(key) and key != "collapse_below"
        }
    return changed


def describe_study(study: Study) -> list[str]:
    """Return sentences on what was trained and varied, with what budget, and how a run is scored."""
    variants = study.manifest.variants.values()
    changed_keys = dict.fromkeys(key for changed in get_changed_settings(study).values() for key in changed)
    all_settings = [variant.defaults | variant.settings for variant in variants]
    varied = [
        key for key in changed_keys if len({format_description(settings.get(key)) for settings in all_settings}) > 1
    ]
    varied += [key for variant in variants for key in variant.labels if key.partition(".")[0] not in varied]
    budgets = [
        f"{variant.settings[key]:,} {unit}"
        for variant in variants
        for key, unit in (("total_timesteps", "steps"), ("total_episodes", "episodes"))
        if key in variant.settings
    ]
    seeds = format_quantity(max(len(variant.seeds) for variant in variants), "seed")
    limit = "until decided, on at most" if any(variant.until_decided for variant in variants) else "on"
    meanings = dict.fromkeys(describe_score(variant.settings) for variant in variants)
    variant_count = format_quantity(len(set(study.arms.values())), "variant")
    task_count = f" on {len(study.tasks)} tasks" if len(study.tasks) > 1 else ""
    return [
        f"Algorithm: {join_names([*dict.fromkeys(study.algorithms.values())])}.",
        f"Varied: {join_names([*dict.fromkeys(varied)]) or 'nothing'}, in {variant_count}{task_count}.",
        f"Budget: {' or '.join(dict.fromkeys(budgets))} a run, {limit} {seeds}; "
        f"{format_quantity(len(study.runs), 'run')} in all.",
        f"Score: {', or '.join(meanings)}.",
    ]


def describe_normalization(study: Study) -> str:
    """Return sentences on how ``study.aggregate`` normalises scores, and on what it leaves out."""
    ranges = [f"{format_interval(*scores)} on {task}" for task, scores in study.reference_scores.items()]
    source = (
        "the given reference scores"
        if study.manifest.reference_scores
        else "the lowest and highest score of any run in this study"
    )
    sentences = [f"Scores are normalised so that {source} become 0 and 1: {'; '.join(ranges)}."]
    if study.runs.score.isna().any():
        sentences.append("A failed run counts as 0, or as its task's lowest normalised score if that is lower.")
    if omitted := [task for task in study.tasks if task not in study.reference_scores]:
        sentences.append(f"Left out, having no two different scores to normalise by: {join_names(omitted)}.")
    if len(study.aggregate) < len(set(study.arms.values())):
        sentences.append("A variant that has not run on every task is left out.")
    return " ".join(sentences)
