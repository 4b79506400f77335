"""Find the user's own code in a recipe, hash its source files, and serialize it for a worker that lacks it."""

import os
import pickle
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from types import MethodType, ModuleType
from typing import Any
from unittest.mock import patch

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import CloudpickleWrapper
from torch import nn

from ..environments import Environments, EnvPickler
from ..recipe_json import hash_value
from ..settings import EnvLike, Recipe

# A SHA-256 digest for each module name and each environment id. It is None for a notebook, which has no source file.
type SourceDigests = dict[str, str | None]

_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib", "scripts"))

_INSTALLED_ON_WORKERS = "stable_baselines3", "sb3_contrib", "gymnasium", "torch"
_PICKLING_ERRORS = TypeError, ValueError, RuntimeError, pickle.PicklingError


def is_user_module(name: str) -> bool:
    """Return whether a module is a script, a notebook or a file of the user's project, and not an installed library."""
    if name.partition(".")[0] == "sb3_dqn_lessons":
        return False
    if name == "__main__" or name not in sys.modules:  # The latter was loaded from a path, or run with exec.
        return True
    return _is_user_file(_get_source_file(name))


def find_user_code(recipe: Recipe) -> dict[str, list[Any]]:
    """Return the user's classes, functions, environments and torch modules, for each setting that contains any."""
    settings = {name: value for name, value in vars(recipe).items() if name != "agent"} | dict(recipe.agent)
    for name, environments in _get_environments(recipe).items():
        if spec := gym.registry.get(environments.env_id or ""):
            entry_points = [spec.entry_point, *(wrapper.entry_point for wrapper in spec.additional_wrappers)]
            settings[name] = [[*map(load_user_entry_point, entry_points)], spec.kwargs]
        elif isinstance(settings[name], str):
            settings[name] = environments.source
    return {name: code for name, value in settings.items() if (code := list(_iterate_user_code(value, {})))}


def list_env_specs(recipe: Recipe) -> list[EnvSpec]:
    """List the registrations of the ids in ``env`` and ``eval_env``."""
    env_ids = [environments.env_id for environments in _get_environments(recipe).values()]
    return [gym.registry[env_id] for env_id in env_ids if env_id in gym.registry]


def load_user_entry_point(entry_point: Any) -> Any:
    """Return the class or function that an entry point names if it is the user's, or else ``entry_point``."""
    if not isinstance(entry_point, str):
        return entry_point
    package = _get_package_name(entry_point)
    try:
        import_module(package)
        return load_env_creator(entry_point) if is_user_module(package) else entry_point
    except ImportError, AttributeError:  # gym.make reports this, if the id is ever used.
        return entry_point


def hash_user_modules() -> SourceDigests:
    """Hash the source file of every imported module of the user's, since any of them may define a constant."""
    files = {name: _get_source_file(name) for name in list(sys.modules)}
    files.pop("__mp_main__", None)  # multiprocessing's alias of __main__
    return {
        name: sha256(Path(file).read_bytes().replace(b"\r\n", b"\n")).hexdigest()
        for name, file in files.items()
        if file and _is_user_file(file) and is_user_module(name) and os.path.isfile(file)
    }


def hash_sources(recipe: Recipe, code: Mapping[str, list[Any]], module_digests: SourceDigests) -> SourceDigests:
    """Return the digests of the recipe's registrations and, if it has user ``code``, of the user's modules."""
    digests: SourceDigests = {
        spec.id: hash_value([spec.entry_point, spec.kwargs, spec.max_episode_steps, spec.additional_wrappers])
        for spec in list_env_specs(recipe)
    }
    if not code:
        return digests
    module_names = {str(item.__module__) for items in code.values() for item in items}
    return digests | dict.fromkeys(filter(is_user_module, module_names)) | module_digests


def _get_environments(recipe: Recipe) -> dict[str, Environments]:
    training = Environments(recipe)
    return {"env": training} if recipe.eval_env is None else {"env": training, "eval_env": training.scoring}


def _get_package_name(entry_point: str) -> str:
    return entry_point.partition(":")[0].partition(".")[0]


def _get_source_file(module_name: str) -> str | None:
    file = getattr(sys.modules[module_name], "__dict__", {}).get("__file__")  # getattr would load a lazy module.
    return file if isinstance(file, str) else None


def _is_user_file(file: str | None) -> bool:
    return file is not None and "-packages" not in file and not file.startswith(_LIBRARY_DIRECTORIES)


def _iterate_user_code(value: Any, visited: dict[int, object]) -> Iterator[Any]:
    if isinstance(value, str | int | float | None) or id(value) in visited:
        return
    visited[id(value)] = value  # The reference keeps a temporary's id from being reused.
    parts: list[Any] = []
    if isinstance(value, gym.Env | VecEnv | nn.Module):  # No description covers their state.
        yield value
    elif isinstance(value, Mapping):
        parts = [*value.values()]
    elif isinstance(value, list | tuple | set | frozenset):
        parts = [*value]
    elif isinstance(value, partial):
        parts = [value.func, value.args, value.keywords]
    elif isinstance(value, MethodType):
        parts = [value.__func__, value.__self__]
    elif hasattr(value, "__qualname__"):
        if is_user_module(getattr(value, "__module__", None) or "builtins"):
            yield value
    else:
        parts = [type(value), getattr(value, "__dict__", None)]
    for part in parts:
        yield from _iterate_user_code(part, visited)


def serialize_recipe(recipe: Recipe) -> bytes:
    """Pickle a recipe, with the user's code and the registrations that it needs."""
    env_ids = list(gym.registry) if find_user_code(recipe) else []  # User code may pass any id to gym.make.
    specs = {spec.id: _resolve_entry_point(spec) for spec in list_env_specs(recipe)}
    for env_id in env_ids:
        with suppress(*_PICKLING_ERRORS):  # The recipe may never use this id.
            EnvPickler.dumps(spec := _resolve_entry_point(gym.registry[env_id]))
            specs[env_id] = spec
    recipe = replace(recipe, env=_resolve_env(recipe.env), eval_env=recipe.eval_env and _resolve_env(recipe.eval_env))
    payload = recipe, list(specs.values())
    with suppress(*_PICKLING_ERRORS), ExitStack() as stack:
        for module in _list_local_modules():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return EnvPickler.dumps(payload)
    try:  # A module holds a lock or a file handle, but the worker may be able to import it.
        return EnvPickler.dumps(payload)
    except _PICKLING_ERRORS as error:
        raise ValueError(
            f"The recipe cannot be pickled for a worker ({error}). Create that object inside a factory or a "
            "constructor, or pass n_jobs=1."
        ) from error


def deserialize_recipe(payload: bytes) -> Recipe:
    """Return the recipe that :func:`serialize_recipe` pickled, and register its environments in this process."""
    return _register_specs(*pickle.loads(payload))


@contextmanager
def send_registry_to_subprocesses() -> Iterator[None]:
    """Send this worker's registrations to each ``SubprocVecEnv`` process, which cannot import the user's script."""

    class FactoryWithSpecs:
        def __init__(self, factory: object) -> None:
            self.factory = factory

        def __reduce__(self) -> tuple[Any, ...]:
            return _register_specs, (self.factory, list(gym.registry.values()))

    def get_state(wrapper: CloudpickleWrapper) -> bytes:
        return EnvPickler.dumps(FactoryWithSpecs(wrapper.var))

    with patch.object(CloudpickleWrapper, "__getstate__", get_state):
        yield


def _register_specs[T](value: T, specs: list[EnvSpec]) -> T:
    # A library registers its ids when it is imported, and would warn if they were already registered.
    for package in {_get_package_name(spec.entry_point) for spec in specs if isinstance(spec.entry_point, str)}:
        with suppress(ImportError):  # gym.make reports this, if the id is ever used.
            import_module(package)
    gym.registry.update({spec.id: spec for spec in specs})
    return value


def _list_local_modules() -> list[ModuleType]:
    """List the modules beside the script or in the working directory, which are pickled by value."""
    roots, registered = (Path.cwd(), Path(sys.path[0]).resolve()), cloudpickle.list_registry_pickle_by_value()
    return [
        module
        for name, module in list(sys.modules.items())
        if not name.startswith(("__", *_INSTALLED_ON_WORKERS))
        if is_user_module(name) and name == module.__name__ and name not in registered
        if (file := Path(module.__file__ or "")).suffix == ".py" and any(map(file.is_relative_to, roots))
    ]


def _resolve_env(env: EnvLike) -> EnvLike:
    """Replace ``module:name`` for a user's module with the id or the factory that it names."""
    if not isinstance(env, str) or ":" not in env or not is_user_module(env.rpartition(":")[0]):
        return env
    environments = Environments(Recipe(env=env))
    return environments.env_id or environments.source


def _resolve_entry_point(spec: EnvSpec) -> EnvSpec:
    return replace(spec, entry_point=load_user_entry_point(spec.entry_point))
