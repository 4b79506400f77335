"""Add a plan to a stored study, and train the runs that are missing."""

import json
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from itertools import count, product
from pathlib import Path
from typing import Any

from ...callbacks.support.files import remove_temporary_files
from ..files import lock_directory
from ..recipe_json import describe_defaults, list_object_settings
from ..settings import Recipe
from ..signals import handle_stop_signals
from .jobs import Job, JobResult, Workers
from .manifest import (
    Manifest,
    Variant,
    check_reference_scores,
    format_task_name,
    get_task_settings,
    make_unique_name,
    read_manifest_with_runs,
)
from .planning import Plan, PlannedVariant
from .records import (
    get_model_directory,
    get_record_path,
    get_variant_directory,
    list_stored_seeds,
    read_record,
    write_model_files,
)
from .study import Study
from .verification import check_stored_runs, find_setting_changes, has_same_results


def run_plan(
    plan: Plan, directory: Path, workers: Workers, write_report: Callable[[Study], object] | None = None
) -> Study:
    """Store the plan's runs in ``directory``, and return the study.

    :param write_report: Called at the end, while the directory is still locked.
    """
    recipes = {name: workers.prepare_recipe(planned.recipe) for name, planned in plan.variants.items()}
    add_plan(_read_manifest(plan, directory), plan)  # A rejected request must not create the directory.
    with handle_stop_signals(), lock_directory(directory):
        manifest = _read_manifest(plan, directory)
        outdated = check_stored_runs(manifest, plan, directory, workers, recipes)
        _discard_variants(manifest, outdated, plan)
        add_plan(manifest, plan)
        _move_to_previous(directory, outdated)
        manifest.write(directory)
        for name in manifest.variants:
            remove_temporary_files(get_variant_directory(directory, name))
        # What until_decided requires next depends on the stored scores alone.
        while jobs := _list_missing_jobs(plan, directory, recipes):
            with closing(workers.run_jobs(jobs, f"Training {plan.base.settings['name']}")) as results:
                for result in results:
                    _store_result(result, manifest, directory)
        study = Study(directory)
        if write_report:
            write_report(study)
    return study


def add_plan(manifest: Manifest, plan: Plan) -> None:
    """Update ``manifest`` with the plan's variants, seeds and options."""
    request = plan.request
    # The device, the callback or a class's name may have changed, also for the variants that inherit it.
    for key in {*manifest.settings, *plan.base.settings}:
        old_value, new_value = manifest.settings.get(key), plan.base.settings.get(key)
        for entry in manifest.variants.values() if old_value != new_value else ():
            if entry.settings.get(key) == old_value:
                entry.settings.pop(key, None)
                entry.settings |= {key: new_value} if key in plan.base.settings else {}
    manifest.settings, manifest.object_settings = plan.base.settings, list_object_settings(plan.base.recipe)

    for name, planned in plan.variants.items():
        entry = manifest.variants.setdefault(name, Variant({}))
        entry.settings, entry.sources, entry.swept = planned.settings, planned.sources, entry.swept or planned.swept
        entry.defaults = describe_defaults(planned.recipe.algorithm)
        entry.base_env = entry.base_env or planned.base_env
        # Seeds that stopped early are an unbiased sample again only once all of them have been run.
        entry.until_decided = request.until_decided or (entry.until_decided and not {*entry.seeds} <= {*plan.seeds})
        entry.seeds = list(dict.fromkeys([*entry.seeds, *plan.seeds]))
    _assign_task_names(manifest, plan)
    manifest.merge_equivalent_tasks()

    tasks = {name: entry.task for name, entry in manifest.variants.items()}
    # A run may still show that a user's environment is another variant's task under observation wrappers.
    may_merge = len(tasks) > 1 and any(planned.code.keys() & {"env", "eval_env"} for planned in plan.variants.values())
    if request.until_decided and len({*tasks.values()}) == len(tasks) and not may_merge:
        raise ValueError(f"until_decided=True requires at least 2 variants with the same evaluation task, got {tasks}.")
    manifest.set_baseline(request.baseline)
    stored_references = {task: scores for task, scores in manifest.reference_scores.items() if task in tasks.values()}
    manifest.reference_scores = check_reference_scores(request.reference_scores or stored_references, {*tasks.values()})
    manifest.commands = list(dict.fromkeys([*manifest.commands, plan.command]))


def _assign_task_names(manifest: Manifest, plan: Plan) -> None:
    """Fill in ``task`` and ``trained_on``. Two tasks are the same if their settings and their code objects are."""
    entries: list[tuple[Manifest | Variant, PlannedVariant | None]] = [(manifest, plan.base)]
    entries += [(entry, plan.variants.get(name)) for name, entry in manifest.variants.items()]
    slots: list[tuple[Manifest | Variant, str, Any]] = []
    for (entry, planned), attribute in product(entries, ("task", "trained_on")):
        settings = get_task_settings(entry.settings, scored=attribute == "task")
        code_keys = ["eval_env"] if attribute == "task" and "eval_env" in entry.settings else ["env", "env_kwargs"]
        # A description does not tell two lambdas, two closures or two environment instances apart.
        if not re.search("<lambda>|<locals>|env_layers", json.dumps(settings)):
            code = None
        else:
            code = [planned.code.get(key) for key in code_keys] if planned else object()
        slots.append((entry, attribute, (settings, code)))
    known = [(identity, getattr(entry, attribute)) for entry, attribute, identity in slots if getattr(entry, attribute)]
    for entry, attribute, identity in slots:
        if not getattr(entry, attribute):
            name = next((name for other, name in known if other == identity), None)
            if name is None:
                name = make_unique_name(format_task_name(identity[0]), {name for _, name in known})
                known.append((identity, name))
            setattr(entry, attribute, name)


def _read_manifest(plan: Plan, directory: Path) -> Manifest:
    """Return the stored manifest. A variant without runs is emptied, or removed if the plan does not have it."""
    manifest = read_manifest_with_runs(directory) or Manifest(plan.base.settings)
    _discard_variants(manifest, [name for name in manifest.variants if not list_stored_seeds(directory, name)], plan)
    if changes := find_setting_changes(manifest.settings, plan.base):
        raise ValueError(
            f"The study in out={str(directory)!r} has other settings: {changes}. "
            "Pass the stored settings or another directory."
        )
    return manifest


def _discard_variants(manifest: Manifest, names: Iterable[str], plan: Plan) -> None:
    for name in names:
        if name in plan.variants:  # It keeps its position, on which the default baseline depends.
            manifest.variants[name] = Variant({})
        else:
            del manifest.variants[name]


def _move_to_previous(directory: Path, reasons: Mapping[str, str]) -> None:
    """Move the runs of these variants to a new directory under previous/, which opens as a study."""
    if not reasons:
        return
    destination = next(path for index in count(1) if not (path := directory / "previous" / str(index)).exists())
    manifest = Manifest.load(directory)
    manifest.variants = {name: entry for name, entry in manifest.variants.items() if name in reasons}
    manifest.write(destination)
    (destination / "runs").mkdir()
    for name, reason in reasons.items():
        source = get_variant_directory(directory, name)
        source.rename(destination / "runs" / source.name)
        print(f"Moved the stored runs of variant {name!r} to {destination}: {reason}.", file=sys.stderr)


def _list_missing_jobs(plan: Plan, directory: Path, recipes: Mapping[str, Recipe | bytes]) -> list[Job]:
    """List the jobs seed by seed, so that an interrupted study is balanced."""
    request = plan.request
    required_seeds = (
        Study(directory).required_seeds if request.until_decided else dict.fromkeys(recipes, frozenset(plan.seeds))
    )

    def is_missing(name: str, seed: int) -> bool:
        if not get_record_path(directory, name, seed).exists():
            return seed in required_seeds[name]
        lacks_model = request.save_models and not get_model_directory(directory, name, seed).exists()
        return lacks_model and read_record(directory, name, seed).status == "ok"

    return [
        Job(name, seed, recipes[name], request.save_models)
        for seed, name in product(plan.seeds, recipes)
        if is_missing(name, seed)
    ]


def _store_result(result: JobResult, manifest: Manifest, directory: Path) -> None:
    record, entry = result.record, manifest.variants[result.record.variant]
    location = directory, record.variant, record.seed
    model_directory = get_model_directory(*location)
    if get_record_path(*location).exists():  # The run was repeated only to get its model.
        if result.model_files and has_same_results(read_record(*location), record):
            write_model_files(model_directory, result.model_files)
        else:
            notice = (
                f"Variant {record.variant!r}, seed {record.seed} has no model: training it again gave other results."
            )
            write_model_files(model_directory, {"NO_MODEL.txt": notice.encode()})
            print(notice, file=sys.stderr)
        return
    if result.base_env and not entry.base_env:
        entry.base_env = result.base_env
        manifest.merge_equivalent_tasks()
        manifest.write(directory)
    if model_directory.exists():  # It belongs to a record that was deleted.
        shutil.rmtree(model_directory)
    if result.model_files:
        write_model_files(model_directory, result.model_files)
    record.settings = entry.settings
    record.write(directory)
