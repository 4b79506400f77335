"""Which stored runs a study reuses after the user's code, the machine or the request has changed."""

import importlib
import json
import shutil
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from study_toys import QUIET, TINY, ConstantRewardEnv, get_record_mtimes, read_files
from toys import EachStep

from sb3_dqn_lessons import load_study, run_study
from sb3_dqn_lessons.experiments.studies import jobs, verification

FIXTURES = Path(__file__).parent / "fixtures"
SOURCE = """
import numpy as np
from study_toys import ConstantRewardEnv
from sb3_dqn_lessons import LessonDQN

REWARD, BONUS = 1.0, 0.0

def make_env():
    return ConstantRewardEnv(REWARD)

def make_unseeded_env():
    return ConstantRewardEnv(REWARD + np.random.default_rng().random())

class Optimist(LessonDQN):
    def td_targets(self, batch):
        return super().td_targets(batch) + BONUS
"""
LEARNING = TINY | {"learning_starts": 2, "batch_size": 2, "net_arch": [2]}


@pytest.fixture
def load_project(tmp_path_factory, monkeypatch):
    """Return a function that writes the user's module with some text replaced, and imports it."""
    path = tmp_path_factory.mktemp("project") / "user_project.py"
    monkeypatch.syspath_prepend(path.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(old="", new=""):
        path.write_text(SOURCE.replace(old, new))
        sys.modules.pop(path.stem, None)
        importlib.invalidate_caches()
        return importlib.import_module(path.stem)

    yield load
    sys.modules.pop(path.stem, None)


@pytest.fixture
def trained_runs(monkeypatch):
    """The variant and the seed of each run that is trained."""
    runs, run_job = [], jobs.Job.run
    monkeypatch.setattr(jobs.Job, "run", lambda job: runs.append((job.variant, job.seed)) or run_job(job))
    return runs


def run_agents(project, out, seeds=1, class_name="Optimist", **options):
    variants = {"full": {}, "mine": {"algorithm": getattr(project, class_name)}}
    return run_study("lesson1", variants, seeds, out, **QUIET, **LEARNING, **options)


def run_tiny(out, variants=("full",), seeds=1, **options):
    return run_study("lesson1", variants, seeds, out, **QUIET, **TINY | options)


def update_records(directory, **changes):
    for path in directory.glob("runs/*/seed-*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_harmless_edit_reruns_only_the_best_run_of_user_code(load_project, trained_runs, tmp_path):
    study = run_agents(load_project(), tmp_path, 3)
    best_seed, mtimes = int(np.argmax(study.scores("mine"))), get_record_mtimes(tmp_path)
    assert best_seed > 0
    for old, new, class_name in ("+ BONUS", "- 2 * BONUS", "Optimist"), ("Optimist", "Renamed", "Renamed"):
        trained_runs.clear()
        study = run_agents(load_project(old, new), tmp_path, 3, class_name)
        assert (trained_runs, get_record_mtimes(tmp_path)) == ([("mine", best_seed)], mtimes)
    assert study.variants["mine"]["algorithm"] == "Renamed"


def test_edit_that_changes_only_q_values_is_rejected_until_retrained(load_project, trained_runs, tmp_path):
    (old_record,) = run_agents(load_project(), tmp_path).records("mine")
    before, edited = read_files(tmp_path), load_project("1.0, 0.0", "1.0, -50.0")
    with pytest.raises(ValueError, match=r"Variant 'mine': seed 0 now gives.*\"retrain\".*\"reuse\""):
        run_agents(edited, tmp_path, 2)
    assert read_files(tmp_path) == before

    trained_runs.clear()
    run_agents(edited, tmp_path, stored_runs="reuse")
    assert trained_runs == []

    (new_record,) = run_agents(edited, tmp_path, stored_runs="retrain").records("mine")
    assert {variant for variant, _ in trained_runs} == {"mine"}
    assert new_record.start_q != old_record.start_q
    assert [record.start_q for record in load_study(tmp_path / "previous/1").records("mine")] == [old_record.start_q]


def test_omitted_variants_are_checked_if_they_share_code(load_project, tmp_path):
    project = load_project()
    run_tiny(tmp_path, ["full", "double"], env=project.make_env)
    project = load_project("REWARD, BONUS", "UNUSED = 1\nREWARD, BONUS")
    assert len(run_tiny(tmp_path, ["dueling"], env=project.make_env).tasks) == 1
    project.REWARD = 5.0  # No file changes.
    with pytest.raises(ValueError, match=r"'full': seed 0.*'double': it shares its env"):
        run_tiny(tmp_path, {"identical": {}}, env=project.make_env)
    study = run_tiny(tmp_path, {"identical": {}}, env=project.make_env, stored_runs="retrain")
    assert study.runs[["variant", "score"]].to_numpy().tolist() == [["identical", 10]]


@pytest.mark.parametrize(
    ("factory", "record_changes", "reason", "rerun_count"),
    [
        ("make_unseeded_env", {}, "two reruns of seed 0 differ", 2),
        ("make_env", {"seconds": verification.MAX_RERUN_SECONDS + 1}, "over 300 seconds", 0),
        ("make_env", {"hardware": "another CPU", "score": 2.5}, "current hardware", 1),
        ("make_env", {"versions": {"torch": "1.0"}, "score": 2.5}, "library versions", 1),
    ],
)
def test_source_digest_decides_if_a_rerun_cannot(
    factory, record_changes, reason, rerun_count, load_project, trained_runs, tmp_path
):
    run_tiny(tmp_path, env=getattr(load_project(), factory))
    update_records(tmp_path, **record_changes)
    run_tiny(tmp_path, env=getattr(load_project(), factory))
    assert len(trained_runs) == 1 + rerun_count
    edited = getattr(load_project("1.0, 0.0", "1.0, 0.1"), factory)
    with pytest.raises(ValueError, match=f"{reason}.* the source of user_project has changed"):
        run_tiny(tmp_path, env=edited)
    run_tiny(tmp_path, env=edited, stored_runs="reuse")
    run_tiny(tmp_path, env=edited)


def test_code_without_a_source_file_has_no_digest(tmp_path):
    exec(SOURCE, notebook := {"__name__": "notebook"})
    run_tiny(tmp_path, env=notebook["make_unseeded_env"])
    with pytest.raises(ValueError, match="no digest of its source files"):
        run_tiny(tmp_path, env=notebook["make_unseeded_env"])


def test_study_accepts_another_device_verbose_and_callback(trained_runs, tmp_path):
    run_tiny(tmp_path, ["double", "full"])
    run_tiny(tmp_path, ["double"], device="cpu", verbose=1)
    assert len(trained_runs) == 2
    study = run_tiny(tmp_path, ["double"], 2, callback=lambda: EachStep(lambda _: None))
    assert (len(study.runs), study.baseline) == (3, "full")
    update_records(tmp_path, seconds=verification.MAX_RERUN_SECONDS + 1)
    assert len(run_tiny(tmp_path, ["full"], 2, callback=partial(EachStep, id)).runs) == 4


def test_edited_registration_is_noticed(tmp_path, monkeypatch):
    def register_env(limit):
        spec = gym.envs.registration.EnvSpec("Short-v0", gym.spec("CartPole-v1").entry_point, max_episode_steps=limit)
        monkeypatch.setitem(gym.registry, spec.id, spec)

    register_env(3)
    run_tiny(tmp_path, env="Short-v0")
    register_env(4)
    with pytest.raises(ValueError, match="score 4, stored 3"):
        run_tiny(tmp_path, env="Short-v0")


def test_changed_settings_need_retrain_unless_no_run_is_stored(tmp_path):
    run_tiny(tmp_path, {"full": {}, "mine": {"env": partial(ConstantRewardEnv, 1)}})
    for mode in "verify", "reuse":
        with pytest.raises(ValueError, match=r"'mine': env was .*\"retrain\""):
            run_tiny(tmp_path, {"mine": {"env": partial(ConstantRewardEnv, 2)}}, stored_runs=mode)
    assert run_tiny(tmp_path, {"mine": {"env": partial(ConstantRewardEnv, 2)}}, stored_runs="retrain").scores(
        "mine"
    ) == [4]
    shutil.rmtree(tmp_path / "runs/mine")
    study = run_tiny(tmp_path, {"mine": {"env": partial(ConstantRewardEnv, 3)}})
    assert (study.scores("mine"), list(study.tasks)) == ([6], ["CartPole-v1 (200 steps)", "ConstantRewardEnv(3)"])


def test_variant_without_runs_keeps_its_position_only_if_requested(tmp_path):
    run_tiny(tmp_path, ["double", "dueling", "neither"])
    for name in "double", "neither":
        shutil.rmtree(tmp_path / "runs" / name)
    study = run_tiny(tmp_path, ["dueling", "double"])
    assert (list(study.variants), study.baseline) == (["double", "dueling"], "double")


def test_fixing_a_crash_retrains_a_variant_that_has_no_score(load_project, tmp_path):
    broken = load_project("ConstantRewardEnv(REWARD)", "ConstantRewardEnv(float('nan'))")
    assert run_tiny(tmp_path, env=broken.make_env).runs.status.tolist() == ["diverged"]
    assert run_tiny(tmp_path, env=load_project().make_env).runs.score.tolist() == [2]
    assert load_study(tmp_path / "previous/1").runs.status.tolist() == ["diverged"]


def make_limited_factory(limit):
    return lambda: gym.make("CartPole-v1", max_episode_steps=limit)


def test_format_1_study_of_swept_lambdas_extends(tmp_path):
    def extend_study(limits):
        settings = {"vary": {"env": [*map(make_limited_factory, limits)]}, "total_episodes": 5, "n_final_episodes": 1}
        return run_study("lesson1", ["full"], 2, directory, **settings, **QUIET).runs.score.tolist()

    directory = shutil.copytree(FIXTURES / "lambda_study_v1", tmp_path / "study")
    with pytest.raises(ValueError, match="be157df7827f"):
        extend_study([5, 7])
    assert extend_study([5, 6]) == [5, 5, 6, 6]
    assert extend_study([5, 6, 7]) == [5, 5, 6, 6, 7, 7]


def test_format_1_study_of_named_lambdas_extends(tmp_path):
    def extend_study(variants, limit):
        settings = {"net_arch": [4], "buffer_size": 200, "learning_starts": 60, "total_timesteps": 100}
        settings |= {"n_eval_episodes": 1, "n_final_episodes": 1, "env": make_limited_factory(limit)}
        return run_study("lesson1", variants, 2, directory, **settings, **QUIET)

    directory = shutil.copytree(FIXTURES / "named_lambda_study_v1", tmp_path / "study")
    for variants in ["full"], ["dueling"]:
        with pytest.raises(ValueError, match="Variant 'full'"):
            extend_study(variants, 14)
    study = extend_study(
        {"full": {}, "falling": {"learning_rate": lambda left: 0.01 * left}, "double": {"double": True}}, 15
    )
    assert (study.runs.variant.tolist(), len(study.tasks)) == (["full"] * 2 + ["falling"] * 2 + ["double"] * 2, 1)


def test_format_1_study_of_swept_schedules_extends(tmp_path):
    directory = shutil.copytree(FIXTURES / "schedule_study_v1", tmp_path / "study")
    settings = {"net_arch": [4], "buffer_size": 200, "learning_starts": 60, "total_timesteps": 400}
    settings |= {"n_eval_episodes": 1, "n_final_episodes": 1, "stored_runs": "reuse"}
    vary = {"learning_rate": [lambda left: 0.01 * left, lambda left: 0.03 * left]}
    study = run_study("lesson1", ["full"], 2, directory, vary=vary, **settings, **QUIET)
    assert study.runs.groupby("variant").size().tolist() == [2, 2]
