"""Inspect the wrappers and attributes of an environment or a ``VecEnv``, and the parameters of a function.

A natively batched ``VecEnv`` contains no Gymnasium environments, and may raise on these queries. That counts as False.
"""

import inspect
from annotationlib import Format
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import gymnasium as gym
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper

AnyEnv = gym.Env | VecEnv
UNSUPPORTED = (NotImplementedError, AttributeError)


def iter_layers(env: AnyEnv) -> Iterator[AnyEnv]:
    """Yield ``env`` and everything that it wraps in this process, outermost first."""
    yield env
    if isinstance(env, VecEnvWrapper):
        yield from iter_layers(env.venv)
    elif isinstance(env, DummyVecEnv):
        for inner in env.envs:
            yield from iter_layers(inner)
    elif isinstance(env, gym.Wrapper):
        yield from iter_layers(env.env)


def has_wrapper(env: AnyEnv | None, wrapper: type[gym.Wrapper], index: int = 0) -> bool:
    """Return whether the environment, or sub-environment ``index``, is wrapped in ``wrapper``."""
    if not isinstance(env, VecEnv):
        return env is not None and is_wrapped(env, wrapper)
    with suppress(*UNSUPPORTED):
        return bool((env.env_is_wrapped(wrapper) or [False] * env.num_envs)[index])
    return False


def has_attribute(env: AnyEnv | None, name: str) -> bool:
    """Return whether the environment, or one of its wrappers, has the attribute ``name``."""
    if not isinstance(env, VecEnv):
        return env is not None and env.has_wrapper_attr(name)
    with suppress(*UNSUPPORTED):
        if not env.has_attr(name):
            return False
        # SB3's default `has_attr` is True for any name if `get_attr` is a stub that returns None.
        defaults = VecEnv.has_attr, VecEnvWrapper.has_attr
        if any(isinstance(layer, VecEnv) and type(layer).has_attr not in defaults for layer in iter_layers(env)):
            return True
        return (env.get_attr(name) or [None])[0] is not None
    return False


def get_attributes(env: AnyEnv, name: str) -> list[Any]:
    """Return an attribute of each sub-environment, from the outermost wrapper that has it."""
    return env.get_attr(name) if isinstance(env, VecEnv) else [env.get_wrapper_attr(name)]


def set_attributes(env: AnyEnv, name: str, values: list[Any]) -> None:
    """Replace what :func:`get_attributes` returns. ``VecEnv.set_attr`` would reach only the outermost wrapper."""
    for index, value in enumerate(values):
        if isinstance(env, VecEnv):
            env.env_method("set_wrapper_attr", name, value, indices=index)
        else:
            env.set_wrapper_attr(name, value)


def get_parameters(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of ``function`` by name, even if an annotation names a ``TYPE_CHECKING`` import."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
