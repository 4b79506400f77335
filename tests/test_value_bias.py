from functools import partial

import numpy as np
import pytest
from callback_toys import ConstantEnv, make_frozen_model, read_scalars, set_output, set_value
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_dqn_lessons.callbacks import ValueBiasCallback
from sb3_dqn_lessons.callbacks.value_bias import compute_value_errors


def measure_bias(model, env, **options):
    bias = ValueBiasCallback(env, **options)
    model.learn(1, bias)
    return bias.measurements[-1]


@pytest.mark.parametrize("algorithm", [DQN, PPO, A2C, SAC, TD3, DDPG])
@pytest.mark.parametrize("value", [100, 120])
def test_truncation_adds_no_bias(algorithm, value):
    env = partial(ConstantEnv, length=200, continuous=algorithm is not DQN)
    model = make_frozen_model(algorithm, env(), **{"ent_coef": 0.0} if algorithm is SAC else {})
    set_value(model, value)
    assert measure_bias(model, env)[1:] == pytest.approx((value, 100, value - 100), abs=1e-6)


@pytest.mark.parametrize("env", [ConstantEnv(length=None), DummyVecEnv([partial(ConstantEnv, length=30)] * 7)])
def test_step_cap_and_vec_env_truncation_are_bootstrapped(env):
    model = make_frozen_model(DQN, ConstantEnv())
    set_value(model, [3.0, 120.0, 7.0])
    assert measure_bias(model, env).bias == pytest.approx(20)


def test_a_termination_ends_the_return():
    model = make_frozen_model(DQN, ConstantEnv(), gamma=0.5)
    set_value(model, 2.0)
    assert measure_bias(model, partial(ConstantEnv, length=3, terminates=True)).obtained == pytest.approx(
        (1.75 + 1.5 + 1) / 3
    )


@settings(deadline=None, derandomize=True, max_examples=50)
@given(st.lists(st.floats(-5, 5), min_size=3, max_size=40), st.floats(0.1, 0.999), st.floats(-9, 9), st.booleans())
def test_a_constant_offset_from_the_true_values_is_recovered(rewards, gamma, offset, terminated):
    true = np.array([sum(gamma**k * r for k, r in enumerate(rewards[t:])) for t in range(len(rewards))])
    seen = slice(None if terminated else len(rewards) // 2 + 1)
    errors, shares = compute_value_errors(true[seen] + offset, np.array(rewards)[seen], gamma, terminated)
    assert errors.sum() / shares.sum() == pytest.approx(offset, abs=1e-6)


def test_truncated_episode_is_ignored_without_discount():
    assert np.isnan(measure_bias(make_frozen_model(DQN, ConstantEnv(), gamma=1.0), ConstantEnv).bias)


def test_an_on_policy_critic_is_compared_with_the_sampled_policy():
    env = partial(ConstantEnv, length=200, reward=0.0, bonus=1.0)
    model = make_frozen_model(PPO, env(), gamma=0.9)
    set_output(model.policy.action_net, np.log([0.5, 0.25, 0.25]))  # The greedy action earns nothing.
    set_value(model, 7.5)
    assert measure_bias(model, env, n_eval_episodes=20).bias == pytest.approx(0, abs=0.4)


def test_sacs_return_includes_its_entropy_bonus():
    env = partial(ConstantEnv, length=200, continuous=True)
    model = make_frozen_model(SAC, env(), gamma=0.9, ent_coef=0.5)
    set_output(model.actor.mu, 0.0)
    set_output(model.actor.log_std, -3.0)
    normal = stats.norm(scale=np.exp(-3))
    entropy = normal.entropy() + normal.expect(lambda x: np.log1p(-(np.tanh(x) ** 2)), lb=-1, ub=1)
    set_value(model, (1 + 0.9 * 0.5 * entropy) / 0.1)  # About 2.9, against 10 without the bonus.
    assert measure_bias(model, env, n_eval_episodes=20).bias == pytest.approx(0, abs=0.2)


def test_the_lower_critic_is_read_at_the_scaled_action():
    env = partial(ConstantEnv, continuous=True)
    model = make_frozen_model(TD3, env(), policy_kwargs={"net_arch": []})
    set_output(model.actor.mu, np.arctanh(0.5))  # An action of 1 in a range of 2.
    set_value(model, 50.0)
    model.critic.qf1[0].weight.data[0, 1] = -10
    assert measure_bias(model, env).predicted == pytest.approx(45)


def test_normalized_rewards_are_reported_in_the_environments_units():
    env = VecNormalize(DummyVecEnv([ConstantEnv]), training=False)
    env.ret_rms.var = 25.0
    model = make_frozen_model(PPO, env)
    set_value(model, 120 / 5)
    assert measure_bias(model, ConstantEnv)[1:] == pytest.approx((120, 100, 20), rel=1e-5)


def test_logs_on_schedule_and_at_the_end(tmp_path):
    model = make_frozen_model(DQN, DummyVecEnv([ConstantEnv] * 2), tensorboard_log=str(tmp_path))
    set_value(model, 120)
    bias = ValueBiasCallback(ConstantEnv, eval_freq=15)
    assert bias.last_bias is None
    model.learn(40, bias)
    bias.on_training_end()
    logged = read_scalars(tmp_path)
    for tag, value in {"predicted": 120, "obtained": 100, "bias": 20}.items():
        np.testing.assert_allclose(logged[f"value/{tag}"], [(16, value), (30, value), (40, value)])
    assert bias.last_bias == pytest.approx(20)


def test_rejects_the_training_environment():
    model = make_frozen_model(DQN, ConstantEnv())
    with pytest.raises(ValueError, match="is the training environment"):
        measure_bias(model, model.get_env())
