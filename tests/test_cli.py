import json
import shutil
import sys

import pytest

from sb3_dqn_lessons import load_study

SHORT = "--set total_episodes=30 --set n_final_episodes=2"


@pytest.fixture
def without_report(monkeypatch):
    """Skip the figures, which take most of a small study's time."""
    monkeypatch.setattr("sb3_dqn_lessons.studies.write_report", lambda study: None)


def test_train_resume_wobble_export_and_demo_commands(cli, tmp_path):
    command = f"train --out a --set double=true --set buffer-size=1e3 --set net_arch=[8,4] --set loss=huber {SHORT}"
    assert "30 episodes" in cli(command)
    settings = json.loads((tmp_path / "a/run.json").read_text())["settings"]
    assert [settings[name] for name in ("double", "buffer_size", "net_arch", "loss")] == [True, 1000, [8, 4], "huber"]
    assert "already holds a run" in cli(command)
    assert "40 episodes" in cli(f"{command} --resume --set total_episodes=40")
    assert json.loads(cli("wobble a --json"))["count"] == 40
    assert "40 episodes" in cli("wobble a")
    cli("export a/last_model.zip"), cli("demo a")
    assert {path.name for path in tmp_path.iterdir()} == {"a", "wobble.png", "policy.json", "demo.html"}


def test_tuple_observations_and_a_frequency_in_episodes(cli):
    assert "30 episodes" in cli(f"train --env Blackjack-v1 --set train_freq=[1,'episode'] {SHORT}")


def test_a_sweep_and_its_report_from_stored_results_alone(cli, tmp_path):
    output = cli(f"study --seeds 2 --first-seed 5 --jobs 1 --out s --vary buffer_size=500,10000 {SHORT}")
    assert "Against buffer_size=10000" in output
    assert load_study("s").runs.seed.tolist() == [5, 6, 5, 6]
    page = (tmp_path / "s/report.html").read_text()
    (tmp_path / "s/report.html").unlink()
    shutil.rmtree(tmp_path / "s/figures")
    assert cli("report s") == output
    assert (tmp_path / "s/report.html").read_text() == page


def test_saved_model_of_a_study_is_evaluated_and_exported(cli, without_report):
    cli(f"study --variants full --seeds 1 --jobs 1 --out s --save-models --stored-runs reuse {SHORT}")
    assert len(json.loads(cli("evaluate s/runs/full/seed-0 --episodes 2 --json"))["episodes"]) == 2
    assert cli("export s/runs/full/seed-0") == "Wrote policy.json\n"


def test_a_study_of_classes_in_the_current_directory(cli, tmp_path, monkeypatch, without_report):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    source = "from stable_baselines3 import A2C\nfrom study_toys import ConstantRewardEnv\n"
    source += "class Mine(A2C): pass\n"
    source += "def rich(): return ConstantRewardEnv(50)"
    (tmp_path / "my_idea.py").write_text(source)
    task = "--env my_idea:ConstantRewardEnv --eval-env my_idea:rich --set env_kwargs.length=3 --set score_episodes=1"
    variants = "--variants double+dueling,my_idea:Mine --baseline my_idea:Mine"
    output = cli(f"study {variants} --until-decided --seeds 1 --jobs 1 --out s {task} {SHORT}")
    assert "Against my_idea:Mine" in output
    study = load_study("s")
    assert (study.runs.score.tolist(), study.runs.steps.tolist()) == ([100, 100], [90, 90])
    assert cli(study.manifest.commands[0].removeprefix("dqn-lessons ") + " --out s --jobs 1") == output
    assert "episodes, Mine." in cli(f"train --algorithm my_idea:Mine --set ent_coef=0.1 {task} {SHORT}")


def test_check_states_its_test_before_its_verdict(cli):
    output = cli("check parameters,target")
    assert output.index("11.889 to 11.891") < output.index("2 hold, 0 fail")
    assert cli("check --list").count("\n    ") > 19


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("train --set gamma", "KEY=VALUE"),
        ("train --set seed=3", "has a separate option"),
        ("train --set gamma=high", "gamma must be a number"),
        ("train --set policy_kwargs=3", "policy_kwargs must be a dict"),
        ("train --set policy=CnnPolicy", "only with images"),
        ("train --set device=gpu", "cuda"),
        ("train --env Pendulum-v1", "SAC"),
        ("study --variants full,nether", "mean 'neither'"),
        ("study --reference CartPole-v1=500", "TASK=LOW,HIGH"),
        ("report nowhere", "no study"),
        ("export nowhere.zip", "no model"),
    ],
)
def test_invalid_command_prints_the_cause_and_writes_nothing(cli, command, expected, tmp_path):
    assert expected in cli(command)
    assert not list(tmp_path.iterdir())
