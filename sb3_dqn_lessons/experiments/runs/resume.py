"""Decide the settings of a resumed run. The user asked to continue, so their code is never compared."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..migrations import StoredRecipe
from ..recipe_json import (
    RUNTIME_SETTINGS,
    describe_defaults,
    describe_differences,
    describe_recipe,
    fill_defaults,
    format_description,
    format_value,
)
from ..recipes import RecipeLike, VariantLike, get_named_variant, get_recipe
from ..settings import Recipe

# The spaces of the task are checked when the checkpoint is loaded.
_TASK_SETTINGS = {"env", "env_kwargs", "max_episode_steps", "keep_time_limit"}
_EVALUATION_SETTINGS = {
    "eval_env",
    "eval_freq",
    "eval_every_episodes",
    "n_eval_episodes",
    "n_final_episodes",
    "value_bias_freq",
    "score_greedy",
    "score_episodes",
    "collapse_below",
    "stats_window_size",
}
_CHANGEABLE = {"name", "total_timesteps", "total_episodes", *_TASK_SETTINGS, *_EVALUATION_SETTINGS}


def get_variant_name(variant: VariantLike) -> str:
    """Return what run.json calls ``variant``."""
    return variant if isinstance(variant, str) else format_value(getattr(variant, "name", variant))


def get_resumed_recipe(
    record: Mapping[str, Any],
    directory: Path | None,
    recipe: RecipeLike,
    variant: VariantLike,
    seed: int,
    overrides: Mapping[str, Any],
) -> Recipe:
    """Return the recipe with which the run of ``record`` continues. Raise if a learning setting or the network differs.

    :param record: The content of run.json.
    """
    stored = StoredRecipe.from_record(record)
    base = stored.restore(recipe, overrides)
    if base is not recipe and isinstance(base, Recipe) and not isinstance(variant, Recipe):
        # The stored settings include the variant's, so a missing variant would not show as a difference.
        if isinstance(variant, str) and record.get("variant", "full") not in ("full", variant):
            raise ValueError(
                f"The run in {directory} has variant={record['variant']!r}, got {variant!r}. Pass the stored one."
            )
        changes = {**overrides, **(get_named_variant(variant) if isinstance(variant, str) else variant)}
        passed_names = {name.partition(".")[0] for name, value in changes.items() if (name, value) != ("env", None)}
        inherited = describe_recipe(stored.migrate_recipe(base))
        for name in stored.object_settings:
            if name not in passed_names | RUNTIME_SETTINGS and inherited.get(name) != stored.settings[name]:
                raise ValueError(
                    f"The run in {directory} has {name}={format_description(stored.settings[name])}, which run.json "
                    f"cannot hold. Pass {name} again."
                )
    resolved = stored.migrate_recipe(get_recipe(base, variant, **overrides))

    defaults = describe_defaults(resolved.algorithm)
    functions = {name for name in stored.object_settings if inspect.isfunction(resolved.agent.get(name))}
    old, new = (
        {
            name: value
            for name, value in fill_defaults(settings, defaults).items()
            if name not in _CHANGEABLE | functions
        }
        for settings in (stored.settings, describe_recipe(resolved) | {"seed": seed})
    )
    if changed := describe_differences(old, new):
        raise ValueError(
            f"The run in out={str(directory)!r} has other learning settings: {changed}. Pass the stored values, or "
            "another directory."
        )
    return resolved
