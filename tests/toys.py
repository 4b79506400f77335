"""Small environments and helpers for the agent's tests."""

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger

from sb3_dqn_lessons import LessonDQN

ENGINES = ["compiled", "torch"]
TAXI_ID = next(name for name in gym.registry if name.startswith("Taxi"))  # its version depends on Gymnasium's
SMALL_SETTINGS = {
    "learning_starts": 20,
    "batch_size": 8,
    "buffer_size": 500,
    "train_freq": 1,
    "target_update_interval": 15,
}


class Counter(gym.Env):
    """The observation is [steps ever taken, steps in this episode], and the reward is the first of those."""

    observation_space = spaces.Box(0, np.inf, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=7, terminates=False, first=0):
        self.length, self.terminates, self.total = length, terminates, first

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.array([self.total, 0], np.float32), {}

    def step(self, action):
        self.total, self.t = self.total + 1, self.t + 1
        end = self.t == self.length
        return (
            np.array([self.total, self.t], np.float32),
            self.total,
            end and self.terminates,
            end and not self.terminates,
            {},
        )


class Noise(gym.Env):
    """Random observations and rewards over any spaces."""

    def __init__(self, observation_space, action_space=None):
        self.observation_space, self.action_space = observation_space, action_space or spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        sample = self.np_random.random()
        return self.observation_space.sample(), self.np_random.normal(0, 2), sample < 0.1, sample > 0.9, {}


class Corridor(gym.Env):
    """Three cells. Action 1 moves on and pays 1 on leaving the last; action 0 quits for nothing."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = 0
        return 0, {}

    def step(self, action):
        self.cell += int(action)
        return min(self.cell, 2), float(self.cell == 3), bool(action == 0 or self.cell == 3), False, {}


class EachStep(BaseCallback):
    """Calls a function with the callback on every step, and stops if it returns False."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def _on_step(self):
        return self.function(self) is not False


def make_small_model(env="CartPole-v1", algorithm=LessonDQN, policy="MlpPolicy", **settings):
    model = algorithm(policy, env, **(SMALL_SETTINGS | {"seed": 0, "device": "cpu"} | settings))
    model.set_logger(Logger(None, []))
    return model


def get_weights(network):
    return th.cat([parameter.detach().flatten() for parameter in network.parameters()]).cpu().numpy()


def record_batches(model):
    """Return a list that fills with the batch of every update."""
    batches, targets = [], model.td_targets

    def record_batch(batch):
        batches.append(batch)
        return targets(batch)

    model.td_targets = record_batch
    return batches
