import gymnasium as gym
import numpy as np
import pytest
from callback_toys import (
    ALGORITHMS,
    ConstantEnv,
    ScheduledCallback,
    make_action_setter,
    make_frozen_model,
    make_small_model,
    read_scalars,
    set_output,
    set_value,
)
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_dqn_lessons.callbacks import HealthCallback


def collect_findings(model, steps=32, events=None):
    health = HealthCallback(check_freq=16, verbose=0)
    model.learn(steps, [ScheduledCallback(events or {}), health])
    return {finding.kind: finding for finding in health.findings}


def make_healthy_model(algorithm, **toy):
    extra = {DQN: {"target_update_interval": 1}, SAC: {"ent_coef": 0.0}}.get(algorithm, {})
    return make_frozen_model(algorithm, ConstantEnv(continuous=algorithm is not DQN, **toy), **extra)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_value_is_reported_only_beyond_the_margin(algorithm):
    model = make_healthy_model(algorithm)
    set_value(model, 100)
    assert collect_findings(model) == {}
    found = collect_findings(make_healthy_model(algorithm), events={20: lambda model: set_value(model, 200)})
    assert list(found) == ["value-bound"] and found["value-bound"].timestep == 32
    assert "At step 32, the median predicted value is 200" in found["value-bound"]
    assert "0 to 100" in found["value-bound"]


@pytest.mark.parametrize(
    ("reward", "value", "alarm"),
    [(-1, -100, False), (-1, -200, True), (-1, 80, True), (0, 2, False), (0, 1e3, True), (1e-5, 0.5, False)],
)
def test_the_bound_follows_the_rewards(reward, value, alarm):
    model = make_healthy_model(DQN, reward=reward)
    set_value(model, value)
    assert ("value-bound" in collect_findings(model)) == alarm


def test_temporary_overshoot_is_not_reported():
    assert (
        collect_findings(
            make_healthy_model(DQN), events={10: lambda m: set_value(m, 170), 20: lambda m: set_value(m, 120)}
        )
        == {}
    )
    assert (
        collect_findings(make_healthy_model(DQN), events={10: lambda m: set_value(m, 170)})["value-bound"].timestep
        == 32
    )
    assert (
        collect_findings(make_healthy_model(DQN), events={10: lambda m: set_value(m, 210)})["value-bound"].timestep
        == 16
    )


def test_the_bound_allows_for_entropy_normalized_rewards_and_no_discount():
    scaled_up = VecNormalize(DummyVecEnv([ConstantEnv]), training=False)
    scaled_up.ret_rms.var = 1 / 25
    soft = make_frozen_model(SAC, ConstantEnv(continuous=True), ent_coef=10.0)
    for model in [soft, make_frozen_model(PPO, scaled_up), make_frozen_model(PPO, ConstantEnv(), gamma=1.0)]:
        set_value(model, 500)
        assert collect_findings(model) == {}


def test_resumed_model_is_not_checked_before_rewards_are_observed():
    model = make_healthy_model(DQN).learn(16)
    set_value(model, 1000)
    assert collect_findings(model, 32) == {}
    assert collect_findings(model, 64)["value-bound"].timestep == 64


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_non_finite_reward_is_reported_at_its_step(bad):
    model = make_healthy_model(DQN)
    found = collect_findings(model, events={20: lambda model: setattr(model.env.envs[0].unwrapped, "reward", bad)})
    assert found["non-finite"].startswith("At step 21, the environment returned a reward")


def test_non_finite_observation_is_reported_before_ppo_raises(capsys):
    toy = ConstantEnv()
    space = gym.spaces.Dict(x=toy.observation_space)
    env = gym.wrappers.TransformObservation(toy, lambda x: {"x": x * np.nan if toy.t == 3 else x}, space)
    with pytest.raises((ValueError, RuntimeError), match=r"logits|probability"):  # torch.compile turns validation off
        make_small_model(PPO, env, policy="MultiInputPolicy").learn(16, HealthCallback())
    assert "At step 3, the environment returned an observation that is NaN" in capsys.readouterr().out


def test_non_finite_terminal_observation_is_reported():
    toy = ConstantEnv(terminates=True)
    env = gym.wrappers.TransformObservation(toy, lambda x: x * np.nan if toy.t == 5 else x, None)
    assert collect_findings(make_small_model(PPO, env))["non-finite"].timestep == 5


def test_non_finite_weights_are_reported():
    found = collect_findings(make_healthy_model(DQN), events={16: lambda model: set_output(model.q_net, np.nan)})
    assert found["non-finite"].startswith("At step 16, the weights q_net.q_net.2.bias")


@pytest.mark.parametrize(("n_dead", "alarm"), [(8, False), (15, True), (16, True)])
def test_dormant_units_are_counted(tmp_path, n_dead, alarm):
    model = make_frozen_model(TD3, ConstantEnv(continuous=True), tensorboard_log=str(tmp_path))
    for layer in (model.actor.mu[0], model.critic.qf0[0], model.critic.qf1[0]):
        layer.bias.data[:] = 5
    model.critic.qf1[0].bias.data[:n_dead] = -5
    found = collect_findings(model)
    assert ("layer critic.qf1.1" in found.get("dormant", "")) == alarm
    assert read_scalars(tmp_path)["health/dormant_share"][0] == (16, n_dead / 16)
    assert not any(module._forward_hooks for module in model.policy.modules())


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({"learning_starts": 32}, "no-updates"),
        ({"gradient_steps": 0}, "no-updates"),
        ({"target_update_interval": 10_000}, "few-target-copies"),
        ({"target_update_interval": 1, "tau": 0.005}, "few-target-copies"),
    ],
)
def test_insufficient_budget_is_reported_before_the_first_step(settings, kind):
    model = make_small_model(DQN, ConstantEnv(), **settings)
    assert {kind: finding.timestep for kind, finding in collect_findings(model).items()} == {kind: 0}
    assert (model._n_updates == 0) == (kind == "no-updates")


def test_sufficient_budget_is_not_reported():
    assert (
        collect_findings(make_small_model(TD3, ConstantEnv(continuous=True), learning_starts=30), steps=30) == {}
    )  # The rollout runs to 32.
    model = make_small_model(DQN, ConstantEnv())
    model.target_network = False
    assert collect_findings(model) == {}


def test_churn_is_logged_without_a_finding(tmp_path):
    model = make_frozen_model(DQN, ConstantEnv(), target_update_interval=1, tensorboard_log=str(tmp_path))
    assert collect_findings(model, 52, {1: make_action_setter(0), 40: make_action_setter(1)}) == {}
    assert read_scalars(tmp_path)["health/policy_churn"] == [(32, 0), (48, 1), (52, 0)]
