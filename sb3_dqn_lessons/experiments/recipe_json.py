"""Describe a recipe or an environment in JSON that is the same in every process. Code is described by name alone."""

import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields
from functools import cache, partial
from hashlib import sha256
from importlib.metadata import version
from pathlib import PurePath
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import FrameStackObservation
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper
from torch import nn

from ..agent.dqn import LessonDQN
from ..callbacks.support.inspection import UNSUPPORTED, get_attributes, get_parameters, has_attribute, iter_layers
from .algorithms import Algorithm, get_default_settings
from .settings import Recipe

type JsonSettings = dict[str, Any]
type Convert = Callable[[object], Any]

MAX_DEPTH = 8  # Only objects that refer to themselves are nested deeper.
# These change no score, so an id, a factory and a VecEnv of the same task have the same description.
NEUTRAL_WRAPPERS = {"Monitor", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "RecordVideo"}
NEUTRAL_WRAPPERS |= {"VecCheckNan", "VecMonitor", "VecNormalize", "VecTransposeImage", "VecVideoRecorder"}
NEUTRAL_WRAPPERS |= {"TimeLimit", "PatchedTimeLimit"}  # Importing RL Zoo replaces the first with the second.
_NOT_STORED = {"agent", "verbose", "tensorboard_log", "max_envs"}
# These select where a run computes and what it reports, so they may differ from the stored ones.
RUNTIME_SETTINGS = _NOT_STORED | {"device", "engine", "callback"}
# Any other field is omitted while it has its default, so that adding a field leaves stored descriptions valid.
_ALWAYS_STORED = {"name", "env", "policy", "n_envs", "timeout_bug", "atari", "score_greedy", "score_episodes"}
_ALWAYS_STORED |= {"eval_freq", "n_eval_episodes", "n_final_episodes"}
_REWARD_PRESERVING_STEPS = gym.Wrapper.step, gym.ObservationWrapper.step, FrameStackObservation.step


def _get_settings(recipe: Recipe) -> dict[str, Any]:
    settings = {
        field.name: getattr(recipe, field.name)
        for field in fields(recipe)
        if field.name in _ALWAYS_STORED or getattr(recipe, field.name) is not field.default
    }
    return {name: value for name, value in (settings | dict(recipe.agent)).items() if name not in _NOT_STORED}


def describe_recipe(recipe: Recipe) -> JsonSettings:
    """Return the recipe's fields and the arguments of its algorithm, as one dict in JSON's types."""
    return {name: describe_value(value) for name, value in _get_settings(recipe).items()}


def list_object_settings(recipe: Recipe) -> list[str]:
    """List the settings that cannot be rebuilt from their description, such as a class or a function."""
    settings = {name: [*value] if isinstance(value, tuple) else value for name, value in _get_settings(recipe).items()}
    return [name for name, value in settings.items() if not _is_json(value)]


def _is_json(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(item) for key, item in value.items())
    if isinstance(value, list):
        return all(map(_is_json, value))
    return bool(np.isfinite(value)) if isinstance(value, float | np.number) else isinstance(value, int | str | None)


def _get_object_name(value: object, _convert: Convert) -> str:
    if isinstance(value, np.ndarray) and value.dtype != object:
        return f"array {sha256(value.tobytes()).hexdigest()[:16]}"
    return getattr(value, "__name__", type(value).__name__)  # Its repr could hold a memory address.


def to_json_types(
    value: object,
    describe_object: Callable[[Any, Convert], Any] = _get_object_name,
    not_finite: Callable[[float], str | None] = str,
    depth: int = 0,
) -> Any:
    """Return ``value`` as numbers, strings, lists and dicts.

    :param describe_object: Converts any other value, given that value and a function that converts its parts.
    :param not_finite: Converts NaN and infinity, which JSON lacks.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) else not_finite(value)
    if value is None or isinstance(value, int | str):
        return value
    if depth > MAX_DEPTH and not isinstance(value, np.ndarray):
        return type(value).__name__
    convert = partial(to_json_types, describe_object=describe_object, not_finite=not_finite, depth=depth + 1)
    if isinstance(value, Mapping):
        return {str(key): convert(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert(item) for item in value]
    return describe_object(value, convert)


def describe_value(value: object) -> Any:
    """Return ``value`` in JSON's types."""
    return to_json_types(value, _describe_object)


def _describe_object(value: Any, convert: Convert) -> Any:
    if isinstance(value, np.ndarray):
        return convert(value.tolist()) if value.size < 100 else sha256(repr(value.tobytes()).encode()).hexdigest()[:12]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, gym.Env | VecEnv):
        return describe_env(value)
    if isinstance(value, partial):
        keywords = {name: _mask_directory(argument) for name, argument in value.keywords.items()}
        return {"function": convert(value.func), "arguments": convert([[*map(_mask_directory, value.args)], keywords])}
    if isinstance(value, ModuleType) or hasattr(value, "__qualname__"):
        return getattr(value, "__qualname__", value.__name__)
    if isinstance(value, PurePath | nn.Module) or not hasattr(value, "__dict__"):
        return str(value).split(" at 0x")[0]
    return {"class": type(value).__name__, **convert(vars(value))}


def describe_env(env: gym.Env | VecEnv) -> dict[str, Any]:
    """Return the id, wrappers, arguments and time limit of a built environment, without resetting or stepping it."""
    time_limit = get_attributes(env, "_max_episode_steps")[0] if has_attribute(env, "_max_episode_steps") else None
    layer_names = []
    while isinstance(env, VecEnvWrapper):
        layer_names.append(type(env).__name__)
        env = env.venv
    if isinstance(env, DummyVecEnv):
        env = env.envs[0]
    # Only the printed form, <Outer<Inner<Task<id>>>>, can be read safely from another process: asking for a spec that
    # holds a lambda kills the worker.
    printed = f"<{type(env).__name__} instance>"
    with suppress(*UNSUPPORTED, TypeError):  # A natively batched VecEnv has no sub-environments.
        printed = str(env.env_method("__str__", indices=0)[0] if isinstance(env, VecEnv) else env)
    layer_names += re.findall(r"<(\w+)(?=<| instance>)", printed)
    env_id = re.search(r"\w<([^<> ]+)>", printed)
    return {
        "env_id": env_id and env_id[1],
        "env_layers": [name for name in layer_names if name not in NEUTRAL_WRAPPERS],
        "env_arguments": None if isinstance(env, VecEnv) else to_json_types(_get_env_arguments(env)),
        "time_limit": None if time_limit is None else int(time_limit),
    }


def _get_env_arguments(env: gym.Env) -> dict[str, Any]:
    if env.spec is None:
        # An unregistered environment usually keeps its arguments as attributes of the same names.
        values, names = vars(env.unwrapped), get_parameters(type(env.unwrapped))
        arguments = {name: values[name] for name in names if isinstance(values.get(name), int | float | str | tuple)}
    else:
        wrappers = [spec for spec in env.spec.additional_wrappers if spec.kwargs and spec.name not in NEUTRAL_WRAPPERS]
        arguments = env.spec.kwargs | {spec.name: spec.kwargs for spec in wrappers}
    return {name: value for name, value in arguments.items() if name != "render_mode"}


def _mask_directory(argument: object) -> object:
    """Replace a factory's log directory, which often differs at each start, with a constant."""
    text = os.fspath(argument) if isinstance(argument, str | PurePath) else ""
    has_separator = os.sep in os.path.normcase(text)  # Windows accepts either slash.
    is_path = isinstance(argument, PurePath) or (has_separator and text not in gym.registry)
    return "a folder" if is_path and (text.endswith("monitor.csv") or not os.path.isfile(text)) else argument


def format_value(value: object) -> str:
    """Return a short name for ``value``."""
    return format_description(describe_value(value))


def format_description(described: Any) -> str:
    """Return a short name for a result of :func:`describe_value`."""
    if isinstance(described, dict) and "env_layers" in described:
        name, arguments = described["env_id"] or described["env_layers"][-1], described["env_arguments"] or {}
    elif isinstance(described, dict) and described.keys() == {"function", "arguments"}:
        positional, keywords = described["arguments"]
        name, arguments = format_description(described["function"]), dict(enumerate(positional)) | keywords
    else:
        return described.rpartition("<locals>.")[2] if isinstance(described, str) else str(described)
    shown = [
        format_description(value) if isinstance(key, int) else f"{key}={format_description(value)}"
        for key, value in arguments.items()
    ]
    return f"{name}({', '.join(shown)})" if shown else name


def describe_differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """Describe how two descriptions differ, apart from ``RUNTIME_SETTINGS``; an empty string if they do not."""
    changed = [name for name in {**old, **new} if name not in RUNTIME_SETTINGS and old.get(name) != new.get(name)]
    return "; ".join(f"{name} was {old.get(name)!r} and is now {new.get(name)!r}" for name in changed)


@cache
def get_library_versions() -> dict[str, str]:
    """Return the versions of the libraries that a result can depend on."""
    return {
        name: version(name) for name in ("sb3-dqn-lessons", "stable-baselines3", "gymnasium", "torch", "numpy", "numba")
    }


def hash_value(value: object) -> str:
    """Return a digest of the description of ``value``."""
    return sha256(repr(describe_value(value)).encode()).hexdigest()


def hash_base_env(env: gym.Env | VecEnv) -> str | None:
    """Return a digest of the registered environment in ``env``, or None if a wrapper can change its rewards.

    :param env: It must not have been reset, since the digest includes its numeric attributes.
    """
    if isinstance(env, VecEnv) or env.unwrapped.spec is None:
        return None
    wrappers = list(iter_layers(env))[:-1]
    if any(
        type(layer).step not in _REWARD_PRESERVING_STEPS and type(layer).__name__ not in NEUTRAL_WRAPPERS
        for layer in wrappers
    ):
        return None
    limits = [vars(layer)["_max_episode_steps"] for layer in wrappers if "_max_episode_steps" in vars(layer)]
    spec, attributes = env.unwrapped.spec, vars(env.unwrapped)
    if any(map(callable, [*spec.kwargs.values(), *attributes.values()])):  # Its name does not say what it computes.
        return None
    parameters = {name: value for name, value in attributes.items() if isinstance(value, int | float | np.ndarray)}
    arguments = {name: value for name, value in spec.kwargs.items() if name != "render_mode"}
    return hash_value([spec.id, arguments, parameters, min(limits, default=None)])


def describe_defaults(algorithm: Algorithm) -> JsonSettings:
    """Return the algorithm's default settings, in JSON's types."""
    return describe_value(get_default_settings(algorithm))


def fill_defaults(settings: JsonSettings, defaults: JsonSettings) -> JsonSettings:
    """Return described settings with the defaults of the recipe and of the algorithm filled in.

    :param defaults: The algorithm's. A study of format 1 stores none, and its algorithm is ``LessonDQN``.
    """
    field_defaults = describe_value({field.name: field.default for field in fields(Recipe)})
    defaults = field_defaults | (defaults or describe_defaults(LessonDQN))
    return {
        name: bool(value) if isinstance(defaults.get(name), bool) and isinstance(value, int) else value
        for name, value in (defaults | settings).items()
        if name not in _NOT_STORED
    }
