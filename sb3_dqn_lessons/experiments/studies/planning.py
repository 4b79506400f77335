"""Validate a request, and list the variants and seeds that it asks for."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, get_args

from ...agent.checks import check_name
from ...agent.dqn import LessonDQN
from ...agent.settings import check_settings, normalize_settings
from ...callbacks.support.checks import check_integer
from ...callbacks.support.eval_envs import EvalEnvs
from ...callbacks.support.isolation import fork_rng
from ..environments import Environments
from ..migrations import StoredRecipe, strip_code_hashes
from ..models import build_model, check_seed
from ..recipe_json import JsonSettings, describe_recipe, describe_value, format_description, format_value, hash_base_env
from ..recipes import RecipeLike, VariantLike, get_named_variant, get_recipe
from ..settings import Recipe
from ..shell_commands import format_command
from .manifest import Manifest, format_sweep_name, make_unique_name, read_manifest_with_runs
from .user_code import SourceDigests, find_user_code, hash_sources, hash_user_modules, list_env_specs

MAX_RUNS = 100_000
ABLATIONS = "full", "no-target", "no-replay", "neither"
# The environments of these packages are cheap to build, and building one has no side effects.
_BUILT_IN_ENTRY_POINT = re.compile(r"(<class ')?(gymnasium|ale_py|sb3_dqn_lessons)\.")

type Variants = Iterable[str] | Mapping[str, VariantLike]
type StoredRuns = Literal["verify", "retrain", "reuse"]


@dataclass
class Request:
    """The arguments of :func:`run_study` that say what to run and what to store."""

    recipe: RecipeLike
    variants: Variants | None
    seeds: int | Iterable[int]
    vary: Mapping[str, Iterable[Any]] = field(default_factory=dict)
    overrides: dict[str, Any] = field(default_factory=dict)
    until_decided: bool = False
    baseline: str | None = None
    stored_runs: StoredRuns = "verify"
    save_models: bool = False
    reference_scores: Mapping[str, Sequence[float]] | None = None


@dataclass
class PlannedVariant:
    """A resolved recipe. ``swept``, ``sources`` and ``base_env`` are as in :class:`.manifest.Variant`.

    :param code: The user's classes and functions, by the name of the setting that contains them.
    """

    recipe: Recipe
    settings: JsonSettings
    code: dict[str, list[Any]]
    sources: SourceDigests
    swept: dict[str, Any] | None = None
    base_env: str | None = None


@dataclass
class Plan:
    """The runs of one request: every variant on every seed, or on as many as a verdict needs.

    :param base: The recipe before any variant.
    :param command: The shell command or Python call that repeats the request.
    """

    request: Request
    base: PlannedVariant
    variants: dict[str, PlannedVariant]
    seeds: list[int]
    module_digests: SourceDigests
    command: str


def make_plan(request: Request, directory: Path) -> Plan:
    """Validate a request for the study in ``directory``. Nothing is written, and no user environment is built."""
    check_name("stored_runs", request.stored_runs, get_args(StoredRuns.__value__))
    manifest = read_manifest_with_runs(directory) or Manifest({"name": None})
    stored = StoredRecipe(manifest.settings, manifest.object_settings, manifest.initial_format)
    base = get_recipe(stored.restore(request.recipe, request.overrides), **request.overrides)
    seeds = _list_seeds(request.seeds)
    vary = {key: _map_values_by_label(key, values, manifest) for key, values in request.vary.items()}
    default_variants = ["full"] if vary or not issubclass(base.algorithm, LessonDQN) else ABLATIONS
    variants = _map_variants_by_name(default_variants if request.variants is None else request.variants)
    run_count = len(seeds) * len(variants) * math.prod(map(len, vary.values()))
    if not 0 < run_count <= MAX_RUNS:
        raise ValueError(f"seeds, variants and vary must give from 1 to {MAX_RUNS:,} runs, got {run_count:,}.")

    recipes: dict[str, tuple[Recipe, dict[str, Any] | None]] = {}
    for (name, variant), combination in itertools.product(variants.items(), itertools.product(*vary.values())):
        labels = dict(zip(vary, combination, strict=True))
        values = {key: vary[key][label] for key, label in labels.items()}
        if (full_name := format_sweep_name(str(name), labels)) in recipes:
            raise ValueError(f"variants and vary give two variants the name {full_name!r}. Rename one.")
        swept = {"variant": name, "values": describe_value(values), "labels": labels} if values else None
        recipes[full_name] = _resolve_variant(base, variant, values, request.overrides, stored.initial_format), swept

    for resolved, _ in recipes.values():
        check_seed(max(seeds), resolved)
        find_user_code(resolved)  # Imports the modules that ids and entry points name, so that they are hashed.
    module_digests = hash_user_modules()

    def make_planned_variant(resolved: Recipe, swept: dict[str, Any] | None = None) -> PlannedVariant:
        resolved = stored.migrate_recipe(resolved)
        code = find_user_code(resolved)
        sources = hash_sources(resolved, code, module_digests)
        return PlannedVariant(resolved, describe_recipe(resolved), code, sources, swept)

    planned = {name: make_planned_variant(*arguments) for name, arguments in recipes.items()}
    for planned_variant in planned.values():
        _validate_variant(planned_variant)
    listed = replace(request, variants=variants, vary={key: [*values.values()] for key, values in vary.items()})
    return Plan(request, make_planned_variant(base), planned, seeds, module_digests, _format_command(listed, seeds))


def _list_seeds(seeds: int | Iterable[int]) -> list[int]:
    seeds = seeds if isinstance(seeds, Iterable) else range(check_integer("seeds", seeds, 1, MAX_RUNS))
    return sorted({check_integer("Each seed", seed, 0, 2**32 - 1) for seed in itertools.islice(seeds, MAX_RUNS + 1)})


def _map_variants_by_name(variants: Variants) -> Mapping[str, VariantLike]:
    if isinstance(variants, Mapping):
        return variants
    names = [variants] if isinstance(variants, str) else list(variants)
    if not all(isinstance(name, str) for name in names):
        raise ValueError(
            f'variants must be names, or a dict such as {{"full": {{}}, "slow": {{"tau": 0.1}}}}, got {names!r}.'
        )
    return dict(zip(names, names, strict=True))


def _map_values_by_label(key: str, values: Iterable[Any], manifest: Manifest) -> dict[str, Any]:
    """Give each swept value a unique label. A repeated number or string counts once."""
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise ValueError(f"vary[{key!r}] must be a list of values, got {values!r}.")
    labelled: dict[str, Any] = {}
    for value in itertools.islice(values, MAX_RUNS + 1):
        label = format_value(value)
        if not (isinstance(value, int | float | str) and labelled.get(label) == value):
            labelled[make_unique_name(label, labelled)] = value
    # Format 1 labelled objects differently, with a hash for each lambda. Those are matched by their order.
    old_values = {
        variant.labels[key]: variant.swept["values"][key]
        for variant in manifest.variants.values()
        if manifest.initial_format == 1 and variant.swept and key in variant.labels
    }
    old_labels: dict[str, str] = {}
    for old_label, described in old_values.items():
        old_labels[make_unique_name(strip_code_hashes(format_description(described)), old_labels)] = old_label
    return {old_labels.get(label, label): value for label, value in labelled.items()}


def _resolve_variant(
    base: Recipe, variant: VariantLike, values: dict[str, Any], overrides: dict[str, Any], initial_format: int
) -> Recipe:
    """Return the recipe of one variant with one combination of swept ``values``."""
    changes = get_named_variant(variant) if isinstance(variant, str) else variant
    if "algorithm" in values and isinstance(changes, Mapping):  # First, so that the overrides apply to it.
        changes = {**changes, "algorithm": values["algorithm"]}
    resolved = get_recipe(get_recipe(base, changes, **overrides), values)
    changed_names = {*values, *(changes if isinstance(changes, Mapping) else ())}
    if "max_episode_steps" in overrides.keys() - changed_names and initial_format > 1:  # It applies to every task.
        resolved = get_recipe(resolved, max_episode_steps=overrides["max_episode_steps"])
    return resolved


def _validate_variant(variant: PlannedVariant) -> None:
    """Build the model if its environments are built-in. Otherwise, check what can be checked without them."""
    recipe, specs = variant.recipe, list_env_specs(variant.recipe)
    built_in_count = sum(bool(_BUILT_IN_ENTRY_POINT.match(str(spec.entry_point))) for spec in specs)
    if built_in_count < 1 + (recipe.eval_env is not None) or variant.code.keys() & {"env", "eval_env"}:
        if recipe.algorithm is LessonDQN:
            unbuilt = LessonDQN("MlpPolicy", None, _init_setup_model=False, **recipe.agent)
            vars(unbuilt).update(normalize_settings(vars(unbuilt)))
            unbuilt._convert_train_freq()
            check_settings(vars(unbuilt), recipe.n_envs)
        return
    with fork_rng(0):
        model = build_model(recipe, 0, share_objects=False)
    getattr(model, "active_engine", None)  # Fills Numba's cache once, instead of in every worker.
    assert model.env is not None
    with closing(model.env), closing(EvalEnvs(Environments(recipe).make_eval_env)) as eval_envs:
        variant.base_env = hash_base_env(eval_envs.first)
        eval_envs.check_model(model, is_training=False)


def _format_command(request: Request, seeds: list[int]) -> str:
    """Return the shell command for a request, or the Python call if an argument has no command-line form."""
    variants: Any = request.variants
    is_range = seeds == list(range(seeds[0], seeds[0] + len(seeds)))
    has_plain_names = all(name == variant and "," not in name for name, variant in variants.items())
    as_json = json.dumps([request.vary, request.overrides], default=lambda _: "\0", skipkeys=True)
    if isinstance(request.recipe, str) and has_plain_names and is_range and "\\u0000" not in as_json:
        words = ["dqn-lessons", "study", request.recipe, "--variants", ",".join(variants), "--seeds", str(len(seeds))]
        words += ["--first-seed", str(seeds[0])] if seeds[0] else []
        words += ["--until-decided"] if request.until_decided else []
        words += ["--save-models"] if request.save_models else []
        words += [] if request.baseline is None else ["--baseline", request.baseline]
        for task, scores in (request.reference_scores or {}).items():
            words += ["--reference", f"{task}={_format_cli_values(scores)}"]
        for key, values in request.vary.items():
            words += ["--vary", f"{key}={_format_cli_values(values)}"]
        for key, value in request.overrides.items():
            words += ["--env", value] if key == "env" and value else ["--set", f"{key}={_format_cli_values([value])}"]
        return format_command(*words)

    arguments = {"variants": variants, "seeds": range(seeds[0], seeds[-1] + 1) if is_range else seeds}
    for name in "vary", "until_decided", "baseline", "save_models", "reference_scores":
        arguments |= {name: value} if (value := getattr(request, name)) else {}
    keywords = [f"{name}={_format_python_value(value)}" for name, value in (arguments | request.overrides).items()]
    return f"run_study({', '.join([_format_python_value(request.recipe), *keywords])})"


def _format_cli_values(values: Iterable[object]) -> str:
    """Return values as the command line parses them. A list of plain words needs no quotes."""
    word_pattern = r"(?i)(?!true$|false$|none$|null$)[a-z][\w./:-]*"
    are_words = all(isinstance(value, str) and re.fullmatch(word_pattern, value) for value in values)
    return ",".join(map(str if are_words else repr, values))


def _format_python_value(value: object) -> str:
    """Return ``value`` as Python source, with classes and functions by name."""
    if isinstance(value, Recipe):
        return repr(describe_recipe(value))
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_format_python_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_format_python_value, value))}]"
    return repr(value) if isinstance(value, str | range) else format_value(value)
