"""Step a stack of wrappers, and find its time limits and its ``Monitor``."""

import time
from collections.abc import Iterator
from numbers import Real
from typing import Any, SupportsFloat

import gymnasium as gym

type StepResult = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]


def check_count(name: str, value: Any) -> int:
    """Return ``value`` as a positive ``int``, or raise ``ValueError``. ``5e3`` is accepted, and ``True`` is not."""
    if isinstance(value, bool) or not isinstance(value, Real) or not (float(value).is_integer() and float(value) > 0):
        raise ValueError(f"{name} must be an integer of at least 1, got {value!r}.")
    return int(float(value))


def step_env(env: gym.Env, action: Any) -> StepResult:
    """Return ``env.step(action)``, with a clear error if that has the four values of the old Gym API."""
    try:
        observation, reward, terminated, truncated, info = env.step(action)
    except ValueError as error:
        if "unpack (expected 5, got 4)" not in str(error):  # An inner wrapper may be the first to unpack it.
            raise
        raise ValueError(
            "The environment's step() returned 4 values, as in the old Gym API. Return (observation, reward, "
            "terminated, truncated, info), or wrap the environment in shimmy's GymV21CompatibilityV0."
        ) from error
    return observation, reward, terminated, truncated, info


def iter_wrappers(env: gym.Env) -> Iterator[Any]:
    """Yield the wrappers of ``env``, outermost first."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def list_declared_limits(env: gym.Env) -> list[int]:
    """List the step limits that wrappers put on ``env``, outermost first. ``env.spec`` shows only one of them."""
    # Gymnasium's TimeLimit keeps `_max_episode_steps` and `_elapsed_steps`, and so do the wrappers here.
    return [limit for layer in iter_wrappers(env) if (limit := vars(layer).get("_max_episode_steps"))]


def list_reached_limits(env: gym.Env) -> list[gym.Wrapper]:
    """List the wrappers whose limit this episode has reached. Under a frame skip, only they know their count."""
    limited = (layer for layer in iter_wrappers(env) if vars(layer).get("_max_episode_steps"))
    return [layer for layer in limited if vars(layer).get("_elapsed_steps", 0) >= layer._max_episode_steps]


def choose_limit(env: gym.Env, max_episode_steps: int | None) -> int | None:
    """Check ``max_episode_steps`` against the limit already on ``env``, which is also its default."""
    inner = min(list_declared_limits(env), default=None)
    if max_episode_steps is None:
        return inner
    max_episode_steps = check_count("max_episode_steps", max_episode_steps)
    if inner is not None and max_episode_steps > inner:
        raise ValueError(
            f"No episode can reach max_episode_steps={max_episode_steps}: an inner limit ends it after {inner} steps. "
            f"Raise that one, for example with gymnasium.make(..., max_episode_steps={max_episode_steps})."
        )
    return max_episode_steps


def record_episode(env: gym.Env, info: dict[str, Any]) -> None:
    """Add the episode to the records of any SB3 ``Monitor`` in ``env`` that has not seen it end.

    ``make_vec_env`` puts ``wrapper_class`` outside the ``Monitor``, which would lose every episode the wrapper ends.
    """
    for monitor in iter_wrappers(env):
        if "results_writer" not in vars(monitor) or monitor.needs_reset:
            continue
        total, length, seconds = sum(monitor.rewards), len(monitor.rewards), time.time() - monitor.t_start
        extras = {key: info[key] for key in monitor.info_keywords} | monitor.current_reset_info
        info["episode"] = {"r": round(total, 6), "l": length, "t": round(seconds, 6), **extras}
        monitor.episode_returns.append(total)
        monitor.episode_lengths.append(length)
        monitor.episode_times.append(seconds)
        monitor.needs_reset = not monitor.allow_early_resets
        if monitor.results_writer:
            monitor.results_writer.write_row(info["episode"])
