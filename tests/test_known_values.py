"""Train on toy tasks whose true values are known."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from test_saving import COMBINATIONS
from toys import Corridor, make_small_model

from sb3_dqn_lessons.callbacks import evaluate
from sb3_dqn_lessons.probes import DeadlyTriad, OneState

SETTINGS = {
    "learning_rate": lambda left: 0.01 * left,
    "batch_size": 32,
    "policy_kwargs": {"net_arch": [16]},
    "loss": "mse",
}


@pytest.mark.parametrize("switches", COMBINATIONS, ids=lambda switches: "+".join(switches))
def test_every_combination_learns_the_corridor(switches):
    model = make_small_model(Corridor(), gamma=0.8, exploration_final_eps=0.2, **SETTINGS, **switches).learn(1500)
    # Several steps at once include the explorer's mistakes: each later move is made 9 times in 10.
    onward = 0.8 * (0.9 if "n_steps" in switches else 1)
    np.testing.assert_allclose(model.q_values(np.arange(3)), [[0, onward**2], [0, onward], [0, 1]], atol=0.07)


class Coin(OneState):
    """One step that pays 4 one time in four, and otherwise -1."""

    def step(self, action):
        return np.ones(1, np.float32), 4.0 if self.np_random.random() < 0.25 else -1.0, True, False, {}


def test_the_distribution_of_a_coin_is_learned():
    model = make_small_model(Coin(), distributional=True, n_atoms=6, buffer_size=3000, **SETTINGS).learn(3000)
    assert model.q_net.q_net[-1].atoms.tolist() == [-1, 0, 1, 2, 3, 4]
    np.testing.assert_allclose(
        model.q_net.q_net[:-1](th.ones(1, 1)).softmax(1).detach()[0], [0.75, 0, 0, 0, 0, 0.25], atol=0.03
    )


def test_importance_weights_undo_the_bias_of_prioritised_replay():
    settings = SETTINGS | {"learning_rate": lambda left: 0.01 * (1 - (1 - left) * 10**9 / 4000)}

    def compute_bias(beta):
        model = make_small_model(
            Coin(), prioritized=True, priority_alpha=1, priority_beta=beta, buffer_size=4000, **settings
        )
        model.learn(10**9, lambda *_: model.num_timesteps < 4000)  # The budget is so long that beta stays constant.
        return model.q_values(np.ones(1)).item() - model.replay_buffer.rewards.mean()

    assert abs(compute_bias(1)) < 0.1
    assert compute_bias(0) > 0.4


@pytest.mark.parametrize("reward", [50, -0.01])
def test_the_default_support_fits_any_scale_of_reward(reward):
    with warnings.catch_warnings(action="error"):
        model = make_small_model(OneState(reward), distributional=True, gamma=0.9, **SETTINGS).learn(1500)
    assert model.q_values(np.ones(1)).item() == pytest.approx(10 * reward, rel=0.02)


def test_a_support_that_is_too_narrow_is_reported():
    with pytest.warns(RuntimeWarning, match="outside support"):
        make_small_model(OneState(), distributional=True, support=(0, 10), **SETTINGS).learn(600)


def test_the_triad_grows_by_the_textbook_factor():
    network = {"net_arch": [], "optimizer_class": th.optim.SGD}
    model = make_small_model(
        DeadlyTriad(), target_network=False, loss="mse", max_grad_norm=None, learning_rate=0.05, policy_kwargs=network
    )
    layer = model.q_net.q_net[0]
    layer.bias.requires_grad_(False).zero_()
    first = layer.weight.item()
    model.learn(50)
    # The squared error's derivative is twice the error, so the textbook's rate is 0.1.
    assert layer.weight.item() == pytest.approx(first * (1 + 0.1 * (2 * 0.99 - 1)) ** 30, rel=1e-4)


class Spot(gym.Env):
    """A bright square in one of three columns of an image. Naming its column pays 1."""

    observation_space = spaces.Box(0, 255, (36, 36, 1), np.uint8)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.column, row = self.np_random.integers(3), self.np_random.integers(24)
        self.image = self.np_random.integers(40, size=(36, 36, 1), dtype=np.uint8)
        self.image[row : row + 10, 12 * self.column : 12 * self.column + 10] = 255
        return self.image, {}

    def step(self, action):
        return self.image, float(action == self.column), True, False, {}


def test_a_cnn_learns_from_pixels():
    model = make_small_model(Spot(), policy="CnnPolicy", learning_rate=1e-3, batch_size=16, exploration_final_eps=1)
    assert evaluate(model, Spot).mean() < 0.6
    assert evaluate(model.learn(200), Spot).mean() > 0.95
