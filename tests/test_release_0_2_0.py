"""Everything that release 0.2.0 stored opens whole, resumes and extends. The expected values are that release's."""

import json
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork

from sb3_dqn_lessons import LessonDQN, load_study, run_study, train
from sb3_dqn_lessons.callbacks import BestModelCallback
from sb3_dqn_lessons.exported import ExportedPolicy

FIXTURES = Path(__file__).parent / "fixtures/release_0_2_0"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
MODELS = ["plain_model", "every_switch_model"]


@pytest.fixture
def script(monkeypatch):
    """The script that wrote the fixtures, as ``__main__``."""
    module = types.ModuleType("__main__")
    module.__file__ = str(FIXTURES / "script.py")
    monkeypatch.setitem(sys.modules, "__main__", module)
    exec(compile(Path(module.__file__).read_text(), module.__file__, "exec"), vars(module))
    return module


def assert_q_values(model, observations, name):
    for network in "online", "target":
        q_values = model.q_values(observations, target=network == "target")
        np.testing.assert_allclose(q_values, EXPECTED[name][network], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_model_and_replay_buffer_resume(name, script):
    switches = script.SWITCHES if name == "every_switch_model" else {}
    model = LessonDQN.load(FIXTURES / name / "model.zip", script.MaskedCartPole() if switches else "CartPole-v1")
    assert {switch: getattr(model, switch) for switch in switches} == switches
    assert_q_values(model, script.OBSERVATIONS, name)

    model.load_replay_buffer(FIXTURES / name / "buffer.pkl")
    assert (model.replay_buffer.pos, model.replay_buffer.full) == (EXPECTED[name]["position"], True)
    assert model.replay_buffer.observations.sum() == pytest.approx(EXPECTED[name]["observation_sum"])
    model.learn(20, reset_num_timesteps=False)
    assert model._n_updates == EXPECTED[name]["update_count"] + 20


@pytest.mark.parametrize("name", MODELS)
def test_policy_files_and_export_give_the_stored_q_values(name, script):
    observations = torch.as_tensor(script.OBSERVATIONS)
    policy, q_net = DQNPolicy.load(FIXTURES / name / "policy.pth"), QNetwork.load(FIXTURES / name / "q_net.pth")
    with torch.no_grad():
        results = [policy.cpu().q_net(observations), q_net.cpu()(observations)]
    for q_values in *results, ExportedPolicy(FIXTURES / name / "policy.json").q_values(script.OBSERVATIONS):
        np.testing.assert_allclose(q_values, EXPECTED[name]["online"], rtol=1e-4)


def test_best_model_directory_is_continued(script, tmp_path):
    directory = shutil.copytree(FIXTURES / "best_model", tmp_path / "best")
    env = VecNormalize.load(directory / "best_vecnormalize.pkl", script.make_normalized_env().venv)
    model = LessonDQN.load(directory / "best_model.zip", env)
    assert_q_values(model, script.OBSERVATIONS, "best_model")

    stored_timesteps = np.load(directory / "evaluations.npz")["timesteps"].tolist()
    callback = BestModelCallback("CartPole-v1", directory, 40, 2, n_final_episodes=2)
    model.learn(40, callback, reset_num_timesteps=False)
    assert callback.best_score >= EXPECTED["best_model"]["best_score"]
    assert np.load(directory / "evaluations.npz")["timesteps"][0] == stored_timesteps[0]


@pytest.mark.parametrize("name", ["unfinished_steady_run", "lambda_run", "normalized_run", "atari_run"])
def test_run_resumes(name, script, tmp_path):
    expected, observations, (recipe, settings) = EXPECTED[name], script.OBSERVATIONS, script.RUNS[name]
    if recipe == "atari":
        pytest.importorskip("ale_py")
        shutil.unpack_archive(FIXTURES / "atari_run.tar.xz", tmp_path / name)
        observations = np.full((1, 4, 84, 84), 100, np.uint8)
    else:
        shutil.copytree(FIXTURES / name, tmp_path / name)
    assert_q_values(LessonDQN.load(tmp_path / name / "last_model.zip"), observations, name)

    budget = max(settings["total_timesteps"], expected["timesteps"] + 8)
    run = train(recipe, out=tmp_path / name, resume=True, **settings | {"total_timesteps": budget})
    assert run.returns[: len(expected["returns"])].tolist() == expected["returns"]
    added_updates = (budget - expected["timesteps"]) // run.model.train_freq.frequency
    assert (run.model.num_timesteps, run.model._n_updates) == (budget, expected["update_count"] + added_updates)
    assert run.model.replay_buffer.size() >= budget - 1


@pytest.mark.parametrize("name", [name for name in EXPECTED if name.endswith("_study")])
def test_study_opens_and_extends(name, script, tmp_path):
    def get_scores(study):
        return {variant: runs.score.tolist() for variant, runs in study.runs.groupby("variant")}

    expected, (recipe, variants, seed_count, settings) = EXPECTED[name], script.STUDIES[name]
    directory = shutil.copytree(FIXTURES / name, tmp_path / name)
    study = load_study(directory)
    assert (get_scores(study), study.comparisons.verdict.to_dict()) == (expected["scores"], expected["verdicts"])

    ceiling = 20 if settings.get("until_decided") else seed_count + 1  # 20 is the next interim analysis.
    study = run_study(recipe, variants, ceiling, directory, 1, progress=False, report=False, **settings)
    for variant, scores in get_scores(study).items():
        stored_scores = expected["scores"][variant]
        assert scores[: len(stored_scores)] == stored_scores
        assert len(scores) == (len(stored_scores) if name == "decided_study" else ceiling)
    assert study.comparisons.verdict.to_dict() == expected["verdicts"]
