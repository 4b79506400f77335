"""Make a deadline part of the task."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs

from .limits import StepResult, choose_limit, record_episode, step_env

TIME_KEY = "time_remaining"


class FiniteHorizon(gym.Wrapper, RecordConstructorArgs):
    """End the task at a true deadline, and show the agent the fraction of time left, from 1 down to 0.

    The last step is terminal. That is correct only because the agent observes the remaining time.

    A ``Dict`` observation gains the key ``"time_remaining"``. An image or other grid becomes a ``Dict`` of
    ``"observation"`` and that key. Anything else is flattened, and the time is its last entry.

    :param env: The environment.
    :param max_episode_steps: The deadline. By default, the limit of the environment's ``TimeLimit``.
    """

    def __init__(self, env: gym.Env, max_episode_steps: int | None = None) -> None:
        gym.Wrapper.__init__(self, env)
        limit = choose_limit(env, max_episode_steps)
        if limit is None:
            raise ValueError(f"max_episode_steps=None, and env={env} has no time limit. Pass max_episode_steps.")
        RecordConstructorArgs.__init__(self, max_episode_steps=limit)
        self._max_episode_steps = limit
        self._elapsed_steps = 0
        self._inner_space = env.observation_space
        self.observation_space = _add_clock_to_space(env.observation_space)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._elapsed_steps = 0
        observation, info = self.env.reset(seed=seed, options=options)
        return self._add_clock(observation), info

    def step(self, action: Any) -> StepResult:
        observation, reward, terminated, truncated, info = step_env(self.env, action)
        self._elapsed_steps += 1
        if self._elapsed_steps >= self._max_episode_steps:
            terminated, truncated = True, False
            record_episode(self.env, info)
        return self._add_clock(observation), reward, bool(terminated), bool(truncated), info

    def _add_clock(self, observation: Any) -> Any:
        clock = np.array([max(0.0, 1 - self._elapsed_steps / self._max_episode_steps)], np.float32)
        if isinstance(self._inner_space, spaces.Dict):
            return {**observation, TIME_KEY: clock}
        if isinstance(self.observation_space, spaces.Dict):
            return {"observation": observation, TIME_KEY: clock}
        flat = np.asarray(spaces.flatten(self._inner_space, observation))
        return np.concatenate([flat, clock], dtype=self.observation_space.dtype)


def _add_clock_to_space(space: spaces.Space) -> spaces.Space:
    clock = spaces.Box(0.0, 1.0, (1,))
    if isinstance(space, spaces.Dict):
        if TIME_KEY in space.spaces:
            raise ValueError(f"env.observation_space already has the key {TIME_KEY!r}. Rename it, or wrap only once.")
        return spaces.Dict({**space.spaces, TIME_KEY: clock})
    flat = spaces.flatten_space(space)
    if not isinstance(flat, spaces.Box) or len(space.shape or ()) > 1:
        return spaces.Dict({"observation": space, TIME_KEY: clock})
    dtype = np.float64 if flat.dtype == np.float64 else np.float32
    return spaces.Box(np.append(flat.low, 0).astype(dtype), np.append(flat.high, 1).astype(dtype), dtype=dtype)
