"""Evaluation on environments as people write them."""

import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from callback_toys import (
    ConstantEnv,
    ScheduledCallback,
    make_action_setter,
    make_frozen_model,
    make_small_model,
    set_value,
)
from gymnasium.wrappers import (
    ClipReward,
    NormalizeObservation,
    NormalizeReward,
    RecordVideo,
    TimeLimit,
    TransformReward,
)
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecMonitor,
    VecNormalize,
    VecVideoRecorder,
)

from sb3_dqn_lessons import LessonDQN
from sb3_dqn_lessons.callbacks import BestModelCallback, HealthCallback, ValueBiasCallback, WobbleCallback, evaluate
from sb3_dqn_lessons.callbacks.evaluation import get_step_cap
from sb3_dqn_lessons.callbacks.support.building import copy_env, get_default_max_envs
from sb3_dqn_lessons.callbacks.support.eval_envs import EvalEnvs


class PrivateRngEnv(ConstantEnv):
    def __init__(self):
        super().__init__(length=1)
        self.dice = np.random.default_rng(5)

    def reset(self, **arguments):
        self.reward = self.dice.random()
        return super().reset(**arguments)


class Licensed(ConstantEnv):
    """At most two at once: one for training and one for evaluation."""

    in_use = 0

    def __init__(self):
        super().__init__()
        Licensed.in_use += 1
        assert Licensed.in_use <= 2

    def close(self):
        Licensed.in_use -= 1


def test_an_environment_with_a_private_generator_runs_distinct_episodes(monkeypatch):
    monkeypatch.setitem(gym.registry, "OwnDice-v0", gym.envs.registration.EnvSpec("OwnDice-v0", PrivateRngEnv))
    for source in PrivateRngEnv, "OwnDice-v0":
        assert (
            evaluate(make_frozen_model(DQN, ConstantEnv()), source, 60).tolist()
            == np.random.default_rng(5).random(60).tolist()
        )


def test_only_known_ids_run_in_batches():
    sources = "CartPole-v1", "FrozenLake-v1", "Hopper-v5", "Nobodys-v0", partial(gym.make, "CartPole-v1")
    assert [get_default_max_envs(source) for source in sources] == [50, 50, 8, 1, 1]
    pytest.importorskip("ale_py")
    assert get_default_max_envs("ale_py:ALE/Pong-v5") == 8


def test_callback_builds_a_single_instance(tmp_path):
    model = make_frozen_model(DQN, Licensed())
    for callback in BestModelCallback(Licensed, tmp_path), ValueBiasCallback(Licensed):
        model.learn(8, callback)
    assert Licensed.in_use == 1


@pytest.mark.parametrize("kind", ["Monitor", "appending", "VecMonitor", "workers"])
def test_the_training_monitor_file_holds_the_training_episodes(kind, tmp_path):
    if kind == "workers" and sys.platform != "linux":
        pytest.skip("forks its workers")
    directory, workers = str(tmp_path), {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    make_env = {
        "Monitor": lambda: Monitor(ConstantEnv(), directory),
        "appending": lambda: Monitor(ConstantEnv(), directory, override_existing=not list(tmp_path.glob("*.csv"))),
        "VecMonitor": lambda: VecMonitor(DummyVecEnv([ConstantEnv]), directory),
        "workers": lambda: make_vec_env(ConstantEnv, monitor_dir=directory, **workers),
    }[kind]
    model = make_frozen_model(DQN, make_env())
    model.learn(
        20, [BestModelCallback(make_env, tmp_path / "best", 10, 2, n_final_episodes=2), ValueBiasCallback(make_env)]
    )
    evaluate(model, make_env, 3, max_envs=2)
    model.env.close()
    assert load_results(directory).l.tolist() == [5] * 4
    Monitor(ConstantEnv(), str(tmp_path / "later")).close()
    assert (tmp_path / "later.monitor.csv").exists()


@pytest.mark.parametrize("vectorised", [False, True])
def test_seeds_fit_32_bits(vectorised):
    envs = [ConstantEnv(), ConstantEnv()]
    evaluate(
        make_frozen_model(DQN, ConstantEnv()),
        DummyVecEnv([lambda e=e: e for e in envs]) if vectorised else envs[0],
        4,
        2**32 - 1,
    )
    assert {seed for env in envs for seed in env.seeds} - {None} == {2**32 - 1, 0, 1, 2}


class Level(ConstantEnv):
    """Shows its ``level``, with noise of 1 either way."""

    level = 0.0

    def step(self, action):
        return np.float32([self.level + (-1) ** self.t]), *super().step(action)[1:]


def make_normalized_env():
    return ClipReward(NormalizeReward(NormalizeObservation(Level(length=6, reward=1000.0))), -10, 10)


def record_observations(model, env):
    seen, predict = [], model.predict
    model.predict = lambda batch, **rest: seen.append(batch[0, 0]) or predict(batch, **rest)
    score = evaluate(model, env, 2)
    del model.predict
    return seen[:2], score.tolist()


def compute_expected_observations(statistics):
    return pytest.approx((np.array([1, 1]) - statistics.mean[0]) / np.sqrt(statistics.var[0]), rel=1e-5)


@pytest.mark.parametrize("source", [make_normalized_env, make_normalized_env(), DummyVecEnv([make_normalized_env] * 2)])
def test_gymnasium_normalizers_use_training_statistics_and_scores_are_raw(source):
    env = make_normalized_env()
    env.unwrapped.level = 30.0
    model = make_frozen_model(DQN, env).learn(40)
    statistics = env.get_wrapper_attr("obs_rms")
    count = statistics.count
    assert record_observations(model, source) == (compute_expected_observations(statistics), [6000, 6000])
    assert statistics.count == count
    if isinstance(source, gym.Env):
        assert source.get_wrapper_attr("obs_rms").count < 1  # It has its own back.
    with pytest.raises(ValueError, match="the evaluation environment does not"):
        evaluate(model, Level)


@pytest.mark.parametrize("algorithm", [DQN, LessonDQN])
def test_best_model_keeps_the_wrapper_statistics_of_its_timestep(algorithm, tmp_path):
    def make_env():
        return NormalizeObservation(Level(reward=0.0, bonus=1.0))

    def shift_observations(model):
        then.__dict__.update(vars(env.obs_rms))
        env.unwrapped.level = 50.0

    env, then = make_env(), type("Then", (), {})()
    model, best = make_frozen_model(algorithm, env), BestModelCallback(make_env, tmp_path, 12, 1, n_final_episodes=1)
    model.learn(
        24, [ScheduledCallback({1: make_action_setter(2), 12: shift_observations, 13: make_action_setter(0)}), best]
    )
    assert env.obs_rms.mean > 20 and best.best_timestep == 12
    assert record_observations(algorithm.load(tmp_path / "best_model.zip"), make_env) == (
        compute_expected_observations(then),
        [10, 10],
    )
    model.save(tmp_path / "last")
    if algorithm is LessonDQN:  # its own `save` stores the statistics
        assert record_observations(algorithm.load(tmp_path / "last"), make_env)[0] == compute_expected_observations(
            env.obs_rms
        )
    else:
        with pytest.raises(ValueError, match="NormalizeObservation has no statistics"):
            evaluate(algorithm.load(tmp_path / "last"), make_env)
    best.restore()
    assert env.obs_rms.mean == then.mean


def test_value_bias_under_normalize_reward_is_in_the_environments_units():
    env = NormalizeReward(ConstantEnv(reward=1000.0))
    env.return_rms.var, env.return_rms.count, env.update_running_mean = 500.0**2, 9, False
    model, bias = make_frozen_model(PPO, env), ValueBiasCallback(lambda: NormalizeReward(ConstantEnv(reward=1000.0)))
    set_value(model, 240)
    model.learn(1, bias)
    assert bias.measurements[-1][1:] == pytest.approx((120_000, 100_000, 20_000))


def test_a_loaded_lesson_dqn_is_rejected_without_its_vec_normalize(tmp_path):
    env = VecNormalize(DummyVecEnv([ConstantEnv]))
    make_small_model(LessonDQN, env).learn(4).save(tmp_path / "model")
    loaded = LessonDQN.load(tmp_path / "model")
    for lacking in ConstantEnv, VecNormalize(DummyVecEnv([ConstantEnv])):
        with pytest.raises(ValueError, match="statistics are missing"):
            evaluate(loaded, lacking)
    assert evaluate(loaded, env, 1).tolist() == [5]


class Native(VecEnv):
    """Batched by itself, with nothing inside to ask."""

    def __init__(self):
        super().__init__(3, ConstantEnv().observation_space, ConstantEnv().action_space)

    def reset(self):
        return np.ones((3, 1), np.float32)

    def step_wait(self):
        return self.reset(), np.full(3, 2, np.float32), np.ones(3, bool), [{}, {}, {}]

    def get_attr(self, name, indices=None):
        return [None] * 3 if name == "render_mode" else self.raise_unsupported()

    def raise_unsupported(self, *args, **kwargs):
        raise NotImplementedError

    step_async = close = lambda *_: None
    set_attr = env_method = env_is_wrapped = raise_unsupported


class NativeGames(Native):
    """Like an Atari ``VecEnv`` in training mode: each life is ``done``, and only a whole game has a record."""

    step_count = 0

    def step_wait(self):
        self.step_count += 1
        info = {"episode": {"r": 70.0, "l": 3}} if self.step_count % 3 == 0 else {}
        return *super().step_wait()[:3], [info] * 3

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [wrapper_class is Monitor] * 3

    def get_attr(self, name, indices=None):
        return [27_000] * 3 if name == "max_episode_steps" else super().get_attr(name)


def test_scores_count_whole_games_and_value_bias_counts_lives():
    best, bias, wobble = BestModelCallback(NativeGames, None), ValueBiasCallback(NativeGames), WobbleCallback(2)
    model = make_frozen_model(PPO, NativeGames())
    set_value(model, 5)
    model.learn(1, [best, bias, wobble])
    assert (best.fresh_score, wobble.report.final, bias.last_bias) == (70, 70, 3)
    assert get_step_cap(EvalEnvs(NativeGames), None) == 27_000


@pytest.mark.filterwarnings("ignore:.*capped")
@pytest.mark.parametrize("vectorize", [False, True])
@pytest.mark.parametrize(
    ("make_env", "step_cap", "expected"),
    [
        (lambda: TransformReward(Monitor(ConstantEnv()), lambda reward: 3 * reward), None, 5),
        (lambda: TransformReward(Monitor(ConstantEnv()), lambda reward: 3 * reward), 2, 2),
        (lambda: Monitor(TransformReward(ConstantEnv(), lambda reward: 3 * reward)), None, 15),
        (lambda: TimeLimit(Monitor(ConstantEnv()), 3), None, 3),
        (lambda: NormalizeReward(Monitor(ConstantEnv())), None, 5),
        (lambda: Monitor(NormalizeReward(ConstantEnv())), None, 5),
    ],
)
def test_monitor_decides_the_returns(make_env, step_cap, expected, vectorize):
    model, env = make_frozen_model(DQN, make_env()).learn(8), DummyVecEnv([make_env]) if vectorize else make_env
    assert evaluate(model, env, 2, max_episode_steps=step_cap).tolist() == [expected] * 2


def test_masks_of_a_vec_env_wrapper_are_applied():
    class Masker(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            return self.venv.step_wait()

        def has_attr(self, name):
            return name == "action_masks" or self.venv.has_attr(name)

        def env_method(self, name, indices=None):
            return [np.array([False, True, False])] * self.num_envs

    def make_env():
        return VecMonitor(Masker(DummyVecEnv([partial(ConstantEnv, reward=0.0, bonus=1.0)])))

    model = make_frozen_model(LessonDQN, make_env(), masked=True).learn(12)
    make_action_setter(2)(model)
    assert set(model.replay_buffer.actions[:12].ravel()) == {1} and evaluate(model, make_env, 1).tolist() == [5]


class Rendered(ConstantEnv):
    metadata, render_mode = {"render_modes": ["rgb_array"]}, "rgb_array"

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


@pytest.mark.parametrize("kind", ["factory", "copy", "vectorized"])
def test_evaluation_videos_do_not_use_the_training_names(kind, tmp_path, monkeypatch):
    def make_env():
        if kind == "vectorized":
            return VecVideoRecorder(DummyVecEnv([Rendered]), str(tmp_path), lambda step: step == 0)
        return RecordVideo(Rendered(), str(tmp_path), lambda episode: episode == 0)

    paths = []
    clips = pytest.importorskip("moviepy.video.io.ImageSequenceClip")
    monkeypatch.setattr(clips.ImageSequenceClip, "write_videofile", lambda _, path, **__: paths.append(path))
    model = make_frozen_model(DQN, env := make_env()).learn(4)
    evaluate(model, copy_env(env) if kind == "copy" else make_env, 2)
    model.env.close()
    *evaluation_names, training_name = (Path(path).name for path in paths)
    assert training_name.startswith("rl-video") and evaluation_names == [f"eval-{training_name}"] * (kind != "copy")


def test_natively_batched_vec_env_is_supported(tmp_path):
    best, bias, wobble = BestModelCallback(Native(), tmp_path), ValueBiasCallback(Native), WobbleCallback(2)
    model = make_frozen_model(PPO, Native())
    set_value(model, 5)
    model.learn(1, [best, bias, wobble, HealthCallback()])
    assert (best.fresh_score, bias.last_bias, wobble.report.final) == (2, 3, 2)
