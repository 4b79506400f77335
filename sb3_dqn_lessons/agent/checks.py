"""Reject names, numbers and environments that cannot work, and say what to do instead."""

import difflib
import math
from collections.abc import Collection
from numbers import Real

import gymnasium as gym
from gymnasium import spaces


def check_name(kind: str, name: object, known: Collection[str]) -> None:
    """Raise a ``ValueError`` with the nearest valid name, unless ``name`` is among ``known``."""
    if name not in known:
        nearest = difflib.get_close_matches(str(name), known, n=1)
        advice = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from {', '.join(sorted(known))}."
        raise ValueError(f"Unknown {kind} {name!r}. {advice}")


def check_number(name: str, value: object, minimum: float, maximum: float = math.inf) -> None:
    """Raise a ``ValueError`` unless ``value`` is a number from ``minimum`` to ``maximum``."""
    if isinstance(value, bool) or not isinstance(value, Real) or not minimum <= float(value) <= maximum:
        span = f"of at least {minimum:g}" if maximum == math.inf else f"from {minimum:g} to {maximum:,}"
        raise ValueError(f"{name} must be a number {span}, got {value!r}.")


def check_environment(env: object) -> None:
    """Reject a kind of environment that DQN cannot train on."""
    if isinstance(env, gym.vector.VectorEnv):
        raise ValueError(
            f"env={env!r} is a Gymnasium vector environment, and SB3 needs its own VecEnv. "
            "Use stable_baselines3.common.env_util.make_vec_env(env_id, n_envs=...)."
        )
    if not hasattr(env, "action_space"):
        raise ValueError(f"env must be an id, a Gymnasium environment or a VecEnv, got {env!r}. Call a factory first.")
    if isinstance(env.action_space, spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary):
        other = "SAC, TD3 or DDPG" if isinstance(env.action_space, spaces.Box) else "PPO or A2C"
        raise ValueError(
            f"DQN selects one action from a Discrete space, but the action space is {env.action_space}. "
            f"Use {other}, or wrap the environment so that its actions are one Discrete choice."
        )
    if isinstance(space := getattr(env, "observation_space", None), spaces.Tuple):
        raise ValueError(f"SB3 does not support observation_space={space}. Wrap env in gymnasium's FlattenObservation.")
