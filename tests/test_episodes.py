import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from stable_baselines3 import A2C, DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

from sb3_dqn_lessons import LessonDQN
from sb3_dqn_lessons.callbacks.support.episodes import EpisodeTracker


class Counter(gym.Env):
    """Pays 1, 2, 3, ... and ends after ``length`` steps."""

    observation_space = spaces.Box(0.0, 1.0, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=5):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), float(self.steps), self.steps == self.length, False, {}


class Recorder(BaseCallback):
    def __init__(self, stop_at=None):
        super().__init__()
        self.tracker, self.episodes, self.stop_at = EpisodeTracker(), [], stop_at

    def _on_training_start(self):
        self.tracker.start(self.model)

    def _on_step(self):
        self.episodes += self.tracker.step(self.locals)
        return self.n_calls != self.stop_at


def make_dqn(env):
    return DQN("MlpPolicy", env, buffer_size=100, learning_starts=10_000, train_freq=1)


def make_lesson_dqn(env):
    return LessonDQN("MlpPolicy", env, buffer_size=100, learning_starts=100, train_freq=1, engine="torch")


def make_a2c(env):
    return A2C("MlpPolicy", env, n_steps=2, policy_kwargs={"net_arch": []})


def collect_episodes(model, steps):
    recorder = Recorder()
    model.learn(steps, recorder)
    return recorder.episodes


@pytest.mark.parametrize("make", [make_dqn, make_lesson_dqn, make_a2c])
@pytest.mark.parametrize("monitor", [None, Monitor, VecMonitor])
def test_raw_returns_of_several_normalized_environments(make, monitor):
    env = DummyVecEnv([lambda n=n: Monitor(Counter(n)) if monitor is Monitor else Counter(n) for n in (3, 4)])
    env = VecNormalize(VecMonitor(env) if monitor is VecMonitor else env)
    assert collect_episodes(make(env), 16) == [(6, 3), (10, 4), (6, 3), (10, 4)]


@pytest.mark.parametrize("make", [make_dqn, make_lesson_dqn, make_a2c])
@pytest.mark.parametrize("stop_at", [None, 8])
@pytest.mark.parametrize(("between", "episodes"), [("continue", 3), ("restart", 2), ("force reset", 2)])
def test_a_second_learn_continues_or_drops_the_open_episode(make, stop_at, between, episodes):
    model, recorder = make(DummyVecEnv([Counter])), Recorder(stop_at)
    model.learn(8, recorder)
    if between == "force reset":
        model.set_env(model.env)
    model.learn(8, recorder, reset_num_timesteps=between == "restart")
    assert recorder.episodes == [(15, 5)] * episodes


@pytest.mark.parametrize("make", [make_dqn, make_lesson_dqn, make_a2c])
def test_partially_observed_episode_is_omitted(make):
    model, recorder = make(DummyVecEnv([Counter])).learn(2), Recorder()
    model.learn(8, recorder, reset_num_timesteps=False)
    assert recorder.episodes == [(15, 5)]


def test_episodes_ended_outside_the_monitor_are_counted():
    assert collect_episodes(make_dqn(DummyVecEnv([lambda: TimeLimit(Monitor(Counter()), 3)])), 7) == [(6, 3)] * 2


def test_atari_gives_whole_games_and_unclipped_scores():
    gym.register_envs(pytest.importorskip("ale_py"))
    from stable_baselines3.common.env_util import make_atari_env

    env = make_atari_env("SpaceInvadersNoFrameskip-v4", seed=0, wrapper_kwargs={"screen_size": 8})
    model = DQN("MlpPolicy", env, buffer_size=1000, learning_starts=10_000, seed=0)
    scores = [episode.reward for episode in collect_episodes(model, 900)]
    assert scores == env.env_method("get_episode_rewards")[0]
    assert 0 < 3 * len(scores) <= model._episode_num
    assert all(score > 0 and score % 5 == 0 for score in scores)
