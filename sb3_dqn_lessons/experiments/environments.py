"""Build a recipe's environments, for training and for evaluation."""

import copy
import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Any

import gymnasium as gym
from gymnasium.wrappers import FlattenObservation, TimeLimit
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper

from ..agent.checks import check_environment
from ..atari import AtariVecEnv, find_ale_spec
from ..callbacks.support.building import (
    copy_env,
    find_referenced_envs,
    get_default_max_envs,
    has_shared_layer,
    protect_training_files,
)
from ..callbacks.support.inspection import AnyEnv, get_parameters, iter_layers
from ..callbacks.support.isolation import fork_rng
from ..callbacks.support.serialization import Pickler
from ..wrappers import TruncationAsTermination
from .pixel_envs import WHOLE_GAMES, get_atari_arguments, preprocess_images
from .settings import Recipe

ALE_ID = re.compile(r"ale_py:.*|ALE/.*|\w+NoFrameskip-v[04]")
_SUPPORTED_SPACES = gym.spaces.Box, gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary


@dataclass(frozen=True)
class Environments:
    """Builds a recipe's environments. Those for evaluation have true time limits, full games and unclipped scores.

    :param seed: Seeds the global generators during construction. So a layout that a constructor samples depends only
        on the run, and is the same in evaluation as in training.
    :param share_objects: If ``recipe.env`` is an instance, train on it and not on a copy.
    :param render_mode: Replaces that of the task.
    """

    recipe: Recipe
    seed: int = 0
    share_objects: bool = True
    render_mode: str | None = None

    @cached_property
    def scoring(self) -> Environments:
        """The environments of the task that scores the run."""
        recipe = self.recipe
        if recipe.eval_env is None:
            return self
        task = replace(recipe, env=recipe.eval_env, eval_env=None, env_kwargs=None, max_episode_steps=None)
        return replace(self, recipe=replace(task, n_envs=1, timeout_bug=False))

    @property
    def max_envs(self) -> int:
        """The maximum number of concurrent evaluation environments of this task."""
        render_mode = (self.recipe.env_kwargs or {}).get("render_mode")
        return self.recipe.max_envs or (1 if render_mode else get_default_max_envs(self.env_id))

    @cached_property
    def env_id(self) -> str | None:
        """The task's id, if it is given by one; its module has then been imported."""
        source = self.recipe.env
        is_ale_id = isinstance(source, str) and ALE_ID.fullmatch(source)
        if (self.recipe.atari or is_ale_id) and not (find_spec("ale_py") and find_spec("cv2")):
            raise ValueError(
                f"env={source!r} requires two more packages. Run: pip install ale-py opencv-python-headless"
            )
        if not isinstance(source, str):
            return None
        module, _, name = source.rpartition(":")
        try:
            import_module(module or ("ale_py" if self.recipe.atari or is_ale_id else "gymnasium"))
            if name not in gym.registry:  # MinAtar, for example, registers its ids through an entry point.
                for entry_point in entry_points(group="gymnasium.envs", name=name.partition("/")[0]):
                    entry_point.load()()
        except ImportError as error:
            raise ValueError(f"Cannot make env={source!r}: {error}") from error
        return None if module and name not in gym.registry and hasattr(sys.modules[module], name) else name

    @cached_property
    def source(self) -> AnyEnv | Callable[[], AnyEnv]:
        """The task as it was given, with its arguments, before the recipe's limit and wrappers."""
        source, arguments = self.recipe.env, dict(self.recipe.env_kwargs or {})
        if self.env_id is not None:
            arguments |= {"render_mode": self.render_mode} if self.render_mode else {}
            if (self.recipe.atari or self.recipe.pixels) and find_ale_spec(self.env_id):
                arguments.setdefault("frameskip", 1)  # The Atari wrapper skips the frames.
            arguments.setdefault("max_episode_steps", self.recipe.max_episode_steps)
            return partial(_make_registered_env, self.env_id, **arguments)
        if isinstance(source, str):
            module, _, name = source.rpartition(":")
            source = getattr(sys.modules[module], name)
        if self.render_mode and callable(source) and "render_mode" in get_parameters(source):
            arguments["render_mode"] = self.render_mode
        return partial(source, **arguments) if arguments and callable(source) else source

    def make_training_env(self) -> VecEnv:
        if not isinstance(self.recipe.env, VecEnv) and (arguments := get_atari_arguments(self.recipe, self.env_id)):
            return AtariVecEnv(**arguments)
        first = self._build_env(0, is_exclusive=self.recipe.n_envs > 1 or not self.share_objects)
        _check_observation_space(first.observation_space)
        if isinstance(first, VecEnv):
            return self._check_vec_env(first)
        envs = [first, *(self._build_env(i, is_exclusive=True) for i in range(1, self.recipe.n_envs))]
        return DummyVecEnv([partial(self._wrap_for_training, env) for env in envs if isinstance(env, gym.Env)])

    def make_eval_env(self, batched: bool = False) -> AnyEnv:
        """Return a new environment of the task that scores the run.

        :param batched: Give an ``AtariVecEnv`` a sub-environment for each evaluation episode, and not only one.
        """
        scoring = self.scoring
        return scoring._make_copy(True, min(self.recipe.n_eval_episodes, scoring.max_envs) if batched else 1)

    def make_training_copy(self) -> AnyEnv:
        """Return a new environment with the rewards and episodes that the model trains on, and true time limits."""
        return self._make_copy(whole_games=False, game_count=1)

    def _make_copy(self, whole_games: bool, game_count: int) -> AnyEnv:
        if arguments := get_atari_arguments(replace(self.recipe, timeout_bug=False), self.env_id):
            arguments = arguments | {"n_envs": game_count} | (WHOLE_GAMES if whole_games else {})
            arguments["render_mode"] = self.render_mode or arguments.get("render_mode")
            return AtariVecEnv(**arguments)
        with protect_training_files():
            env = self._build_env(0, is_exclusive=True)
        if self.render_mode:
            _set_render_mode(env, self.render_mode)
        return self._check_vec_env(env) if isinstance(env, VecEnv) else preprocess_images(env, self.recipe, whole_games)

    def _build_env(self, index: int, is_exclusive: bool) -> AnyEnv:
        """:param is_exclusive: Copy the environment if it shares a layer with one that already exists."""
        source, limit = self.source, self.recipe.max_episode_steps
        if self.env_id is not None and get_default_max_envs(self.env_id) > 1:  # Its constructor samples nothing.
            return source()  # type: ignore[operator]
        existing = find_referenced_envs(source)
        try:
            with fork_rng(self.seed + index):
                env = source() if callable(source) else source
        except TypeError as error:
            if not self.recipe.env_kwargs:
                raise
            raise ValueError(
                f"Cannot make the environment with env_kwargs={self.recipe.env_kwargs}: {error}"
            ) from error
        if not isinstance(env, AnyEnv):
            check_environment(env)
            raise ValueError(f"env must be an id, a Gymnasium environment, a VecEnv or a factory of one, got {env!r}.")
        if self.env_id is not None:
            return env
        if has_shared_layer(env, existing):
            env = copy_env(env) if is_exclusive else env if limit is None else _copy_wrappers(env)
        if limit is None or isinstance(env, VecEnv):
            return env
        return TimeLimit(env, limit) if self.recipe.keep_time_limit else _replace_time_limit(env, limit)

    def _check_vec_env(self, env: VecEnv) -> VecEnv:
        recipe = self.recipe
        if recipe.timeout_bug or recipe.max_episode_steps or recipe.n_envs not in (1, env.num_envs):
            raise ValueError(
                f"timeout_bug={recipe.timeout_bug}, max_episode_steps={recipe.max_episode_steps} and n_envs="
                f"{recipe.n_envs} cannot be applied to a VecEnv. Pass an id or a factory of one environment as env, or "
                "set these to False, None and 1."
            )
        return env

    def _wrap_for_training(self, env: gym.Env) -> gym.Env:
        if self.recipe.timeout_bug:
            env = TruncationAsTermination(env)
        if not any(isinstance(layer, Monitor) for layer in iter_layers(env)):  # As in SB3, an existing one is used.
            env = Monitor(env)  # Inside the Atari wrappers, so that it records full games and raw scores.
        return preprocess_images(env, self.recipe, whole_games=False)


class EnvPickler(Pickler):
    """Also pickles environment instances."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, VecEnvWrapper):  # A VecNormalize would omit the environment that it wraps.
            return object.__new__, (type(value),), vars(value) | {"class_attributes": None}, None, None, _set_state
        if isinstance(value, ResultsWriter):  # A Monitor's open file stays in this process.
            return type(None), ()
        return super().reducer_override(value)


def _set_state(wrapper: VecEnvWrapper, attributes: dict[str, object]) -> None:
    vars(wrapper).update(attributes, class_attributes=dict(inspect.getmembers(type(wrapper))))


def _make_registered_env(env_id: str, /, **arguments: object) -> gym.Env:
    try:
        env = gym.make(env_id, **arguments)  # type: ignore[arg-type]
    except (gym.error.Error, ModuleNotFoundError, TypeError) as error:
        raise ValueError(f"Cannot make env={env_id!r}: {error}") from error
    return FlattenObservation(env) if isinstance(env.observation_space, gym.spaces.Tuple) else env


def _replace_time_limit(env: gym.Env, limit: int) -> gym.Env:
    """Replace the time limit. Another ``TimeLimit`` wrapper could only shorten it."""
    wrappers = [layer for layer in iter_layers(env) if isinstance(layer, gym.Wrapper)]
    limits = [wrapper for wrapper in wrappers if "_max_episode_steps" in vars(wrapper)]
    for wrapper in wrappers:
        vars(wrapper).update({"_cached_spec": None} | ({"_max_episode_steps": limit} if wrapper in limits else {}))
    if limits:
        return env
    if monitor := next((wrapper for wrapper in reversed(wrappers) if isinstance(wrapper, Monitor)), None):
        monitor.env = TimeLimit(monitor.env, limit)  # A Monitor records only the episodes that end inside it.
        return env
    return TimeLimit(env, limit)


def _check_observation_space(space: gym.Space) -> None:
    parts = space.spaces if isinstance(space, gym.spaces.Dict) else {"": space}
    for key, part in parts.items():
        if not isinstance(part, _SUPPORTED_SPACES):
            name = f"observation {key!r}" if key else "observation"
            can_flatten = part.is_np_flattenable and not isinstance(part, gym.spaces.Text)
            wrapper = "FlattenObservation" if can_flatten else "FilterObservation" if key else "TransformObservation"
            raise ValueError(
                f"The {name} has a {type(part).__name__} space, and SB3 supports only Box, Discrete, MultiDiscrete "
                f"and MultiBinary, alone or in one Dict. Pass a factory that wraps the task in gymnasium's {wrapper}."
            )


def _set_render_mode(env: AnyEnv, render_mode: str) -> None:
    """Set ``render_mode`` on an environment that is already built."""
    for layer in iter_layers(env):
        if layer.render_mode == render_mode or isinstance(layer, gym.Wrapper):
            continue
        if render_mode not in (modes := layer.metadata.get("render_modes", [])):
            raise ValueError(f"{type(layer).__name__} cannot use render_mode={render_mode!r}. Its modes are {modes}.")
        if isinstance(layer, VecEnv) and hasattr(layer, "remotes"):
            layer.env_method("set_wrapper_attr", "render_mode", render_mode)
        layer.render_mode = render_mode


def _copy_wrappers(env: AnyEnv) -> AnyEnv:
    """Return the same environment under copies of its wrappers, so that the caller's keeps its time limit."""
    if isinstance(env, gym.Wrapper):
        env = copy.copy(env)
        vars(env)["env"] = _copy_wrappers(env.env)
    return env
