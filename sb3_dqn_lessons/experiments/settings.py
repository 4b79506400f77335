"""The ``Recipe`` class: the settings of a run, and how they are changed and validated."""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv

from ..agent.checks import check_name, check_number
from ..agent.dqn import LessonDQN
from ..callbacks.support.checks import check_integer
from .algorithms import Algorithm, find_algorithm, get_default_settings, import_object, is_same_family

type EnvLike = str | gym.Env | VecEnv | Callable[..., gym.Env | VecEnv]
type Callbacks = BaseCallback | Sequence[BaseCallback]
# These mean the same to every algorithm, so they are kept when the algorithm changes.
_UNIVERSAL_SETTINGS = {"gamma", "device", "verbose"}
# Giving the first setting of a pair resets the second to None.
_EXCLUSIVE_SETTINGS = [
    ("total_timesteps", "total_episodes"),
    ("total_episodes", "total_timesteps"),
    ("exploration_steps", "exploration_episodes"),
    ("exploration_episodes", "exploration_steps"),
    ("exploration_fraction", "exploration_steps"),
    ("exploration_fraction", "exploration_episodes"),
    ("eval_freq", "eval_every_episodes"),
]


@dataclass(frozen=True)
class Recipe:
    """Everything that determines a run except its seed.

    :param name: What reports call it.
    :param env: An id, a factory, an environment or a ``VecEnv``.
    :param agent: Settings for the algorithm.
    :param policy: An SB3 policy, by name or class.
    :param net_arch: The widths of the hidden layers; short for ``policy_kwargs={"net_arch": ...}``.
    :param final_learning_rate: If given, the learning rate decays to this over the budget.
    :param decay_power: The decay is linear, or else follows the remaining fraction of the budget to this power.
    :param total_timesteps: The budget in steps.
    :param total_episodes: The budget in episodes. With both, the run ends at whichever comes first.
    :param n_envs: How many environments to train on.
    :param max_episode_steps: A time limit that replaces the environment's.
    :param timeout_bug: Train with truncations reported as terminations.
    :param atari: Add the Atari preprocessing and a stack of four frames.
    :param score_greedy: Score the last network on greedy episodes. If false, score the last training episodes.
    :param score_episodes: How many episodes the score is the mean of.
    :param collapse_below: A run that scores less has collapsed. By default a study derives it from its runs.
    :param eval_freq: Steps between the evaluations that choose the best network.
    :param eval_every_episodes: If given, episodes between them instead.
    :param n_eval_episodes: Episodes in each such evaluation.
    :param n_final_episodes: Fresh episodes on which the best and the last network are compared.
    :param value_bias_freq: If given, steps between measurements of predicted against obtained value.
    :param algorithm: An SB3 or sb3-contrib class, or a subclass of one; or its name, or ``"module:Class"``.
    :param env_kwargs: Arguments for the id or the factory in ``env``.
    :param eval_env: The task that scores the run, if that is not ``env``. The score is then greedy. It is taken as it
        is: ``env_kwargs`` and ``max_episode_steps`` apply to ``env`` alone.
    :param callback: A function that returns a new SB3 callback, or a list of them. It is called for each run.
    :param max_envs: The maximum number of concurrent evaluation environments. By default 1, unless ``env`` is an id
        that Gymnasium or ALE registers.
    :param keep_time_limit: Apply ``max_episode_steps`` around a factory's own time limit, so that the shorter wins.
    :param pixels: Resize and stack any image, or preprocess an Atari game as ``atari`` does, for a ``PixelEncoder``.
    """

    name: str = "custom"
    env: EnvLike = "CartPole-v1"
    agent: Mapping[str, Any] = field(default_factory=dict)
    policy: str | type[BasePolicy] = "MlpPolicy"
    net_arch: list[int] | None = None
    final_learning_rate: float | None = None
    decay_power: int | None = None
    total_timesteps: int | None = None
    total_episodes: int | None = None
    n_envs: int = 1
    max_episode_steps: int | None = None
    timeout_bug: bool = False
    atari: bool = False
    score_greedy: bool = False
    score_episodes: int = 50
    collapse_below: float | None = None
    eval_freq: int = 5_000
    eval_every_episodes: int | None = None
    n_eval_episodes: int = 20
    n_final_episodes: int = 100
    value_bias_freq: int | None = None
    algorithm: Algorithm = LessonDQN
    env_kwargs: Mapping[str, Any] | None = None
    eval_env: EnvLike | None = None
    callback: Callable[[], Callbacks] | None = None
    max_envs: int | None = None
    keep_time_limit: bool = False
    pixels: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "algorithm", find_algorithm(self.algorithm))
        if isinstance(self.callback, str):
            object.__setattr__(self, "callback", import_object(self.callback))
        for name, kind in _FIELD_TYPES.items():
            if kind is int or (kind == int | None and getattr(self, name) is not None):
                maximum = 1024 if name == "n_envs" else 10**10
                object.__setattr__(self, name, check_integer(name, getattr(self, name), 1, maximum))
        if not isinstance(self.net_arch, list | tuple | None):
            raise ValueError(f"net_arch must be a list of widths, such as [64, 64], got {self.net_arch!r}.")
        if self.net_arch is not None:
            widths = [check_integer("Each width in net_arch", width, 1, 2**15) for width in self.net_arch]
            object.__setattr__(self, "net_arch", widths)

    @property
    def scores_greedily(self) -> bool:
        """Whether the score comes from greedy episodes. Training episodes say nothing about another task."""
        return self.score_greedy or self.eval_env is not None

    def get_agent_kwargs(self) -> dict[str, Any]:
        """Return the keyword arguments for the algorithm's constructor, with the network and the rate's schedule."""
        kwargs = dict(self.agent)
        if "action_noise" in kwargs:  # It has a state, which no run may inherit from another.
            kwargs["action_noise"] = deepcopy(kwargs["action_noise"])
        if self.net_arch is not None or kwargs.get("policy_kwargs"):
            # Widths in policy_kwargs take precedence: they can only be the user's.
            widths = {} if self.net_arch is None else {"net_arch": list(self.net_arch)}
            kwargs["policy_kwargs"] = widths | (kwargs.get("policy_kwargs") or {})
        rate: Any = (get_default_settings(self.algorithm) | kwargs).get("learning_rate")
        if self.final_learning_rate is not None and not callable(rate):
            check_number("learning_rate", rate, 0)
            # The schedule is made of NumPy alone, so that a saved model needs neither this package nor this Python.
            remaining = np.linspace(0, 1, 101)
            rates = self.final_learning_rate + (rate - self.final_learning_rate) * remaining ** (self.decay_power or 1)
            kwargs["learning_rate"] = partial(np.interp, xp=remaining, fp=rates)
        return kwargs

    def change(self, **settings: Any) -> Recipe:
        """Return a copy with other settings, each named as a field of the recipe or an argument of the algorithm.

        ``env_kwargs`` adds to the recipe's own, and the name ``env_kwargs.NAME`` gives one of them.
        """
        base = self._replace_algorithm(find_algorithm(settings.pop("algorithm", self.algorithm)))
        dotted = {
            name.partition(".")[2]: settings.pop(name) for name in list(settings) if name.startswith("env_kwargs.")
        }
        known = _FIELD_TYPES.keys() | get_default_settings(base.algorithm).keys()
        for name in settings:
            check_name("setting" if base.algorithm is LessonDQN else f"{base.algorithm.__name__} setting", name, known)
        if dotted or isinstance(settings.get("env_kwargs"), Mapping):
            settings["env_kwargs"] = {**(self.env_kwargs or {}), **(settings.get("env_kwargs") or {}), **dotted} or None
        for name, other in _EXCLUSIVE_SETTINGS:
            if settings.get(name) is not None and other in known:
                settings.setdefault(other, None)
        if settings.get("env", self.env) != self.env:  # The time limit belongs to the replaced task.
            settings.setdefault("max_episode_steps", None)
        if isinstance(settings.get("env"), VecEnv):  # It fixes the number of environments.
            settings.setdefault("n_envs", 1)
        field_values = {name: settings.pop(name) for name in _FIELD_TYPES if name in settings}
        changed = replace(base, agent={**base.agent, **field_values.pop("agent", {}), **settings}, **field_values)
        if "collapse_below" in field_values or changed._get_scoring_task() == self._get_scoring_task():
            return changed
        return replace(changed, collapse_below=None)  # It was in the units of the replaced task.

    def _get_scoring_task(self) -> tuple[object, object]:
        return (self.env, repr(self.env_kwargs)) if self.eval_env is None else (self.eval_env, repr(None))

    def _replace_algorithm(self, algorithm: Algorithm) -> Recipe:
        """Keep only the settings that carry over: a learning rate that was tuned for DQN does not suit PPO."""
        if issubclass(algorithm, self.algorithm):
            return replace(self, algorithm=algorithm)
        is_related, accepted = is_same_family(algorithm, self.algorithm), get_default_settings(algorithm).keys()
        kept = accepted if is_related else accepted & _UNIVERSAL_SETTINGS
        agent = {name: value for name, value in self.agent.items() if name in kept and value is not None}
        recipe = replace(self, algorithm=algorithm, agent=agent)
        return recipe if is_related else replace(recipe, final_learning_rate=None, decay_power=None)

    def check(self) -> None:
        """Raise ``ValueError`` for an invalid field. The algorithm validates the values in ``agent``."""
        known = get_default_settings(self.algorithm)
        for name in self.agent:
            check_name("setting", name, known)
        if self.total_timesteps is None and self.total_episodes is None:
            raise ValueError("The recipe has no budget: total_timesteps and total_episodes are both None. Give one.")
        if self.final_learning_rate is not None and self.total_timesteps is None:
            raise ValueError(
                f"final_learning_rate={self.final_learning_rate!r} requires a budget in steps. Give total_timesteps, "
                "or final_learning_rate=None."
            )
        for name, value in (vars(self) | dict(self.agent)).items():
            if _FIELD_TYPES.get(name) == float | None and value is not None:
                check_number(name, value, -math.inf if name == "collapse_below" else 0)
            elif _FIELD_TYPES.get(name) is bool and value not in (True, False):
                raise ValueError(f"{name} must be True or False, got {value!r}.")
            elif name in ("env_kwargs", "policy_kwargs", "replay_buffer_kwargs") and not isinstance(
                value or {}, Mapping
            ):
                raise ValueError(f"{name} must be a dict, got {value!r}.")
        if self.env_kwargs and isinstance(self.env, gym.Env | VecEnv):
            raise ValueError(f"env_kwargs={self.env_kwargs!r} requires an id or a factory as env, got {self.env}.")
        if self.callback is not None and (isinstance(self.callback, BaseCallback) or not callable(self.callback)):
            raise ValueError(
                f"callback must be a function that returns new callbacks for each run, got {self.callback!r}. "
                "Write callback=lambda: MyCallback()."
            )


_FIELD_TYPES = {field.name: field.type for field in fields(Recipe)}
