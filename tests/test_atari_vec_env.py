"""AtariVecEnv against SB3's Atari wrappers, and against the traps of ALE's vector environment."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecTransposeImage

from sb3_dqn_lessons.atari import FIRE_STEP_COUNT, AtariVecEnv

pytest.importorskip("ale_py")
BREAKOUT = "ale_py:BreakoutNoFrameskip-v4"


class NoopPolicy:
    def predict(self, observations, **kwargs):
        return np.zeros(len(observations), np.int64), None


def make_sb3_env(env_id, **options):
    env = DummyVecEnv([lambda: AtariWrapper(Monitor(gym.make(env_id)), noop_max=0, **options)])
    return VecTransposeImage(VecFrameStack(env, 4))


def test_game_equals_that_of_sb3_wrappers():
    # Ms. Pac-Man has lives, rewards above 1 and no FIRE. SB3 adds one no-op step after each lost life.
    env_id = "ale_py:MsPacmanNoFrameskip-v4"
    actual_env, expected_env = AtariVecEnv(env_id, noop_max=0), make_sb3_env(env_id)
    assert actual_env.observation_space == expected_env.observation_space
    assert actual_env.action_space == expected_env.action_space
    assert np.abs(actual_env.reset().astype(int) - expected_env.reset()).mean() < 1
    rng, life_lengths, info = np.random.default_rng(0), [0], {}
    while "episode" not in info:
        actions = rng.integers(9, size=1)
        stacks, rewards, dones, (info,) = actual_env.step(actions)
        expected_stacks, expected_rewards, expected_dones, (expected_info,) = expected_env.step(actions)
        assert (rewards, dones) == (expected_rewards, expected_dones)
        life_lengths[-1] += 1
        if dones[0]:
            assert not stacks[0, :3].any() and stacks[0, 3].any() and info["terminal_observation"][0].any()
            assert info["TimeLimit.truncated"] == expected_info["TimeLimit.truncated"]
            life_lengths.append(0)
            actual_env.step(np.array([0]))
        elif life_lengths[-1] > 3:
            # SB3 takes the maximum of two frames in colour and ALE in grey, which differs on the flickering ghosts.
            errors = np.abs(stacks.astype(int) - expected_stacks)
            assert errors.max() < 70 and (errors > 2).mean() < 0.02
    assert len(life_lengths) == 4
    assert info["episode"]["r"] == expected_info["episode"]["r"] > 50


def test_fire_follows_every_lost_life_and_sb3_evaluates_whole_games():
    # Without FIRE, Breakout waits until the time limit. Each life of a paddle that stays still lasts 25 steps or so.
    for terminal_on_life_loss in True, False:
        env = AtariVecEnv(
            "ALE/Breakout-v5", terminal_on_life_loss=terminal_on_life_loss, max_num_frames_per_episode=1200
        )
        env.seed(0)
        _, (length,) = evaluate_policy(NoopPolicy(), env, 1, return_episode_rewards=True)
        assert 100 < length < 250


def test_truncation_keeps_the_terminal_observation_and_renders():
    env = AtariVecEnv(BREAKOUT, max_num_frames_per_episode=40, render_mode="rgb_array")
    env.reset()
    for _ in range(env.max_episode_steps - 1):
        previous_stacks, _, dones, _ = env.step(np.array([2]))
        assert not dones[0]
    screen = env.render()
    stacks, _, dones, (info,) = env.step(np.array([2]))
    assert dones[0] and info["TimeLimit.truncated"] and info["episode"]["l"] == 10
    assert np.array_equal(info["terminal_observation"][:3], previous_stacks[0, 1:])
    # The paddle has moved to the right edge, in the terminal frame and on the screen, and not in the next game.
    assert info["terminal_observation"][3, 76, 75:78].min() > 0 == stacks[0, 3, 76, 75:78].min()
    assert screen.shape == (210, 160, 3) and screen[190, 144:150, 0].min() > 0


def test_seed_decides_each_game_and_random_starts_separate_them():
    def run_start(env, seed):
        env.seed(seed)
        env.reset()
        for _ in range(FIRE_STEP_COUNT + 8):
            stacks = env.step(np.zeros(env.num_envs, int))[0]
        return stacks

    options = {"noop_max": 0, "random_start_steps": 8}
    pair = run_start(AtariVecEnv(BREAKOUT, 2, **options), 2**32 - 1)
    assert not np.array_equal(*pair)
    assert np.array_equal(run_start(copy.deepcopy(AtariVecEnv(BREAKOUT, **options)), 2**32)[0], pair[1])


def test_calls_that_would_deadlock_the_emulator_raise():
    env, metadata = AtariVecEnv(BREAKOUT), dict(gym.vector.VectorEnv.metadata)
    with pytest.raises(RuntimeError, match="after reset"):
        env.step(np.array([0]))
    env.reset()
    with pytest.raises(RuntimeError, match="preceding step_async"):
        env.step_wait()
    for actions in [4], [-1], [0, 0], [0.5]:
        with pytest.raises(ValueError, match="1 integers from 0 to 3"):
            env.step(np.array(actions))
    env.step_async(np.array([0]))
    assert env.reset().shape == (1, 4, 84, 84)
    env.close()
    with pytest.raises(RuntimeError, match="closed"):
        env.reset()
    assert gym.vector.VectorEnv.metadata == metadata


@pytest.mark.parametrize(
    "options", [{"env_id": "CartPole-v1"}, {"n_envs": 0}, {"repeat_action_probability": 2}, {"render_mode": "human"}]
)
def test_invalid_arguments_are_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}="):
        AtariVecEnv(**{"env_id": BREAKOUT} | options)
