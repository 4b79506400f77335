"""Count-based exploration tries actions evenly, and actions are repeated only while episodes are uninformative."""

import io

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from toys import Noise, make_small_model

from sb3_dqn_lessons import LessonDQN
from sb3_dqn_lessons.agent.exploration import ActionRepeatExplorer, EpisodeState, select_count_based_actions

ALWAYS_EXPLORING = {"count_based": True, "exploration_final_eps": 1, "learning_starts": 0, "train_freq": 50}


def test_count_based_actions_are_legal_and_least_taken_with_probability_epsilon():
    counts, q = {7: np.array([10**6, 0, 0, 0])}, np.tile([1, 0, -np.inf, 0], (2000, 1))
    actions = select_count_based_actions(counts, [7] * 2000, q, 0.3, np.random.default_rng(0))
    greedy, first, illegal, second = np.bincount(actions)
    assert greedy / 2000 == pytest.approx(0.7, abs=0.03)
    assert illegal == 0
    assert abs(first - second) <= 1


def test_count_based_exploration_is_even_in_each_state_across_a_save():
    env = Noise(spaces.Discrete(20, start=-5), spaces.Discrete(5, start=2))
    model = make_small_model(env, **ALWAYS_EXPLORING).learn(50)
    model.save(file := io.BytesIO())
    resumed = LessonDQN.load(file, env).learn(50, reset_num_timesteps=False)
    counts = np.zeros((20, 5))
    for buffer in model.replay_buffer, resumed.replay_buffer:
        np.add.at(counts, (buffer.observations[: buffer.pos].ravel() + 5, buffer.actions[: buffer.pos].ravel()), 1)
    assert counts.sum() == 100
    assert np.ptp(counts, axis=1).max() == 1


def test_overridden_choose_actions_replaces_count_based_exploration():
    model = make_small_model(Noise(spaces.Discrete(3)), exploration_steps=1, **ALWAYS_EXPLORING)
    model.choose_actions = lambda q, rng: [2]
    assert model.learn(50).replay_buffer.actions[:50].ravel().tolist() == [2] * 50


def is_stalled_after(episodes):
    persistence, explorer = ActionRepeatExplorer(), EpisodeState()
    for episode in episodes:
        for i, (action, reward) in enumerate(episode, 1):
            persistence.record_step(explorer, action, reward, i == len(episode))
    return persistence.stuck


def test_only_uninformative_episodes_count_as_a_stall():
    rng = np.random.default_rng(0)

    def make_episodes(lengths, reward):
        return [[(a, reward(a)) for a in rng.integers(3, size=n).tolist()] for n in lengths]

    assert is_stalled_after(make_episodes([30] * 10, lambda action: -1.0))
    assert is_stalled_after(make_episodes([30] * 10, lambda action: -0.1 * action))  # a cost per action
    assert is_stalled_after(make_episodes(range(5, 15), lambda action: 0.0))
    assert not is_stalled_after(make_episodes([30] * 9, lambda action: -1.0))
    assert not is_stalled_after(make_episodes([30] * 20, lambda action: rng.normal()))  # the state matters
    assert not is_stalled_after(make_episodes([9] + [500] * 20, lambda action: 1.0))  # a pole that stays up
    assert not is_stalled_after(make_episodes([200] * 20 + [90], lambda action: -1.0))  # a goal that has been found


def test_action_repeat_reaches_a_goal_that_uniform_exploration_misses():
    def count_arrivals(persistent):
        model = make_small_model(
            gym.make("MountainCar-v0"), persistent=persistent, learning_starts=10**6, buffer_size=30_000
        )
        buffer = model.learn(30_000).replay_buffer
        return int((buffer.dones - buffer.timeouts).sum())

    assert count_arrivals(False) == 0 < count_arrivals(True)


def test_action_repeat_does_not_change_a_task_with_informative_rewards():
    np.testing.assert_array_equal(
        *(make_small_model(persistent=on).learn(400).q_values(np.ones(4)) for on in (True, False))
    )
