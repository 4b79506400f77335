"""Tiny environments whose exact values are known.

Make one with ``gymnasium.make("sb3_dqn_lessons.probes:OneState-v0")``; the prefix imports this module.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

type Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


class OneState(gym.Env):
    """One state that pays ``reward`` for ever, so Q is ``reward / (1 - gamma)``. Registered with a limit of 200."""

    def __init__(self, reward: float = 1.0) -> None:
        self.observation_space = spaces.Box(0.0, 1.0, (1,))
        self.action_space = spaces.Discrete(1)
        self.reward = reward

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action: int) -> Step:
        return np.ones(1, np.float32), self.reward, False, False, {}


class DeadlyTriad(gym.Env):
    """Two states in a row, with features 1 and 2 and no reward, so every true value is 0.

    By default an episode is truncated at the second state, which is thus bootstrapped from but never updated.
    Raising the first value towards the second then raises the second twice as far.

    :param tabular: Use one-hot features, which removes the function approximation.
    :param on_policy: Continue through the second state, which removes the off-policy data.
    """

    def __init__(self, tabular: bool = False, on_policy: bool = False) -> None:
        self.features = np.array([[1, 0], [0, 1]] if tabular else [[1], [2]], np.float32)
        self.observation_space = spaces.Box(0.0, 2.0, self.features[0].shape)
        self.action_space = spaces.Discrete(1)
        self.on_policy = on_policy

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.steps = 0
        return self.features[0].copy(), {}

    def step(self, action: int) -> Step:
        self.steps += 1
        return self.features[1].copy(), 0.0, self.steps == 2, not self.on_policy, {}


class MaximizationBias(gym.Env):
    """Example 6.7 of Sutton and Barto. Going left is worth -0.1 and going right 0, but noise makes left look better.

    In state 0, actions 0 to 4 go left, to state 1, and the others end the episode. In state 1, each of the ten actions
    ends it with a reward from N(-0.1, 1).
    """

    def __init__(self) -> None:
        self.observation_space = spaces.Discrete(2)
        self.action_space = spaces.Discrete(10)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.state = 0
        return self.state, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if self.state == 1:
            return self.state, self.np_random.normal(-0.1, 1), True, False, {}
        self.state = int(action < 5)
        return self.state, 0.0, self.state == 0, False, {}


class Script(NamedTuple):
    """An episode: its states, whatever the actions. No action is taken in the last one."""

    states: Sequence[int]
    terminates: bool


class Scripted(gym.Env):
    """Repeats fixed episodes in turn, so that every value can be computed by hand. States are one-hot vectors.

    :param rewards: The reward of each action, with a row per state.
    """

    def __init__(self, rewards: Sequence[Sequence[float]], scripts: Sequence[Script]) -> None:
        self.rewards, self.scripts, self.observations = rewards, scripts, np.eye(len(rewards), dtype=np.float32)
        self.observation_space = spaces.Box(0.0, 1.0, (len(rewards),))
        self.action_space = spaces.Discrete(len(rewards[0]))
        self.episodes = self.steps = 0

    def action_masks(self) -> np.ndarray:
        """Every action is legal."""
        return np.ones(len(self.rewards[0]), bool)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.script, self.steps = self.scripts[self.episodes % len(self.scripts)], 0
        self.episodes += 1
        return self.observations[self.script.states[0]].copy(), {}

    def step(self, action: int) -> Step:
        states, terminates = self.script
        reward = self.rewards[states[self.steps]][action]
        self.steps += 1
        is_done = self.steps == len(states) - 1
        return (
            self.observations[states[self.steps]].copy(),
            reward,
            is_done and terminates,
            is_done and not terminates,
            {},
        )


gym.register("OneState-v0", f"{__name__}:OneState", max_episode_steps=200)
gym.register("DeadlyTriad-v0", f"{__name__}:DeadlyTriad")
gym.register("MaximizationBias-v0", f"{__name__}:MaximizationBias")
