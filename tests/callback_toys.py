"""Environments and models whose returns and values can be computed by hand."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import BaseCallback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ALGORITHMS = [DQN, PPO, A2C, SAC, TD3, DDPG]


class ConstantEnv(gym.Env):
    """One state. Each step pays ``reward + bonus * action``; an episode has ``length`` steps."""

    def __init__(self, length=5, reward=1.0, bonus=0.0, terminates=False, continuous=False):
        self.observation_space = spaces.Box(-10, 10, (1,))
        self.action_space = spaces.Box(-2, 2, (1,)) if continuous else spaces.Discrete(3)
        self.length, self.reward, self.bonus, self.terminates = length, reward, bonus, terminates
        self.seeds, self.closed = [], False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        self.t = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.t += 1
        is_last_step = self.t == self.length
        reward = self.reward + self.bonus * np.asarray(action).item()
        return (
            np.ones(1, np.float32),
            reward,
            is_last_step and self.terminates,
            is_last_step and not self.terminates,
            {},
        )

    def close(self):
        self.closed = True


class ScheduledCallback(BaseCallback):
    """Call ``events[step](model)`` at those steps."""

    def __init__(self, events):
        super().__init__()
        self.events = events

    def _on_step(self):
        self.events.get(self.num_timesteps, lambda model: None)(self.model)
        return True


def make_small_model(algorithm, env, **overrides):
    """A model that updates within a few dozen steps."""
    settings = {"seed": 0, "device": "cpu", "policy_kwargs": {"net_arch": [16]}}
    if algorithm is PPO:
        settings |= {"n_steps": 16, "batch_size": 16, "n_epochs": 1}
    elif algorithm is not A2C:
        settings |= {"learning_starts": 10, "batch_size": 8, "buffer_size": 500, "train_freq": 4}
    return algorithm(overrides.pop("policy", "MlpPolicy"), env, **settings | overrides)


def make_frozen_model(algorithm, env, **overrides):
    """A model whose weights change only when a test changes them."""
    return make_small_model(algorithm, env, learning_rate=0.0, **overrides)


def set_output(network, value):
    last = [module for module in network.modules() if isinstance(module, torch.nn.Linear)][-1]
    with torch.no_grad():
        last.weight.zero_()
        last.bias.copy_(torch.as_tensor(value))


def set_value(model, value):
    """Make the model's critic predict ``value`` everywhere."""
    if isinstance(model, DQN):
        set_output(model.q_net, value)
    elif isinstance(model, PPO | A2C):
        set_output(model.policy.value_net, value)
    else:
        for critic in model.critic.q_networks:
            set_output(critic, value)


def make_action_setter(action):
    return lambda model: set_output(model.q_net, np.eye(3)[action])


def read_scalars(directory):
    """Read a TensorBoard run back as {tag: [(step, value), ...]}."""
    events = EventAccumulator(str(next(directory.glob("*_1")))).Reload()
    return {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
