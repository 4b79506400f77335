"""Build the evaluation environment of a recipe, or rebuild the environment and the algorithm of a stored run."""

import os
import pickle
import zipfile
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize, unwrap_vec_normalize

from ...agent.dqn import LessonDQN
from ...agent.legacy_pickle import PYTHON
from ...callbacks.support.building import get_default_max_envs
from ...callbacks.support.inspection import AnyEnv, iter_layers
from ...callbacks.support.normalization import read_statistics, write_statistics
from ..algorithms import Algorithm, find_algorithm
from ..environments import Environments, EnvPickler
from ..migrations import StoredRecipe
from ..recipe_json import format_description, list_object_settings
from ..recipes import RECIPES, RecipeLike, VariantLike, get_recipe
from ..settings import EnvLike, Recipe
from .checkpoint import CHECKPOINT, restore_statistics
from .directory import OBJECTS, RECORD, read_run_record

# A factory can refer to a whole data set, which a run does not copy.
MAX_OBJECT_BYTES = 2**24
_PICKLED_SETTINGS = "algorithm", "env", "env_kwargs", "eval_env"


def make_eval_env(
    recipe: RecipeLike | os.PathLike[str] = "lesson1",
    env: EnvLike | None = None,
    seed: int | None = None,
    variant: VariantLike = "full",
    *,
    render_mode: str | None = None,
    model: Literal["best", "last"] = "best",
    **overrides: Any,
) -> AnyEnv:
    """Return the environment on which a recipe or a stored run is scored, with its wrappers and action masks.

    It is a Gymnasium environment, unless the task, its preprocessing or its normalisation needs a ``VecEnv``.

    :param recipe: As in :func:`make_model`, and so are ``variant`` and ``overrides``. Or a run's directory, whose
        normalisation statistics are then loaded and frozen.
    :param env: Replaces the recipe's task. For a run, it replaces the task that scores it.
    :param seed: Seeds the global generators while the environment is built. By default the run's seed, or 0.
    :param render_mode: A Gymnasium render mode, such as ``"rgb_array"`` or ``"human"``.
    :param model: Which network of the run to load the statistics for.
    """
    if model not in ("best", "last"):
        raise ValueError(f"model must be 'best' or 'last', got {model!r}.")
    is_path = isinstance(recipe, str) and recipe not in RECIPES and (os.path.exists(recipe) or "/" in recipe)
    if not (is_path or isinstance(recipe, os.PathLike)):
        resolved = get_recipe(recipe, variant, env, **overrides)
        return Environments(resolved, seed or 0, render_mode=render_mode).make_eval_env()
    directory = Path(recipe).expanduser()  # type: ignore[arg-type]
    if not (directory / RECORD).is_file():
        raise FileNotFoundError(
            f"recipe={str(directory)!r} has no {RECORD}. Pass the directory of a run, or a recipe's name."
        )
    stored = StoredRecipe.from_record(read_run_record(directory))
    if "eval_env" in overrides and overrides["eval_env"] is None:  # The caller asks for the training task.
        stored.settings.pop("eval_env", None)
    resolved = get_recipe(_read_task(directory, stored, env), variant, **overrides)
    seed = stored.settings["seed"] if seed is None else seed
    return _load_statistics(Environments(resolved, seed, render_mode=render_mode).make_eval_env(), directory, model)


def load_run_algorithm(directory: Path) -> Algorithm | None:
    """Return the class that trained the run in ``directory``; None if it is the user's and cannot be restored."""
    name = read_run_record(directory)["settings"].get("algorithm")
    with suppress(ValueError):
        return LessonDQN if name is None else _load_object(directory, "algorithm") or find_algorithm(name)
    return None


def serialize_objects(recipe: Recipe) -> bytes:
    """Pickle the classes, factories and registrations that evaluation needs and that run.json cannot hold."""
    objects = {name: getattr(recipe, name) for name in list_object_settings(recipe) if name in _PICKLED_SETTINGS}
    ids = [task for task in (recipe.env, recipe.eval_env) if isinstance(task, str) and task in gym.registry]
    objects["specs"] = [gym.registry[env_id] for env_id in ids if get_default_max_envs(env_id) == 1]  # Not built in.
    payloads = {}
    for name, value in objects.items():
        with suppress(Exception):  # Pickling runs the user's code. `make_eval_env` asks for what is missing.
            if len(payload := EnvPickler.dumps(value)) <= MAX_OBJECT_BYTES:
                payloads[name] = payload
    return pickle.dumps({"python": PYTHON, "objects": payloads})


def _load_object(directory: Path, name: str) -> Any:
    """Return one object of :func:`serialize_objects`, or None if it is not available."""
    if not (directory / OBJECTS).exists():
        return None
    content = pickle.loads((directory / OBJECTS).read_bytes())
    payload = content["objects"].get(name)
    if payload is None or (content["python"] != PYTHON and b"CodeType" in payload):  # Foreign bytecode would crash.
        return None
    try:
        return pickle.loads(payload)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"Cannot load {name} from {directory}: {error}. Make it importable, or pass env=.") from error


def _read_task(directory: Path, stored: StoredRecipe, env: EnvLike | None) -> Recipe:
    """Return the run's recipe without its algorithm, and with ``env`` as the scoring task if that is given."""
    names = {field.name for field in fields(Recipe)} - {*stored.object_settings, "algorithm", "callback"}
    recipe = Recipe(**{name: value for name, value in stored.settings.items() if name in names})
    has_eval_env = "eval_env" in stored.settings
    required = {"eval_env"} if has_eval_env else {"env", "env_kwargs"}
    if env is None:
        gym.registry.update({spec.id: spec for spec in _load_object(directory, "specs") or ()} | gym.registry)
    elif has_eval_env:
        recipe, required = replace(recipe, eval_env=env), set()
    elif not isinstance(env, AnyEnv) and ("env" in stored.object_settings or env == recipe.env):
        recipe, required = replace(recipe, env=env), {"env_kwargs"}  # It is the run's own task.
    else:  # The arguments and the time limit belong to the run's own task.
        recipe, required = replace(recipe, env=env, env_kwargs=None, max_episode_steps=None), set()
    for name in required & set(stored.object_settings):
        if (value := _load_object(directory, name)) is None:
            raise ValueError(
                f"The run in {directory} has {name}={format_description(stored.settings[name])}, which cannot be "
                "rebuilt from its files. Pass env= (--env module:factory on the command line)."
            )
        recipe = replace(recipe, **{name: value})
    return stored.migrate_recipe(recipe)


def _load_statistics(env: AnyEnv, directory: Path, model: str) -> AnyEnv:
    """Give ``env`` the frozen statistics that the ``"best"`` or the ``"last"`` network trained under."""
    if read_statistics(env):
        write_statistics(env, _read_wrapper_statistics(directory, model))
        for layer in iter_layers(env):
            if isinstance(layer, NormalizeObservation | NormalizeReward):
                layer.update_running_mean = False
    if not (path := directory / f"{model}_vecnormalize.pkl").exists():
        return env
    vec_env = env if isinstance(env, VecEnv) else DummyVecEnv([lambda: env])
    if normalizer := unwrap_vec_normalize(vec_env):
        restore_statistics(normalizer, path.read_bytes())
    else:
        vec_env = normalizer = VecNormalize.load(str(path), vec_env)
    normalizer.training = normalizer.norm_reward = False
    return vec_env


def _read_wrapper_statistics(directory: Path, model: str) -> dict[str, Any]:
    with suppress(KeyError):  # The training environment may have had no such wrapper.
        if model == "last":
            with np.load(directory / CHECKPOINT) as checkpoint:
                return pickle.loads(checkpoint["wrapper_statistics"])
        with zipfile.ZipFile(directory / "best_model.zip") as archive:
            return pickle.loads(archive.read("wrapper_statistics.pkl"))
    return {}
