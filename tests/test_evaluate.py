import random
from functools import partial
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pytest
import torch
from callback_toys import ConstantEnv, ScheduledCallback, make_small_model
from gymnasium import spaces
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_dqn_lessons.callbacks import evaluate
from sb3_dqn_lessons.callbacks.evaluation import track_progress


class RulePolicy:
    def __init__(self, choose=lambda observations: np.zeros(len(observations), int)):
        self.choose, self.seen = choose, []

    def predict(self, observations, deterministic):
        assert deterministic
        self.seen.append(observations)
        return self.choose(observations), None


def compute_reference_returns(choose, env_id, seeds):
    env, returns = gym.make(env_id), []
    for seed in seeds:
        (observation, _), total, over = env.reset(seed=seed), 0.0, False
        while not over:
            observation, reward, terminated, truncated, _ = env.step(choose(np.array([observation]))[0])
            total, over = total + reward, terminated or truncated
        returns.append(total)
    return returns


def choose_balancing_action(observations):
    return (observations[:, 2] > 0).astype(int)


@pytest.mark.parametrize(
    "env",
    [
        "CartPole-v1",
        partial(gym.make, "CartPole-v1"),
        gym.make("CartPole-v1"),
        make_vec_env("CartPole-v1", 3),
        partial(make_vec_env, "CartPole-v1", 16),
        VecNormalize(make_vec_env("CartPole-v1", 2), norm_obs=False),
    ],
)
def test_episode_i_starts_from_seed_plus_i_in_every_kind_of_environment(env):
    expected = compute_reference_returns(choose_balancing_action, "CartPole-v1", range(1000, 1011))
    assert len(set(expected)) > 5
    assert evaluate(RulePolicy(choose_balancing_action), env, 11, seed=1000, max_envs=4).tolist() == expected


def test_discrete_observations_and_actions():
    model = make_small_model(DQN, "FrozenLake-v1")
    expected = compute_reference_returns(
        lambda batch: model.predict(batch, deterministic=True)[0], "FrozenLake-v1", range(5)
    )
    assert evaluate(model, gym.make("FrozenLake-v1"), 5).tolist() == expected


def test_actions_that_do_not_start_at_zero_reach_the_environment_unchanged():
    env = ConstantEnv(reward=0.0, bonus=1.0)
    env.action_space = spaces.Discrete(3, start=-1)
    assert evaluate(RulePolicy(lambda batch: np.full(len(batch), -1)), env, 1).tolist() == [-5]


@pytest.mark.parametrize(("max_envs", "expected_env_count"), [(None, 1), (8, 8)])
def test_factory_builds_up_to_max_envs_and_closes_all(max_envs, expected_env_count):
    built = []

    def make_env():
        built.append(ConstantEnv(length=2))
        return built[-1]

    rule = RulePolicy()
    assert evaluate(rule, make_env, 400, max_envs=max_envs).tolist() == [2] * 400
    assert (len(built), len(rule.seen)) == (expected_env_count, 2 * 400 // expected_env_count)
    assert sorted(seed for env in built for seed in env.seeds) == list(range(400))
    assert all(env.closed for env in built)


@pytest.mark.parametrize(
    "make_source", [lambda env: env, lambda env: lambda: env, lambda env: partial(lambda pool: pool[0], [env])]
)
def test_a_shared_environment_runs_alone_and_stays_open(make_source):
    env = ConstantEnv()
    assert evaluate(RulePolicy(), make_source(env), 3).tolist() == [5, 5, 5]
    assert not env.closed


def test_an_endless_episode_is_capped_and_reported():
    with pytest.warns(UserWarning, match="2 of 2 evaluation episodes were capped at 10,000"):
        assert evaluate(RulePolicy(), partial(ConstantEnv, length=None), 2).tolist() == [10_000] * 2
    with pytest.warns(UserWarning, match="capped at 7"):
        assert evaluate(
            RulePolicy(), DummyVecEnv([partial(ConstantEnv, length=None)]), 1, max_episode_steps=7
        ).tolist() == [7]


@pytest.mark.filterwarnings("error")
def test_a_longer_limit_of_the_environment_is_respected():
    assert evaluate(RulePolicy(), gym.wrappers.TimeLimit(ConstantEnv(length=None), 10_500), 1).tolist() == [10_500]


@pytest.mark.parametrize("wrapped", [False, True])
def test_training_statistics_are_used_and_frozen(wrapped):
    trained = VecNormalize(make_vec_env("CartPole-v1"))
    trained.obs_rms.mean[:], trained.obs_rms.var[:] = 0.05, 4.0
    model = make_small_model(PPO, trained)
    model.predict = lambda batch, deterministic: (choose_balancing_action(batch), None)
    env = VecNormalize(make_vec_env("CartPole-v1", 2)) if wrapped else "CartPole-v1"
    expected = compute_reference_returns(lambda batch: choose_balancing_action(batch - 0.05), "CartPole-v1", range(6))
    assert expected != compute_reference_returns(choose_balancing_action, "CartPole-v1", range(6))
    assert evaluate(model, env, 6).tolist() == expected
    assert trained.obs_rms.count < 1
    if wrapped:
        assert env.training and env.norm_reward and not env.obs_rms.mean.any()


def test_loaded_model_uses_the_eval_env_statistics():
    env = VecNormalize(DummyVecEnv([ConstantEnv]))
    env.obs_rms.mean[:], env.obs_rms.var[:] = 5.0, 4.0
    rule = RulePolicy()
    assert evaluate(rule, env, 2).tolist() == [5, 5]
    np.testing.assert_allclose(rule.seen, -2.0)


def test_vec_normalize_inside_a_frame_stack():
    model = make_small_model(PPO, VecFrameStack(VecNormalize(DummyVecEnv([ConstantEnv])), 2))
    assert evaluate(model, VecFrameStack(VecNormalize(DummyVecEnv([ConstantEnv])), 2), 1).tolist() == [5]
    with pytest.raises(ValueError, match="VecNormalize at the same position"):
        evaluate(model, VecFrameStack(DummyVecEnv([ConstantEnv]), 2), 1)
    with pytest.raises(ValueError, match="same wrappers"):
        evaluate(model, ConstantEnv, 1)


def test_a_factory_of_stacked_channel_last_images():
    def make_pixel_env():
        space = spaces.Box(0, 255, (36, 36, 1), np.uint8)
        return gym.wrappers.TransformObservation(ConstantEnv(), lambda _: np.ones(space.shape, np.uint8), space)

    def make_env():
        return VecFrameStack(DummyVecEnv([make_pixel_env] * 2), 4)

    assert evaluate(make_small_model(DQN, make_env(), policy="CnnPolicy"), make_env, 3).tolist() == [5, 5, 5]


def test_atari_lives_are_not_reported_as_games():
    pytest.importorskip("ale_py")
    with pytest.raises(ValueError, match="terminal_on_life_loss"):
        evaluate(RulePolicy(), partial(make_atari_env, "BreakoutNoFrameskip-v4"))


def test_recurrent_policy_receives_its_previous_state():
    class Counter:
        def predict(self, observations, state=0, deterministic=False):
            return np.full(len(observations), state), state + 1

    assert evaluate(Counter(), partial(ConstantEnv, length=3, reward=0.0, bonus=1.0), 3, max_envs=2).tolist() == [
        3,
        3,
        3,
    ]


def test_global_generators_are_seeded_inside_and_untouched_outside():
    def sample_global_rngs():
        return random.random() + np.random.rand() + torch.rand(1).item()

    def seed_all(seed):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)

    def make_random_env():
        sample_global_rngs()
        return gym.wrappers.TransformReward(ConstantEnv(), lambda _: sample_global_rngs())

    seed_all(1)
    expected, first = sample_global_rngs(), evaluate(RulePolicy(), make_random_env, 2)
    seed_all(1)
    assert evaluate(RulePolicy(), make_random_env, 2).tolist() == first.tolist()
    assert sample_global_rngs() == expected


def test_factory_that_seeds_torch_does_not_reseed_accelerators():
    def make_env():
        torch.manual_seed(3)
        return ConstantEnv()

    with patch("torch.cuda.manual_seed_all") as seed_cuda, patch("torch.mps.manual_seed") as seed_mps:
        evaluate(RulePolicy(), make_env, 1)
        assert not seed_cuda.called and not seed_mps.called and not torch.cuda.is_initialized()
        make_env()
        assert seed_cuda.called and seed_mps.called


def test_progress_counts_steps_and_episodes():
    calls = []
    with track_progress(lambda *counts: calls.append(counts)):
        evaluate(RulePolicy(), partial(ConstantEnv, length=2), 3, max_envs=2)
    evaluate(RulePolicy(), ConstantEnv, 1)
    assert calls == [(2, 0, 3), (4, 2, 3), (5, 2, 3), (6, 3, 3)]


class DeclaredDeterministic(ConstantEnv):
    metadata = {"deterministic": True}  # noqa: RUF012


@pytest.mark.parametrize(
    ("env", "is_noisy_policy", "runs_once"),
    [
        (DeclaredDeterministic, False, True),
        (DeclaredDeterministic, True, False),
        (ConstantEnv, False, False),
        (lambda: gym.wrappers.StickyAction(DeclaredDeterministic(), 0.01), False, False),
        (lambda: gym.make(next(name for name in gym.registry if name.startswith("CliffWalking-")), 5), False, True),
        (lambda: make_vec_env(partial(gym.make, "FrozenLake-v1", 5, is_slippery=False)), False, True),
        (lambda: gym.make("FrozenLake-v1", 5), False, False),
        (lambda: gym.make("FrozenLake-v1", 5, is_slippery=False, desc=["SS", "FG"]), False, False),
    ],
)
def test_episode_is_repeated_unless_known_to_be_deterministic(env, is_noisy_policy, runs_once):
    model, step_counts = make_small_model(DQN, env()), []
    if is_noisy_policy:
        model.q_net.q_net.register_forward_hook(lambda _module, _inputs, q: q + torch.randn_like(q))
    with track_progress(lambda step_count, *_: step_counts.append(step_count)):
        returns = evaluate(model, env, 10)
    assert (step_counts[-1] <= 5) == runs_once
    assert returns.tolist() == [evaluate(model, env, 1, seed)[0] for seed in range(10)]


def test_the_training_environment_is_rejected_during_learn_and_reset_after_it():
    env = gym.make("CartPole-v1")
    model = make_small_model(DQN, env)
    with pytest.raises(ValueError, match="is the training environment"):
        model.learn(8, ScheduledCallback({4: lambda model: evaluate(model, env, 1)}))
    model.learn(4)
    evaluate(model, env, 1)
    model.learn(4, reset_num_timesteps=False)
    buffer = model.replay_buffer
    before, after = buffer.observations[: buffer.pos, 0], buffer.next_observations[: buffer.pos, 0]
    np.testing.assert_allclose(after[:, 0], before[:, 0] + 0.02 * before[:, 1], atol=1e-6)  # The cart's physics.


@pytest.mark.parametrize("bad", [{"n_episodes": 0}, {"n_episodes": 2.5}, {"seed": -1}, {"max_episode_steps": 0}])
def test_invalid_counts_are_rejected(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        evaluate(RulePolicy(), ConstantEnv, **bad)


def test_gymnasium_vector_env_is_rejected():
    with pytest.raises(TypeError, match="not a Gymnasium vector environment"):
        evaluate(RulePolicy(), gym.make_vec("CartPole-v1", 2))
