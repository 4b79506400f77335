from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from callback_toys import ConstantEnv, make_frozen_model, read_scalars, set_output
from sb3_contrib import ARS, QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

from sb3_dqn_lessons import LessonDQN
from sb3_dqn_lessons.callbacks import BestModelCallback, HealthCallback, ValueBiasCallback, WobbleCallback, evaluate

OFF_POLICY = {"learning_starts": 16, "batch_size": 8, "buffer_size": 100, "train_freq": 8}
ON_POLICY = {"n_steps": 8, "batch_size": 16}
SETTINGS = {
    QRDQN: OFF_POLICY | {"target_update_interval": 1},
    TQC: OFF_POLICY,
    CrossQ: OFF_POLICY,
    TRPO: ON_POLICY | {"n_critic_updates": 1},
    MaskablePPO: ON_POLICY | {"n_epochs": 1},
    RecurrentPPO: ON_POLICY | {"n_epochs": 1},
}


class OneLegal(ConstantEnv):
    """Pays the action's number, and allows only ``step % 3``."""

    def __init__(self):
        super().__init__(length=4, reward=0.0, bonus=1.0)

    def action_masks(self):
        return np.arange(3) == self.t % 3


class InInfo(gym.Env):
    """The same task, with the mask where Gymnasium's Taxi has it."""

    def __init__(self):
        self.task = OneLegal()
        self.observation_space, self.action_space = self.task.observation_space, self.task.action_space

    def reset(self, **arguments):
        return self.task.reset()[0], {"action_mask": self.task.action_masks().astype(np.int8)}

    def step(self, action):
        return *self.task.step(action)[:4], {"action_mask": self.task.action_masks().astype(np.int8)}


def build_model(algorithm, make, **overrides):
    recurrent = algorithm is RecurrentPPO
    network = {"net_arch": [16]} | ({"lstm_hidden_size": 8} if recurrent else {})
    policy, env = "MlpLstmPolicy" if recurrent else "MlpPolicy", DummyVecEnv([make] * 2)
    return algorithm(policy, env, seed=0, device="cpu", policy_kwargs=network, **SETTINGS[algorithm] | overrides)


def make_task(algorithm):
    return (
        OneLegal if algorithm is MaskablePPO else partial(ConstantEnv, bonus=0.5, continuous=algorithm in (TQC, CrossQ))
    )


@pytest.mark.parametrize("algorithm", SETTINGS)
def test_callbacks_leave_training_bit_identical(algorithm, tmp_path):
    make = make_task(algorithm)
    best, bias = BestModelCallback(make, tmp_path, 20, 2, n_final_episodes=2), ValueBiasCallback(make, 20, 1)
    wobble, health = WobbleCallback(2), HealthCallback(20)
    watched = build_model(algorithm, make).learn(48, [best, bias, wobble, health])
    torch.testing.assert_close(
        watched.policy.state_dict(), build_model(algorithm, make).learn(48).policy.state_dict(), rtol=0, atol=0
    )
    assert (len(best.evaluations), len(bias.measurements), health.skipped) == (3, 3, {})
    assert wobble.report.count >= 8


@pytest.mark.parametrize("algorithm", SETTINGS)
def test_each_critic_is_read(algorithm):
    make = partial(ConstantEnv, continuous=algorithm in (TQC, CrossQ))
    soft = {"ent_coef": 0.0} if algorithm in (TQC, CrossQ) else {}
    model = build_model(algorithm, make, learning_rate=0.0, **soft)
    heads = model.critic.q_networks if soft else [model.quantile_net if algorithm is QRDQN else model.policy.value_net]
    for head in heads:
        set_output(head, 300.0)
    bias, health = ValueBiasCallback(make), HealthCallback(verbose=0)
    model.learn(32, [bias, health], **{"use_masking": False} if algorithm is MaskablePPO else {})
    assert bias.measurements[-1][1:] == pytest.approx((300, 100, 200), rel=1e-4)
    assert [finding.kind for finding in health.findings] == ["value-bound"]


def test_recurrent_critic_receives_its_hidden_states(tmp_path):
    make = partial(ConstantEnv, length=4, terminates=True)
    model = build_model(RecurrentPPO, make, learning_rate=0.0, tensorboard_log=str(tmp_path))
    bias = ValueBiasCallback(make)
    model.learn(16, [bias, HealthCallback(100)])  # At this rate it samples a state at every step.
    algorithm_settings = model.rollout_buffer.values.ravel()  # Four whole episodes, as training valued them.
    assert np.ptp(algorithm_settings) > 1e-3
    assert bias.measurements[-1].predicted == pytest.approx(algorithm_settings.mean(), abs=1e-6)
    assert read_scalars(tmp_path)["health/value"][0][1] == pytest.approx(np.median(algorithm_settings), abs=1e-6)


@pytest.mark.parametrize("env", [OneLegal, InInfo, DummyVecEnv([OneLegal] * 2), VecMonitor(DummyVecEnv([InInfo] * 2))])
def test_masks_come_from_the_method_or_the_info(env):
    assert evaluate(build_model(MaskablePPO, OneLegal), env, 3, max_envs=2).tolist() == [0 + 1 + 2 + 0] * 3


def test_masks_are_required_where_training_had_them_and_withheld_from_an_unmasked_model():
    model = build_model(MaskablePPO, OneLegal)
    with pytest.raises(ValueError, match="provides none"):
        evaluate(model, ConstantEnv)
    set_output(model.policy.action_net, [0.0, 0.0, 9.0])
    model.masked = False
    assert evaluate(model, OneLegal, 1).tolist() == [8]


@pytest.mark.parametrize("make", [OneLegal, InInfo])
def test_callbacks_pass_masks_to_lesson_dqn(make, tmp_path):
    model = make_frozen_model(LessonDQN, make(), masked=True, target_update_interval=1, tensorboard_log=str(tmp_path))
    set_output(model.q_net, [1.0, 2.0, 900.0])
    best, health = BestModelCallback(make, None, n_final_episodes=1), HealthCallback(100)
    model.learn(32, [best, health, ValueBiasCallback(make)])
    assert (best.fresh_score, health.findings) == (3, [])
    assert read_scalars(tmp_path)["health/value"] == [(32, 1.5)]  # The median of 1, 2, 900 and 1.


def test_ars_is_evaluated_or_rejected_with_a_message():
    best = BestModelCallback(ConstantEnv, None, n_final_episodes=2)
    ARS("LinearPolicy", ConstantEnv(), n_delta=1).learn(10, best)
    assert best.fresh_score == 5
    for callback in WobbleCallback(), HealthCallback(), ValueBiasCallback(ConstantEnv):
        with pytest.raises(TypeError, match="ARS"):
            ARS("LinearPolicy", ConstantEnv(), n_delta=1).learn(10, callback)


def test_skipped_check_warns():
    health = HealthCallback()
    with pytest.warns(UserWarning, match="cannot run its value-bound check: with gamma 1"):
        PPO("MlpPolicy", ConstantEnv(), n_steps=8, batch_size=8, n_epochs=1, gamma=1.0, device="cpu").learn(8, health)
    assert list(health.skipped) == ["value-bound"]
