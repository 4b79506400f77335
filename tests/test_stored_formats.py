"""Files as a release stored them. Never rewrite a fixture: when a format changes, add one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from sb3_dqn_lessons import LessonDQN, load_study, run_study, train
from sb3_dqn_lessons.experiments.recipes import RECIPES
from sb3_dqn_lessons.experiments.runs import training
from sb3_dqn_lessons.exported import ExportedPolicy
from sb3_dqn_lessons.pages.report import write_report

FIXTURES = Path(__file__).parent / "fixtures"
STATE, Q = np.full(4, 0.1), [[52.961647, 56.9103]]


def test_a_model_and_its_export_of_format_1():
    np.testing.assert_allclose(LessonDQN.load(FIXTURES / "run_v1/last_model.zip").q_values(STATE), Q, rtol=1e-5)
    np.testing.assert_allclose(ExportedPolicy(FIXTURES / "policy_v1.json").q_values(STATE), Q, rtol=1e-5)


def test_a_run_of_format_1_resumes(tmp_path):
    directory = shutil.copytree(FIXTURES / "run_v1", tmp_path / "run")
    settings = json.loads((directory / "run.json").read_text())["settings"] | {"total_timesteps": 70}
    run = train({}, out=directory, resume=True, **settings)
    assert (run.returns[:2].tolist(), run.model._n_updates) == ([40, 11], 50)


def test_a_study_of_format_1_gives_its_report(tmp_path):
    study = load_study(shutil.copytree(FIXTURES / "study_v1", tmp_path / "study"))
    assert study.runs.score.tolist() == [18.2, 21, 18.2, 21]
    assert "full scores 19.6" in write_report(study).read_text()


def test_a_run_and_a_study_of_format_2_resume(tmp_path):
    settings = {
        "learning_starts": 20,
        "net_arch": [4],
        "buffer_size": 64,
        "n_final_episodes": 1,
        "eval_env": "CartPole-v1",
    }
    settings |= {"score_episodes": 1}
    directory = shutil.copytree(FIXTURES / "run_v2", tmp_path / "run")
    run = train("lesson1", "prioritized", out=directory, resume=True, total_timesteps=70, **settings)
    assert (run.model._n_updates, run.evaluations[0].timestep) == (50, 60)
    directory = shutil.copytree(FIXTURES / "study_v2", tmp_path / "study")
    before = load_study(directory).runs.score.tolist()
    study = run_study("lesson1", ["full", "DQN"], 2, directory, 1, report=False, total_episodes=5, **settings)
    assert (study.runs.score[::2].tolist(), study.baseline, list(study.tasks)) == (before, "DQN", ["CartPole-v1"])


FORMAT_1_SETTINGS = {
    "total_timesteps": 120,
    "learning_starts": 40,
    "net_arch": [4],
    "buffer_size": 200,
    "n_eval_episodes": 1,
}
FORMAT_1_SETTINGS |= {"n_final_episodes": 1, "score_episodes": 1}


@pytest.fixture
def retuned(monkeypatch):
    monkeypatch.setitem(RECIPES, "steady", RECIPES["steady"].change(gamma=0.5, he_init=True, eval_freq=7))


def test_a_run_resumes_with_its_stored_recipe(tmp_path, retuned):
    directory = shutil.copytree(FIXTURES / "steady_run_v1", tmp_path / "run")
    for budget in 130, 140:
        model = train("steady", out=directory, resume=True, **FORMAT_1_SETTINGS | {"total_timesteps": budget}).model
        assert (model.gamma, model.he_init, model.scale_inputs, model._n_updates) == (
            0.995,
            False,
            "warm-up",
            budget - 40,
        )
    with pytest.raises(ValueError, match=r"gamma was 0\.995 and is now 0\.9"):
        train("steady", out=directory, resume=True, gamma=0.9, **FORMAT_1_SETTINGS)
    assert train("steady", out=directory, overwrite=True, **FORMAT_1_SETTINGS).model.gamma == 0.5


def test_a_study_extends_with_its_stored_recipe(tmp_path, retuned, monkeypatch):
    directory, models = shutil.copytree(FIXTURES / "steady_study_v1", tmp_path / "study"), []
    before, build = load_study(directory).runs, training.build_model
    monkeypatch.setattr(
        training, "build_model", lambda *args, **kwargs: models.append(build(*args, **kwargs)) or models[-1]
    )
    for variants in ["full", "no-double"], ["full", "prioritized"]:
        study = run_study("steady", variants, 2, directory, 1, progress=False, report=False, **FORMAT_1_SETTINGS)
    assert [(model.gamma, model.he_init, model.scale_inputs) for model in models] == [(0.995, False, "warm-up")] * 4
    assert study.runs.query("seed == 0").score.tolist()[:2] == before.score.tolist()
    assert study.comparisons.baseline.tolist() == ["full"] * 2


@pytest.mark.parametrize(
    ("text", "expected"), [('{"format": 99, "layers": []}', "newer"), ('{"form', "damaged|corrupt")]
)
def test_a_newer_or_corrupt_file_is_named(text, expected, tmp_path):
    (tmp_path / "study.json").write_text(text)
    with pytest.raises(ValueError, match=expected):
        load_study(tmp_path)
    with pytest.raises(ValueError, match=expected):
        ExportedPolicy(tmp_path / "study.json")
