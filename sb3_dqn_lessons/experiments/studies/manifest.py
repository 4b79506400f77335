"""study.json: the variants of a study, with their settings, seeds and tasks."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from ...agent.checks import check_name
from ..files import FORMAT, read_json, write_json
from ..migrations import StoredRecipe, migrate_settings
from ..recipe_json import JsonSettings, format_description
from .records import list_stored_seeds
from .user_code import SourceDigests

MANIFEST = "study.json"

type ReferenceScores = Mapping[str, Sequence[float]]  # By task, the scores that are normalised to 0 and to 1.

# The settings that select the task that is trained on or scored. Scores of different tasks are in different units.
TASK_SETTINGS = "env", "env_kwargs", "max_episode_steps", "eval_env"


@dataclass
class Variant:
    """A variant as stored.

    :param swept: In a sweep, the ``variant`` that it started from, the ``values`` it was given, and their ``labels``.
    :param seeds: In the order in which they were added.
    :param until_decided: Whether ``seeds`` is only an upper limit.
    :param defaults: Those of its algorithm, which may not be importable when the study is read.
    :param task: The name of the task that scores it.
    :param trained_on: The name of the task that it trains on.
    :param moved_analysis: The seed count at which a study of format 2 made an unscheduled interim analysis, which
        replaces the next scheduled one.
    :param sources: The digests of its source files. Formats 1 and 2 have none.
    :param base_env: The result of :func:`hash_base_env` for the environment that scores it.
    """

    settings: JsonSettings
    swept: dict[str, Any] | None = None
    seeds: list[int] = field(default_factory=list)
    until_decided: bool = False
    defaults: JsonSettings = field(default_factory=dict)
    task: str = ""
    trained_on: str = ""
    moved_analysis: int | None = None
    sources: SourceDigests = field(default_factory=dict)
    base_env: str | None = None

    @property
    def labels(self) -> dict[str, str]:
        """The label of each swept value. Format 1 stores only the values."""
        swept = self.swept or {"values": {}}
        return swept.get("labels") or {key: str(value) for key, value in swept["values"].items()}


def format_sweep_name(variant: str, labels: dict[str, str]) -> str:
    """Return the name of a variant with these swept values."""
    parts = [f"{key}={label}" for key, label in labels.items()]
    return ", ".join(parts if parts and variant == "full" else [variant, *parts])


@dataclass
class Manifest:
    """The content of study.json.

    :param settings: Those of the base recipe, before any variant; ``task`` and ``trained_on`` name its tasks.
    :param object_settings: As in :class:`.migrations.StoredRecipe`, and so is ``initial_format``.
    :param baseline: The baseline that was requested, if any.
    :param reference_scores: For each task, the scores that are normalised to 0 and 1.
    """

    settings: JsonSettings
    object_settings: list[str] = field(default_factory=list)
    initial_format: int = FORMAT
    task: str = ""
    trained_on: str = ""
    variants: dict[str, Variant] = field(default_factory=dict)
    commands: list[str] = field(default_factory=list)
    baseline: str | None = None
    reference_scores: dict[str, list[float]] = field(default_factory=dict)

    @classmethod
    def load(cls, directory: Path) -> Manifest:
        """Read the study.json in ``directory``, of any format."""
        content = read_json(directory / MANIFEST, "settings", "variants", "commands")
        try:
            if content["format"] < 3:
                _migrate_manifest(content)
            del content["format"]
            content["variants"] = {name: Variant(**entry) for name, entry in content["variants"].items()}
            return cls(**content)
        except (TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"{directory / MANIFEST} is corrupt ({error!r}). Restore it from a backup.") from error

    def write(self, directory: Path) -> None:
        write_json(directory / MANIFEST, asdict(self))

    def merge_equivalent_tasks(self) -> None:
        """Give tasks that differ only in their observation wrappers the name of the first of them."""
        first_variants: dict[str, Variant] = {}
        for variant in self.variants.values():
            if variant.base_env is None:
                continue
            old_name, new_name = variant.task, first_variants.setdefault(variant.base_env, variant).task
            entries: list[Manifest | Variant] = [self, *self.variants.values()]
            for entry in entries if old_name != new_name else ():
                entry.task = new_name if entry.task == old_name else entry.task
                entry.trained_on = new_name if entry.trained_on == old_name else entry.trained_on
                self.reference_scores.pop(old_name, None)

    def get_arm_name(self, name: str) -> str:
        """Return the variant's name without the swept values that only select its task."""
        variant = self.variants[name]
        if not variant.swept:
            return name
        labels = {key: label for key, label in variant.labels.items() if key.partition(".")[0] not in TASK_SETTINGS}
        return format_sweep_name(variant.swept["variant"], labels)

    def list_aliases(self, name: str) -> list[str]:
        """Return the names by which ``baseline`` may refer to the variant, from the most specific to the least."""
        return [name, self.get_arm_name(name), (self.variants[name].swept or {}).get("variant", name)]

    def set_baseline(self, baseline: str | None) -> None:
        """Make ``baseline`` the study's, unless it is None."""
        if baseline is not None:
            check_name("baseline", baseline, {alias for name in self.variants for alias in self.list_aliases(name)})
            self.baseline = baseline


def _migrate_manifest(content: dict[str, Any]) -> None:
    """Convert the content of a study.json of format 1 or 2 to format 3, in place."""
    variants = content["variants"].values()
    stops_early = any(variant.get("until_decided") for variant in variants)
    for variant in variants:
        variant.pop("fingerprints", None)
        variant["moved_analysis"] = len(variant["seeds"]) if stops_early else None
        for key, scored in ("task", True), ("trained_on", False):
            task_settings = get_task_settings(variant["settings"], scored)
            variant.setdefault(key, format_task_name(task_settings))
            if task_settings == get_task_settings(content["settings"], scored):
                content.setdefault(key, variant[key])
        variant["settings"] = migrate_settings(variant["settings"], content["format"])
    content |= asdict(StoredRecipe.from_record(content))
    for key in "fingerprints", "tasks":
        content.pop(key, None)


def check_reference_scores(reference_scores: ReferenceScores, task_names: Collection[str]) -> dict[str, list[float]]:
    """Return ``reference_scores`` in JSON's types. Unless it is empty, it must cover ``task_names``.

    An id such as "CartPole-v1" stands for the task "CartPole-v1 (200 steps)" if no other task has that id.
    """
    if not isinstance(reference_scores, Mapping):
        raise TypeError(f"reference_scores must be a dict from task names to (low, high), got {reference_scores!r}.")
    checked = {}
    for task_name, pair in reference_scores.items():
        try:
            low, high = (float(score) for score in np.ravel(pair))
        except TypeError, ValueError:
            low = high = math.nan
        if not -math.inf < low < high < math.inf:
            raise ValueError(
                f"reference_scores[{task_name!r}] must be two finite scores (low, high) with low < high, got {pair!r}."
            )
        checked[str(task_name)] = [low, high]
    env_ids = {task_name: task_name.partition(" (")[0] for task_name in task_names}
    for task_name, env_id in env_ids.items():
        if task_name not in checked and env_id in checked and [*env_ids.values()].count(env_id) == 1:
            checked[task_name] = checked.pop(env_id)
    if checked and (missing := sorted(set(task_names) - checked.keys())):
        raise ValueError(f"reference_scores lacks the tasks {missing}, got {list(checked)}.")
    return checked


def get_task_settings(settings: JsonSettings, scored: bool) -> JsonSettings:
    """Return the settings of the task that a variant is scored on, or else of the one that it trains on."""
    if scored and "eval_env" in settings:
        settings = {"env": settings["eval_env"], "atari": settings.get("atari")}
    return {name: settings[name] for name in ("env", "env_kwargs", "max_episode_steps", "atari") if settings.get(name)}


def format_task_name(task_settings: JsonSettings) -> str:
    """Return what reports call a task."""
    details = [f"{key}={format_description(value)}" for key, value in task_settings.get("env_kwargs", {}).items()]
    details += [f"{task_settings['max_episode_steps']} steps"] if "max_episode_steps" in task_settings else []
    return format_description(task_settings["env"]) + (f" ({', '.join(details)})" if details else "")


def make_unique_name(name: str, used_names: Collection[str]) -> str:
    """Return ``name``, with a number after it if it is in ``used_names``."""
    return next(candidate for n in count(1) if (candidate := name if n == 1 else f"{name} #{n}") not in used_names)


def read_manifest_with_runs(directory: Path) -> Manifest | None:
    """Return the stored manifest if the study has a stored run. Without one, its settings constrain nothing."""
    if not (directory / MANIFEST).exists():
        if (directory / "run.json").exists():
            raise FileExistsError(f"out={str(directory)!r} contains a single run. Pass another directory for a study.")
        if any(directory.glob("runs/*/seed-*.json")):
            raise ValueError(
                f"out={str(directory)!r} contains runs but no {MANIFEST}, so their settings are unknown. "
                "Pass another directory."
            )
        return None
    manifest = Manifest.load(directory)
    return manifest if any(list_stored_seeds(directory, name) for name in manifest.variants) else None
