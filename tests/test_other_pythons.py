"""What one version of Python stored opens on another. The fixtures here are from version 0.1.0 on Python 3.11."""

import sys
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_dqn_lessons import LessonDQN, export_policy, train
from sb3_dqn_lessons.agent import legacy_pickle
from sb3_dqn_lessons.exported import ExportedPolicy

FIXTURES, STATE = Path(__file__).parent / "fixtures", np.full(4, 0.1)
SMALL = {"net_arch": [4], "buffer_size": 200, "learning_starts": 60, "n_eval_episodes": 1, "n_final_episodes": 1}


def test_a_model_with_a_lambda_for_its_rate_predicts_and_exports(tmp_path):
    file, q = FIXTURES / "lambda_run_v1/last_model.zip", [[0.06315265, 0.02054244]]
    LessonDQN.load(file).save(tmp_path / "again.zip")
    np.testing.assert_allclose(LessonDQN.load(tmp_path / "again.zip").q_values(STATE), q, rtol=1e-5)
    export_policy(file, tmp_path / "policy.json")
    np.testing.assert_allclose(ExportedPolicy(tmp_path / "policy.json").q_values(STATE), q, rtol=1e-5)


@pytest.mark.parametrize("engine", ["compiled", "torch"])
@pytest.mark.parametrize("reset", [False, True])
def test_model_with_an_unloadable_schedule_requires_learning_rate(engine, reset):
    file = FIXTURES / "lambda_run_v1/last_model.zip"
    with pytest.raises(ValueError, match=r"saved by Python 3\.11 .* Pass learning_rate="):
        LessonDQN.load(file, "CartPole-v1", engine=engine).learn(200, reset_num_timesteps=reset)
    model = LessonDQN.load(file, "CartPole-v1", engine=engine, learning_rate=0.25)
    assert model.learn(200, reset_num_timesteps=reset).policy.optimizer.param_groups[0]["lr"] == 0.25


def test_a_class_of_the_script_is_taken_from_the_script(monkeypatch):
    class Doubled(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 4)

        def forward(self, observations):
            return 2 * observations

    with pytest.raises(ValueError, match=r"policy_kwargs holds Doubled.* Define it in your script"):
        LessonDQN.load(FIXTURES / "script_class_v1.zip")
    monkeypatch.setattr(sys.modules["__main__"], "Doubled", Doubled, raising=False)
    model = LessonDQN.load(FIXTURES / "script_class_v1.zip")
    np.testing.assert_allclose(model.q_values(STATE), [[-0.14465077, -0.11417183]], rtol=1e-5)


def test_a_buffer_of_the_scripts_class_resumes(tmp_path, monkeypatch):
    class Counting(ReplayBuffer):
        added = 0

        def add(self, *step):
            self.added += 1
            super().add(*step)

    settings = {"algorithm": DQN, "replay_buffer_class": Counting, "score_episodes": 1, **SMALL}
    train({}, out=tmp_path, total_timesteps=80, **settings)
    monkeypatch.setattr(legacy_pickle, "PYTHON", "4.0")
    monkeypatch.setattr(sys.modules[__name__], "Counting", Counting, raising=False)
    assert train({}, out=tmp_path, resume=True, total_timesteps=100, **settings).model.replay_buffer.added == 100
