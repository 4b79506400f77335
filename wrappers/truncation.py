"""Report a truncation as a termination on purpose, or repair an environment that does."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.utils import RecordConstructorArgs

from .limits import StepResult, choose_limit, record_episode, step_env

TRUNCATED_KEY = "TimeLimit.truncated"


class TruncationAsTermination(gym.Wrapper, RecordConstructorArgs):
    """Report every truncation as a termination: the classic mistake, made on purpose.

    The agent stops bootstrapping at a limit that it cannot observe, so its values are too low.

    :param env: The environment, with its time limit already applied.
    """

    def __init__(self, env: gym.Env) -> None:
        RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)

    def step(self, action: Any) -> StepResult:
        observation, reward, terminated, truncated, info = step_env(self.env, action)
        return observation, reward, bool(terminated or truncated), False, info


class TimeLimitAsTruncation(gym.Wrapper, RecordConstructorArgs):
    """Report a timeout as ``truncated`` where the environment sets ``terminated``, or only sets the old info key.

    ``info["TimeLimit.truncated"]`` is used wherever it is set. Without it, an episode that lasts to the last step
    has timed out, unless ``is_terminal`` says that it terminated on that step.

    :param env: The environment to repair.
    :param max_episode_steps: The last step. By default, the limit of the environment's ``TimeLimit``; if it has none,
        only the info key is read.
    :param is_terminal: Takes the last step's observation and info, and returns whether the task terminated there.
    """

    def __init__(
        self,
        env: gym.Env,
        max_episode_steps: int | None = None,
        is_terminal: Callable[[Any, dict[str, Any]], bool] | None = None,
    ) -> None:
        gym.Wrapper.__init__(self, env)
        self._max_episode_steps = choose_limit(env, max_episode_steps)
        RecordConstructorArgs.__init__(self, max_episode_steps=self._max_episode_steps, is_terminal=is_terminal)
        self._is_terminal = is_terminal
        self._elapsed_steps = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._elapsed_steps = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> StepResult:
        observation, reward, terminated, truncated, info = step_env(self.env, action)
        self._elapsed_steps += 1
        if info.get(TRUNCATED_KEY):
            terminated, truncated = False, True
        elif self._elapsed_steps == self._max_episode_steps:
            # The old API set its key to False for a termination on the last step.
            is_terminal = self._is_terminal(observation, info) if self._is_terminal else TRUNCATED_KEY in info
            terminated, truncated = terminated and is_terminal, True
        if truncated:
            record_episode(self.env, info)
        return observation, reward, bool(terminated), bool(truncated), info
