"""Read the settings of a run.json or study.json of any format, and rebuild a named recipe from them."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from .recipe_json import RUNTIME_SETTINGS, JsonSettings, describe_recipe, list_object_settings
from .recipes import RECIPES, RecipeLike
from .settings import Recipe

# Format 1 wrote a hash of the bytecode after the name of a lambda or of a script's function.
_CODE_HASH = re.compile(r" [0-9a-f]{12}\b")
# Formats 1 and 2 do not list their object settings. In these settings, a string is not the name of an object.
_TEXT_SETTINGS = {"name", "loss", "scale_inputs", "train_freq"}
_ENV_ID = re.compile(r".+-v\d+|[\w.]+:.+")


@dataclass(frozen=True)
class StoredRecipe:
    """The recipe of a stored run or study, converted to the current format.

    :param object_settings: The names of the settings that hold a class, a function or an environment.
    :param initial_format: The format in which the run or study was started.
    """

    settings: JsonSettings
    object_settings: list[str]
    initial_format: int

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> StoredRecipe:
        """Read the content of a run.json or study.json."""
        settings = migrate_settings(record["settings"], record["format"])
        inferred = [name for name, value in settings.items() if _describes_object(name, value)]
        return cls(settings, record.get("object_settings", inferred), record.get("initial_format", record["format"]))

    def restore(self, recipe: RecipeLike, overrides: Mapping[str, Any] | None = None) -> RecipeLike:
        """Return the stored settings instead of a recipe's name, since the built-in recipe may have been retuned.

        Objects and runtime settings come from the built-in recipe, until the caller applies its ``overrides``.
        """
        overrides = overrides or {}
        if not (
            isinstance(recipe, str) and recipe in RECIPES and overrides.get("name", recipe) == self.settings["name"]
        ):
            return recipe
        not_restored = {*self.object_settings, *RUNTIME_SETTINGS}
        built_in = vars(RECIPES[recipe]) | dict(RECIPES[recipe].agent)
        settings = {name: value for name, value in built_in.items() if name in not_restored - {"agent"}}
        settings |= {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in self.settings.items()
            if name not in {*not_restored, "seed"}
        }
        if "env" in self.object_settings and overrides.get("env") is not None:
            settings["env"] = overrides["env"]  # As a change of task, it would reset the stored time limit.
        field_values = {field.name: settings.pop(field.name) for field in fields(Recipe) if field.name in settings}
        return Recipe(agent=settings, **field_values)

    def migrate_recipe(self, recipe: Recipe) -> Recipe:
        """Return the current settings for what ``recipe`` meant in ``initial_format``."""
        if self.initial_format > 1:
            return recipe
        changes = _get_format_1_changes(describe_recipe(recipe), "env" in list_object_settings(recipe))
        agent = {**recipe.agent, **({"scale_inputs": changes.pop("scale_inputs")} if "scale_inputs" in changes else {})}
        return replace(recipe, agent=agent, **changes)


def migrate_settings(settings: JsonSettings, format_version: int) -> JsonSettings:
    """Convert the stored settings of a run or a variant to the current format."""
    if format_version > 1:
        return settings
    settings = json.loads(strip_code_hashes(json.dumps(settings)))
    return json.loads(json.dumps(settings | _get_format_1_changes(settings, _describes_object("env", settings["env"]))))


def strip_code_hashes(text: str) -> str:
    """Remove format 1's bytecode hashes, which differ between versions of Python."""
    return _CODE_HASH.sub("", text)


def _get_format_1_changes(settings: JsonSettings, env_is_object: bool) -> dict[str, Any]:
    """Return the settings that reproduce what ``settings`` did in version 0.1.0."""
    changes: dict[str, Any] = {}
    if settings.get("scale_inputs") is True:
        changes["scale_inputs"] = "warm-up"
    if env_is_object and settings.get("max_episode_steps"):
        changes["keep_time_limit"] = True
    if settings.get("atari") and not env_is_object and "NoFrameskip" not in settings["env"]:
        # The id's own frame skip stayed on beside the wrapper's.
        frame_skip = 4 if re.search("-v5|Deterministic", settings["env"]) else (2, 5)
        changes["env_kwargs"] = (settings.get("env_kwargs") or {}) | {"frameskip": frame_skip}
    return changes


def _describes_object(name: str, described: Any) -> bool:
    if name in ("env", "eval_env"):
        return not (isinstance(described, str) and _ENV_ID.fullmatch(described))
    if name == "env_kwargs":
        return bool(re.search(r'"(class|function)":|<', json.dumps(described)))
    if name == "policy":
        return not re.fullmatch(r"(Mlp|Cnn|MultiInput)(Lstm)?Policy", described)
    return name not in _TEXT_SETTINGS and (isinstance(described, dict) or '"' in json.dumps(described))
