"""Each way of ending an episode leads Q-learning to a known value: one state, reward 1, gamma 0.99, 200 steps."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from sb3_dqn_lessons import LessonDQN
from sb3_dqn_lessons.wrappers import FiniteHorizon, TimeLimitAsTruncation, TruncationAsTermination


@pytest.mark.parametrize(
    ("wrap", "expected"),
    [
        (TruncationAsTermination, 1 / (1 - 0.99 * 199 / 200)),  # 66.89
        (lambda env: TimeLimitAsTruncation(TruncationAsTermination(env)), 1 / (1 - 0.99)),  # 100
        (FiniteHorizon, (1 - 0.99**200) / (1 - 0.99)),  # 86.60
    ],
    ids=["mistake", "repaired", "deadline"],
)
def test_training_reaches_the_known_value(wrap, expected):
    env = wrap(gym.make("sb3_dqn_lessons.probes:OneState-v0"))
    first_observation, _ = env.reset()
    model = LessonDQN(
        "MlpPolicy",
        env,
        loss="mse",
        max_grad_norm=None,
        learning_rate=lambda remaining: 0.1 * remaining,
        # Each batch is then one whole episode, so there is no sampling noise to average out.
        replay=False,
        batch_size=200,
        learning_starts=200,
        train_freq=1,
        target_update_interval=10,
        policy_kwargs={"net_arch": [16], "activation_fn": torch.nn.Tanh},
        seed=0,
    ).learn(20_000)
    assert model.q_values(np.array([first_observation])).item() == pytest.approx(expected, abs=0.05)
