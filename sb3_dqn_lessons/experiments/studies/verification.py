"""Decide which stored runs may be pooled with those of a new request.

Whether an edit matters cannot be read from code. So a stored run is trained again, and the results are compared.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..recipe_json import JsonSettings, describe_differences
from ..settings import Recipe
from .jobs import Job, Workers
from .manifest import Manifest, Variant
from .planning import Plan, PlannedVariant
from .records import RunRecord, list_stored_seeds, read_record

MAX_RERUN_SECONDS = 300


def check_stored_runs(
    manifest: Manifest, plan: Plan, directory: Path, workers: Workers, recipes: Mapping[str, Recipe | bytes]
) -> dict[str, str]:
    """Return the variants whose stored runs must be replaced, with reasons. Raise unless the request allows that."""
    mode = plan.request.stored_runs

    def raise_unless_replaceable(reasons: dict[str, str], alternative: str) -> None:
        if mode == "retrain":
            return
        # A variant whose runs all failed has no score to lose, and the edit is probably the fix.
        lines = [
            f"Variant {name!r}: {reason}."
            for name, reason in reasons.items()
            if _read_best_record(directory, name).status == "ok"
        ]
        if lines:
            raise ValueError(
                f"The runs stored in out={str(directory)!r} do not match this request. {' '.join(lines)} Pass "
                f'stored_runs="retrain" to move those runs to previous/ and train new ones, or {alternative}.'
            )

    stored = {name: entry for name, entry in manifest.variants.items() if entry.seeds}
    changed = {
        name: changes
        for name, planned in plan.variants.items()
        if name in stored and (changes := find_setting_changes(stored[name].settings, planned))
    }
    raise_unless_replaceable(changed, "give the variant another name")
    if mode == "reuse":
        return changed
    remaining = replace(manifest, variants={name: entry for name, entry in stored.items() if name not in changed})
    edited = _find_outdated_variants(remaining, plan, directory, workers, recipes)
    raise_unless_replaceable(edited, 'stored_runs="reuse" to keep them without this check')
    return changed | edited


def find_setting_changes(stored: JsonSettings, planned: PlannedVariant) -> str:
    """Describe how ``planned`` differs from the stored settings, apart from the names of the user's own code."""
    unchanged = {
        name: stored[name]
        for name, code in planned.code.items()
        if name in stored
        and _matches_description(
            stored[name], planned.settings.get(name), {getattr(item, "__qualname__", None) for item in code}
        )
    }
    return describe_differences(stored, planned.settings | unchanged)


def has_same_results(first: RunRecord, second: RunRecord) -> bool:
    """Return whether two runs have the same status, returns, score and final Q-values."""
    first_values, second_values = (
        np.array([*record.returns, record.score, *(record.start_q or [])], float) for record in (first, second)
    )
    first_values[np.isinf(first_values)] = second_values[np.isinf(second_values)] = np.nan  # As JSON stores them.
    return (
        first.status == second.status
        and first_values.shape == second_values.shape
        and np.allclose(first_values, second_values, rtol=1e-6, atol=0, equal_nan=True)
    )


def _read_best_record(directory: Path, variant: str) -> RunRecord:
    """Return the variant's highest-scoring stored run, or its first if all of them failed."""
    records = (read_record(directory, variant, seed) for seed in list_stored_seeds(directory, variant))
    return max(records, key=lambda record: -np.inf if record.score is None else record.score)


def _find_outdated_variants(
    manifest: Manifest, plan: Plan, directory: Path, workers: Workers, recipes: Mapping[str, Recipe | bytes]
) -> dict[str, str]:
    """Return the variants whose stored runs the current code may not reproduce, each with the reason.

    :param manifest: Its variants must all have stored runs.
    :param recipes: Those of ``plan``, prepared for ``workers``.
    """
    checkable = {name: planned for name, planned in plan.variants.items() if name in manifest.variants}
    recipes = dict(recipes)
    unchanged = (
        name
        for name, entry in manifest.variants.items()
        if entry.settings == manifest.settings and entry.trained_on == manifest.trained_on
    )
    if plan.base.code and (base_name := next(unchanged, None)) is not None and base_name not in plan.variants:
        checkable[base_name], recipes[base_name] = plan.base, workers.prepare_recipe(plan.base.recipe)
    checkable = {
        name: planned
        for name, planned in checkable.items()
        if planned.code or manifest.variants[name].sources not in ({}, planned.sources)
    }

    records = {name: _read_best_record(directory, name) for name in checkable}
    outdated, inconclusive = _compare_reruns(records, workers, recipes)
    for name, reason in inconclusive.items():
        entry, planned = manifest.variants[name], checkable[name]
        if planned.code.keys() <= {"callback"} and entry.settings.get("callback") != planned.settings.get("callback"):
            continue  # A study accepts another callback, unless a rerun shows that it changes the results.
        change = describe_differences(entry.settings, planned.settings) or _find_source_change(entry, planned, plan)
        if change:
            outdated[name] = f"{reason}, and {change}"
    return outdated | _check_omitted_variants(manifest, plan, checkable, outdated)


def _check_omitted_variants(
    manifest: Manifest, plan: Plan, checked: Mapping[str, PlannedVariant], outdated: Collection[str]
) -> dict[str, str]:
    """Check each stored variant that the request cannot train, by the code that it shares with the request."""
    requested_code = _list_code(manifest.settings, plan.base)
    for planned in plan.variants.values():
        requested_code |= _list_code(planned.settings, planned)
    suspect_code: set[tuple[str, str]] = set()
    for name, planned in checked.items():
        code = _list_code(manifest.variants[name].settings, planned)
        if name in outdated:
            suspect_code |= code
        else:
            requested_code -= code

    reasons = {}
    for name, entry in manifest.variants.items():
        unverified = requested_code & {(key, json.dumps(value)) for key, value in entry.settings.items()}
        if not unverified or name in checked or name in plan.variants:
            continue
        is_suspect = not unverified.isdisjoint(suspect_code)
        if change := "that code may have changed" if is_suspect else _find_source_change(entry, plan.base, plan):
            reasons[name] = f"it shares its {min(unverified)[0]} with this request but is not in variants, and {change}"
    return reasons


def _compare_reruns(
    records: Mapping[str, RunRecord], workers: Workers, recipes: Mapping[str, Recipe | bytes]
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the variants whose rerun disagrees, and those whose rerun is inconclusive, each with the reason."""

    def run_again(names: list[str]) -> dict[str, RunRecord]:
        jobs = [Job(name, records[name].seed, recipes[name]) for name in names]
        results = workers.run_jobs(jobs, "Verifying stored results")
        return {result.record.variant: result.record for result in results}

    inconclusive = {
        name: f"a rerun would take over {MAX_RERUN_SECONDS} seconds"
        for name, record in records.items()
        if (record.seconds or 0) > MAX_RERUN_SECONDS
    }
    first_reruns = run_again([name for name in records if name not in inconclusive])
    disagreeing = {name: new for name, new in first_reruns.items() if not has_same_results(records[name], new)}
    for name, new in disagreeing.items():
        old = records[name]
        same_platform = (old.hardware, old.engine, old.versions) == (new.hardware, new.engine, new.versions)
        if old.status == new.status == "ok" and not same_platform:
            inconclusive[name] = f"seed {old.seed} gives other results with the current hardware and library versions"
    outdated = {}
    for name, second in run_again([name for name in disagreeing if name not in inconclusive]).items():
        old, new = records[name], disagreeing[name]
        if has_same_results(new, second):
            outcome = new.cause or f"score {new.score:g}, stored {np.nan if old.score is None else old.score:g}"
            outdated[name] = f"seed {old.seed} now gives other returns or Q-values ({outcome})"
        else:
            inconclusive[name] = f"two reruns of seed {old.seed} differ from each other"
    return outdated, inconclusive


def _find_source_change(entry: Variant, planned: PlannedVariant, plan: Plan) -> str:
    """Describe why the source of ``planned`` may differ from that of the stored runs; an empty string if it cannot."""
    module_names = {item.__module__ for items in planned.code.values() for item in items}
    if not entry.sources or not all(map(entry.sources.get, module_names & planned.sources.keys())):
        return "no digest of its source files is stored"
    current = plan.module_digests | planned.sources
    changed = [name for name, digest in entry.sources.items() if digest is None or current.get(name, digest) != digest]
    return f"the source of {', '.join(changed)} has changed" if changed else ""


def _list_code(settings: JsonSettings, planned: PlannedVariant) -> set[tuple[str, str]]:
    """Return the name and the description of each of ``settings`` in which ``planned`` has user code."""
    return {(name, json.dumps(settings[name])) for name in planned.code if name in settings}


def _matches_description(stored: Any, current: Any, code_names: set[str | None]) -> bool:
    """Compare two descriptions. Where ``current`` has one of ``code_names``, ``stored`` may have any name."""
    if isinstance(current, dict) and isinstance(stored, dict) and stored.keys() == current.keys():
        return all(_matches_description(stored[key], current[key], code_names) for key in current)
    if isinstance(current, list) and isinstance(stored, list) and len(stored) == len(current):
        return all(_matches_description(old, new, code_names) for old, new in zip(stored, current, strict=True))
    return stored == current or (isinstance(stored, str) and isinstance(current, str) and current in code_names)
