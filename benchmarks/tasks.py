"""Tasks that played no part in tuning `steady`, written as people write their own."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

type Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


def make_discretized_env(env_id: str, action_count: int) -> gym.Env:
    """Return a task of continuous control with ``action_count`` evenly spaced actions."""
    env = gym.make(env_id)
    levels = np.linspace(env.action_space.low, env.action_space.high, action_count)  # type: ignore[attr-defined]
    return gym.wrappers.TransformAction(env, levels.__getitem__, spaces.Discrete(action_count))


def make_car_with_fuel() -> gym.Env:
    """A sparse reward with a cost per action: the flag pays 100, a push costs 0.1, and doing nothing scores 0."""
    return make_discretized_env("MountainCarContinuous-v0", 3)


def make_pendulum() -> gym.Env:
    """Discretised control."""
    return make_discretized_env("Pendulum-v1", 5)


class Shop(gym.Env):
    """Stock ordering for 30 days, with rewards in the thousands. An order arrives at once, and lost sales are lost."""

    MAX_STOCK, PRICE, COST, DELIVERY, STORAGE, MEAN_DEMAND, DAYS = 20, 900, 500, 1_000, 50, 4, 30

    def __init__(self) -> None:
        self.observation_space, self.action_space = spaces.Box(0, self.MAX_STOCK, (1,)), spaces.Discrete(6)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.stock = self.day = 0
        return np.array([self.stock], np.float32), {}

    def step(self, action: int) -> Step:
        ordered = 3 * int(action)
        stock = min(self.stock + ordered, self.MAX_STOCK)
        sold = min(stock, int(self.np_random.poisson(self.MEAN_DEMAND)))
        self.stock, self.day = stock - sold, self.day + 1
        reward = self.PRICE * sold - self.COST * ordered - self.DELIVERY * (ordered > 0) - self.STORAGE * self.stock
        return np.array([self.stock], np.float32), reward, False, self.day == self.DAYS, {}


class TicTacToe(gym.Env):
    """A small board, with masks. The agent moves first, against random play. A win pays 1 and a loss -1."""

    LINES = np.array([[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 3, 6], [1, 4, 7], [2, 5, 8], [0, 4, 8], [2, 4, 6]])

    def __init__(self) -> None:
        self.observation_space, self.action_space = spaces.Box(-1, 1, (9,)), spaces.Discrete(9)

    def action_masks(self) -> np.ndarray:
        return self.board == 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.board = np.zeros(9, np.float32)
        return self.board.copy(), {}

    def step(self, action: int) -> Step:
        for player in 1, -1:
            self.board[action if player == 1 else self.np_random.choice(np.flatnonzero(self.board == 0))] = player
            won = bool((self.board[self.LINES].sum(axis=1) == 3 * player).any())
            if won or self.board.all():
                return self.board.copy(), player * won, True, False, {}
        return self.board.copy(), 0.0, False, False, {}
