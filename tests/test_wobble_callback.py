import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_dqn_lessons.callbacks import BestModelCallback, WobbleCallback, measure_wobble

CURVE = np.random.default_rng(0).normal([100] * 100 + [40] * 50 + [100] * 50, 10).round().tolist()


class Scripted(gym.Env):
    """One-step episodes that pay the given returns in turn."""

    observation_space = spaces.Box(0.0, 1.0, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, returns):
        self.returns = iter(returns)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), next(self.returns), True, False, {}


def make_idle_model(returns, **arguments):
    return DQN("MlpPolicy", Scripted(returns), buffer_size=500, learning_starts=500, train_freq=1, **arguments)


def read_logged_values(directory, tag):
    return [(event.step, event.value) for event in EventAccumulator(str(directory / "DQN_1")).Reload().Scalars(tag)]


def test_online_equals_offline_and_reaches_tensorboard(tmp_path):
    seen = []
    wobble = WobbleCallback(on_dip=seen.append)
    make_idle_model(CURVE, tensorboard_log=str(tmp_path)).learn(200, wobble)
    assert wobble.report == measure_wobble(CURVE)
    assert [dip.start for dip in seen] == [100]
    means = np.convolve(CURVE, np.ones(25) / 25, "valid")
    expected = np.column_stack([range(25, 201), np.maximum.accumulate(means) - means])
    np.testing.assert_allclose(read_logged_values(tmp_path, "wobble/drawdown"), expected, atol=1e-4)
    assert read_logged_values(tmp_path, "wobble/dips")[-1] == (200, 1)


def test_the_hook_can_stop_training():
    wobble = WobbleCallback(on_dip=lambda dip: False)
    assert make_idle_model(CURVE).learn(200, wobble).num_timesteps == wobble.report.dips[0].detected + 1 < 125


def test_a_resumed_run_reports_the_whole_curve_and_no_old_dip_again():
    wobble = WobbleCallback(earlier_returns=CURVE[:130], on_dip=lambda dip: False)
    make_idle_model(CURVE[130:]).learn(70, wobble)
    assert wobble.report == measure_wobble(CURVE)


@pytest.mark.parametrize("order", [1, -1])
def test_evaluations_are_read_in_either_callback_order(order, tmp_path):
    scores = [5.0, 9.0, 7.0, 2.0]
    best = BestModelCallback(Scripted(scores), None, eval_freq=10, n_eval_episodes=1, n_final_episodes=0)
    wobble = WobbleCallback(window=1, evaluations=best)
    make_idle_model(CURVE, tensorboard_log=str(tmp_path)).learn(
        35, [best, wobble, WobbleCallback(prefix="training/")][::order]
    )
    assert wobble.report == measure_wobble(scores, 1, unit="evaluation")
    assert read_logged_values(tmp_path, "wobble/drawdown") == [(10, 0), (20, 0), (30, 2), (35, 7)]
    assert len(read_logged_values(tmp_path, "training/drawdown")) == 11


def test_evaluations_that_never_run_are_rejected():
    with pytest.raises(ValueError, match="Pass both"):
        make_idle_model(CURVE).learn(5, WobbleCallback(evaluations=BestModelCallback("CartPole-v1", None)))


def test_nan_return_is_skipped_with_a_warning():
    wobble = WobbleCallback(window=1)
    with pytest.warns(RuntimeWarning, match="nan"):
        make_idle_model([3.0, np.nan, 1.0]).learn(3, wobble)
    assert wobble.report == measure_wobble([3, 1], 1)


@pytest.mark.parametrize("algorithm", [DQN, PPO, A2C, SAC, TD3, DDPG])
def test_callback_leaves_weights_unchanged(algorithm):
    def train_weights(callback):
        env = gym.make("CartPole-v1" if algorithm is DQN else "Pendulum-v1", max_episode_steps=4)
        off_policy = {"buffer_size": 100, "learning_starts": 8, "batch_size": 8}
        arguments = {PPO: {"n_steps": 8, "batch_size": 8, "n_epochs": 1}, A2C: {"n_steps": 8}}.get(
            algorithm, off_policy
        )
        model = algorithm("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [8]}, **arguments)
        return torch.nn.utils.parameters_to_vector(model.learn(24, callback).policy.parameters())

    wobble = WobbleCallback(window=2)
    assert torch.equal(train_weights(wobble), train_weights(None))
    assert wobble.report.count == 6
