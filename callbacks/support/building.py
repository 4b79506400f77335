"""Build or copy a user's environment for evaluation, without touching the files that training writes."""

import gc
import importlib
import inspect
import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from copy import deepcopy
from functools import partial
from itertools import islice
from typing import Any

import gymnasium as gym
from gymnasium.wrappers import RecordVideo
from stable_baselines3.common.monitor import ResultsWriter
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecEnvWrapper, VecVideoRecorder

from .inspection import AnyEnv, iter_layers
from .isolation import ScopedPatch

# Entry points whose instances share no state and depend only on their seeds, and how many to build. At 50, a call of
# `predict` costs little relative to the steps; the slow simulators gain nothing past 8.
MAX_ENVS_BY_ENTRY_POINT = {
    "gymnasium.envs.box2d.car_racing": 8,
    "gymnasium.envs.box2d.": 50,
    "gymnasium.envs.classic_control.": 50,
    "gymnasium.envs.toy_text.": 50,
    "gymnasium.envs.mujoco.": 8,
    "ale_py.": 8,
}
EVAL_VIDEO_PREFIX = "eval-"


def get_default_max_envs(source: object) -> int:
    """Return how many instances of ``source`` can safely run at once: 1, except for Gymnasium's and ALE's ids.

    Instances of any other environment may repeat one random stream, share a simulator or a licence, or write one file.
    """
    if not isinstance(source, str):
        return 1
    module, _, name = source.rpartition(":")
    if module:
        importlib.import_module(module)
    spec = gym.registry.get(name)
    if spec is None or spec.additional_wrappers or spec.kwargs.get("render_mode"):
        return 1
    entry_point = str(spec.entry_point)
    return next((count for prefix, count in MAX_ENVS_BY_ENTRY_POINT.items() if entry_point.startswith(prefix)), 1)


def find_referenced_envs(factory: object, depth: int = 3) -> list[AnyEnv]:
    """List the existing environments that ``factory`` could return, as ``lambda: env`` does."""
    if isinstance(factory, AnyEnv):
        return [factory]
    if depth == 0 or isinstance(factory, type) or inspect.ismodule(factory):
        return []
    if inspect.isfunction(factory):
        parts = [*map(factory.__globals__.get, factory.__code__.co_names), *(factory.__defaults__ or ())]
        parts += gc.get_referents(*factory.__closure__ or ())
    elif inspect.ismethod(factory):
        parts = [factory.__self__]
    elif isinstance(factory, partial):
        parts = [factory.func, *factory.args, *factory.keywords.values()]
    elif isinstance(factory, list | tuple):
        parts = list(factory[:100])
    else:
        parts = list(islice((factory if isinstance(factory, dict) else getattr(factory, "__dict__", {})).values(), 100))
    return [env for part in parts for env in find_referenced_envs(part, depth - 1)]


def has_shared_layer(env: AnyEnv, others: Iterable[AnyEnv]) -> bool:
    """Return whether stepping ``env`` would step a part of any of ``others``."""
    return not {id(layer) for other in others for layer in iter_layers(other)}.isdisjoint(map(id, iter_layers(env)))


def copy_env[Env: AnyEnv](env: Env) -> Env:
    """Return a deep copy that writes none of the original's files. Raise ``ValueError`` if that is impossible."""
    memo: dict[int, Any] = {}
    try:
        for layer in reversed(list(iter_layers(env))):
            memo |= {id(value): None for value in vars(layer).values() if isinstance(value, ResultsWriter)}
            if isinstance(layer, VecEnvWrapper):  # `deepcopy` would return a VecNormalize that wraps nothing.
                memo[id(layer.class_attributes)] = layer.class_attributes
                memo[id(layer)] = layer_copy = object.__new__(type(layer))
                vars(layer_copy).update(deepcopy(vars(layer), memo))
            elif isinstance(layer, VecEnv) and hasattr(layer, "remotes"):
                raise TypeError("it runs in other processes")
        copy = deepcopy(env, memo)
    except Exception as error:
        raise ValueError(
            f"A second instance of env={env} is required, and it cannot be copied ({error}). "
            "Pass a function that builds it."
        ) from error
    for layer in iter_layers(copy):
        if isinstance(layer, RecordVideo | VecVideoRecorder):
            layer.name_prefix = EVAL_VIDEO_PREFIX + layer.name_prefix
            layer.recording, layer.recorded_frames = False, []  # A video in progress belongs to the original.
    return copy


def protect_training_files() -> AbstractContextManager[None]:
    """Keep the environments that this thread builds in the block from overwriting a training environment's files.

    A ``Monitor`` or ``VecMonitor`` gets no file: its constructor would empty the training record before the factory
    returns. A video recorder's file names start with ``eval-``. Workers of a ``SubprocVecEnv`` are covered too.
    """
    return _CONSTRUCTORS.activate()


def _init_results_writer(_original: Callable[..., None], writer: Any, *_args: Any, **_kwargs: Any) -> None:
    writer.file_handler, writer.logger = io.StringIO(), None


def _init_video_recorder(original: Callable[..., None], recorder: Any, *args: Any, **kwargs: Any) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Overwriting existing videos")
        original(recorder, *args, **kwargs)
    recorder.name_prefix = EVAL_VIDEO_PREFIX + recorder.name_prefix


def _init_subproc_vec_env(
    original: Callable[..., None], env: SubprocVecEnv, env_fns: Sequence[Any], *args: Any, **kwargs: Any
) -> None:
    original(env, [partial(_build_in_worker, factory) for factory in env_fns], *args, **kwargs)


def _build_in_worker(factory: Callable[[], gym.Env]) -> gym.Env:
    with protect_training_files():
        return factory()


_CONSTRUCTORS = ScopedPatch(
    {
        (ResultsWriter, "__init__"): _init_results_writer,
        (RecordVideo, "__init__"): _init_video_recorder,
        (VecVideoRecorder, "__init__"): _init_video_recorder,
        (SubprocVecEnv, "__init__"): _init_subproc_vec_env,
    }
)
