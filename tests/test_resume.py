"""What a resume accepts, what a checkpoint holds, and what survives a failed write."""

import json
import shutil
import threading
import tracemalloc
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack
from study_toys import TINY, ConstantRewardEnv
from toys import EachStep

from sb3_dqn_lessons import LessonDQN, train
from sb3_dqn_lessons.agent.frame_replay import FrameReplayBuffer
from sb3_dqn_lessons.experiments.migrations import StoredRecipe, migrate_settings
from sb3_dqn_lessons.experiments.recipes import RECIPES, get_recipe
from sb3_dqn_lessons.experiments.runs import checkpoint, training

FIXTURES = Path(__file__).parent / "fixtures"
SMALL = {"net_arch": [4], "n_eval_episodes": 1, "n_final_episodes": 1, "score_episodes": 1}


class Images(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 255, (1, 100, 100), np.uint8), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return self.step(0)[0], {}

    def step(self, action):
        self.step_count += 1
        return np.full((1, 100, 100), self.step_count, np.uint8), 0.0, self.step_count == 9, False, {}


def test_named_recipe_resumes_from_its_stored_settings(tmp_path, monkeypatch):
    train("steady", out=tmp_path, env=ConstantRewardEnv, total_timesteps=10, gamma=0.9, train_freq=(1, "step"), **SMALL)
    monkeypatch.setitem(RECIPES, "steady", RECIPES["steady"].change(net_arch=[3], batch_size=5, layer_norm=True))
    model = train("steady", out=tmp_path, env=ConstantRewardEnv, total_timesteps=20, resume=True).model
    assert (model.num_timesteps, model.gamma, model.layer_norm, model.policy.net_arch) == (20, 0.9, False, [4])


def test_resume_accepts_changes_to_runtime_and_evaluation_settings(tmp_path, capsys):
    train(out=tmp_path, env=ConstantRewardEnv, learning_rate=lambda _: 0.1, **TINY)

    def get_learning_rate(_):
        return 0.2

    changes = {"device": "cpu", "verbose": 1, "engine": "torch", "callback": lambda: [], "dueling": False}
    changes |= {"eval_freq": 2, "n_eval_episodes": 2, "env": lambda: ConstantRewardEnv(3), "total_episodes": 8}
    run = train(out=tmp_path, resume=True, learning_rate=get_learning_rate, **TINY | changes)
    assert run.returns.tolist() == [2] * 4 + [6] * 4
    assert (run.model.lr_schedule(1), run.model.active_engine, run.best_score) == (0.2, "torch", 6)
    assert [evaluation.timestep for evaluation in run.evaluations][-4:] == [10, 12, 14, 16]
    assert "ep_rew_mean" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gamma": 0.5}, r"gamma was 0\.99 and is now 0\.5"),
        ({"net_arch": [9]}, "net_arch was"),
        ({"seed": 1}, "seed was 0"),
        ({"variant": "full"}, "variant='no-target'"),
        ({"env": None}, "Pass env again"),
        ({"env": "Acrobot-v1"}, "spaces do not match"),
    ],
)
def test_resume_rejects_other_learning_settings_and_spaces(changes, message, tmp_path):
    settings = TINY | {"env": ConstantRewardEnv, "variant": "no-target", "out": tmp_path}
    train(**settings)
    before = (tmp_path / "run.json").read_text()
    with pytest.raises(ValueError, match=message):
        train(resume=True, **settings | changes)
    assert (tmp_path / "run.json").read_text() == before


def test_resume_runs_the_edited_class_and_rejects_other_layers(tmp_path):
    def resume_run(feature_value, width, episodes):
        class Extractor(BaseFeaturesExtractor):
            def __init__(self, space):
                super().__init__(space, width)

            def forward(self, observations):
                return torch.full((len(observations), width), feature_value)

        settings = TINY | {"policy_kwargs": {"features_extractor_class": Extractor}, "total_episodes": episodes}
        return train(out=tmp_path, env=ConstantRewardEnv, resume=True, **settings).model

    resume_run(1.0, 2, 2)
    assert resume_run(5.0, 2, 3).q_net.features_extractor(torch.zeros(1, 1)).tolist() == [[5, 5]]
    with pytest.raises(ValueError, match="size mismatch"):
        resume_run(5.0, 3, 4)


def test_format_1_run_with_lambdas_resumes_twice(tmp_path):
    directory = shutil.copytree(FIXTURES / "lambda_run_v1", tmp_path / "run")
    functions = {"env": lambda: gym.make("CartPole-v1", max_episode_steps=15), "learning_rate": lambda left: left / 100}
    for steps in 120, 140:
        run = train("lesson1", out=directory, resume=True, total_timesteps=steps, **functions)
        assert (run.returns[:3].tolist(), run.model._n_updates) == ([15, 15, 13], steps - 60)
    assert run.model.lr_schedule(0.5) == 0.005


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"env": "make 0123456789ab", "max_episode_steps": 9}, {"env": "make", "keep_time_limit": True}),
        ({"env": "ALE/Pong-v5", "atari": True}, {"env_kwargs": {"frameskip": 4}}),
        ({"env": "CartPole-v1", "scale_inputs": True}, {"scale_inputs": "warm-up"}),
    ],
)
def test_format_1_settings_keep_their_meaning(settings, expected):
    assert migrate_settings(settings, 1) == settings | expected
    assert migrate_settings(settings, 2) == settings


def test_format_1_time_limit_wraps_that_of_the_factory():
    stored = StoredRecipe.from_record(json.loads((FIXTURES / "lambda_run_v1/run.json").read_text()))
    recipe = get_recipe(
        "lesson1", env=lambda: gym.wrappers.TimeLimit(ConstantRewardEnv(length=99), 3), max_episode_steps=9, **TINY
    )
    assert (train(stored.migrate_recipe(recipe)).score, train(recipe).score) == (3, 9)


@pytest.mark.filterwarnings("ignore:The plain recipe flattens")
@pytest.mark.parametrize("buffer_class", [ReplayBuffer, FrameReplayBuffer])
def test_buffer_is_streamed_and_only_its_filled_part_is_stored(buffer_class, tmp_path, monkeypatch):
    settings = {"env": lambda: VecFrameStack(make_vec_env(Images), 4), "algorithm": DQN, "learning_starts": 10**6}
    settings |= {"replay_buffer_class": buffer_class, "buffer_size": 2_000, "net_arch": [1], "out": tmp_path}
    step_count, step_bytes = (300, 80_000) if buffer_class is ReplayBuffer else (1_000, 11_500)
    first = train("plain", total_timesteps=step_count, **SMALL | settings).model.replay_buffer
    assert (tmp_path / "checkpoint.npz").stat().st_size < step_count * step_bytes + 3e6

    overheads = []

    def restore_buffer(*arguments, original=checkpoint._restore_buffer):
        tracemalloc.start()
        original(*arguments)
        retained, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        overheads.append(peak - retained)

    monkeypatch.setattr(checkpoint, "_restore_buffer", restore_buffer)
    buffer = train("plain", total_timesteps=step_count + 4, resume=True, **SMALL | settings).model.replay_buffer
    assert 0 < overheads[0] < 0.4 * step_count * step_bytes
    rows = np.arange(step_count)
    for name in "observations", "next_observations":
        np.testing.assert_array_equal(getattr(buffer, name)[rows, 0], getattr(first, name)[rows, 0])
    assert (buffer.pos, buffer.dones[step_count - 1].item()) == (step_count + 4, 1)


@pytest.mark.parametrize("algorithm", [DQN, LessonDQN])
def test_custom_buffer_keeps_its_attributes(algorithm, tmp_path):
    class Counting(ReplayBuffer):
        added = 0

        def add(self, *step):
            self.added += 1
            super().add(*step)

    settings = {
        "algorithm": algorithm,
        "replay_buffer_class": Counting,
        "env": ConstantRewardEnv,
        "out": tmp_path,
        **SMALL,
    }
    for steps in 8, 12:
        buffer = train("plain", total_timesteps=steps, resume=True, train_freq=1, **settings).model.replay_buffer
    assert (buffer.added, buffer.rewards.sum()) == (12, 12)


def test_checkpoint_is_written_inside_an_episode(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    exists = []
    probe = EachStep(lambda _: exists.append((tmp_path / "checkpoint.npz").exists()))
    train(
        "plain", env=lambda: ConstantRewardEnv(length=200), out=tmp_path, total_timesteps=150, callback=probe, **SMALL
    )
    assert exists.index(True) == 99


@pytest.mark.parametrize("locked", ["episodes.csv", "last_model.zip", "checkpoint.npz"])
def test_unwritable_file_stops_neither_training_nor_the_other_files(locked, tmp_path, monkeypatch, capsys):
    def replace_unless_locked(source, target, original=Path.replace):
        if target.name == locked:
            raise PermissionError(13, "Access is denied")
        return original(source, target)

    monkeypatch.setattr(Path, "replace", replace_unless_locked)
    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    steps = []
    settings = TINY | {
        "env": ConstantRewardEnv,
        "out": tmp_path,
        "callback": EachStep(lambda cb: steps.append(cb.num_timesteps)),
    }
    if locked == "episodes.csv":
        train(**settings)
    else:
        with pytest.raises(OSError, match=locked):
            train(**settings)
    assert steps[-1] == 8
    assert [
        name for name in ("episodes.csv", "last_model.zip", "checkpoint.npz") if not (tmp_path / name).exists()
    ] == [locked]
    assert f"{locked}: Access is denied" in capsys.readouterr().err


def test_tuple_keys_and_modules_are_stored_and_a_lock_is_rejected_before_any_step(tmp_path):
    class Extractor(BaseFeaturesExtractor):
        def __init__(self, space, encoder):
            super().__init__(space, 3)
            self.encoder = encoder

        def forward(self, observations):
            return self.encoder(observations)

    def count_visit(callback):
        vars(callback.model).setdefault("visits", {})[callback.num_timesteps, 0] = 1

    for episodes in 2, 3:
        extractor = {"features_extractor_class": Extractor}
        extractor["features_extractor_kwargs"] = {"encoder": torch.nn.Linear(1, 3)}
        settings = TINY | {"policy_kwargs": extractor, "total_episodes": episodes, "callback": EachStep(count_visit)}
        model = train(env=ConstantRewardEnv, out=tmp_path, resume=True, **settings).model
    assert list(model.visits) == [(step, 0) for step in range(1, 7)]

    class Locking(LessonDQN):
        def __init__(self, *arguments, **settings):
            super().__init__(*arguments, **settings)
            self.lock = threading.Lock()

    with pytest.raises(ValueError, match=r"cannot be stored.*'lock'"):
        train(env=ConstantRewardEnv, out=tmp_path / "locked", algorithm=Locking, callback=EachStep(pytest.fail), **TINY)
    assert not (tmp_path / "locked").exists()
