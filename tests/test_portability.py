"""Names, commands and tables that must work on any system and in a terminal of 100 columns."""

import ntpath
import shlex
import subprocess
from pathlib import Path, PureWindowsPath

import pytest
from typer.testing import CliRunner

from sb3_dqn_lessons import run_study
from sb3_dqn_lessons.cli import app
from sb3_dqn_lessons.experiments import shell_commands
from sb3_dqn_lessons.experiments.claims.checking import Outcome
from sb3_dqn_lessons.experiments.claims.definitions import CLAIMS
from sb3_dqn_lessons.experiments.statistics import Estimate
from sb3_dqn_lessons.experiments.studies.records import get_record_path
from sb3_dqn_lessons.pages import terminal

TINY = {"total_timesteps": 30, "n_eval_episodes": 1, "n_final_episodes": 1, "score_episodes": 1, "n_jobs": 1}
ARGUMENTS = [
    "plain",
    "a,b",
    "two words",
    "kw={'a': [1, 2]}",
    "a;b&c",
    "$HOME",
    "`id`",
    'say "hi"',
    "100%",
    "a\\b",
    "é",
    "",
]


def list_invalid_windows_paths(directory):
    return [path for path in directory.rglob("*") if "\\" in path.name or ntpath.isreserved(f"runs/{path.name}")]


@pytest.mark.skipif(shell_commands.WINDOWS, reason="needs sh")
def test_command_arguments_round_trip_through_a_shell():
    line = shell_commands.format_command("printf", "%s\\n", *ARGUMENTS)
    assert (
        subprocess.run(["sh", "-c", line], capture_output=True, text=True, check=True).stdout.splitlines() == ARGUMENTS
    )
    assert shlex.split(line)[2:] == ARGUMENTS


def test_commands_for_windows(monkeypatch):
    monkeypatch.setattr(shell_commands, "WINDOWS", True)
    directory, program = PureWindowsPath(r"runs\my study"), PureWindowsPath(r"C:\My tools\tensorboard")
    assert shell_commands.format_command("tensorboard", "--logdir", directory) == 'tensorboard --logdir "runs/my study"'
    assert shell_commands.format_command(program, "it's $5") == "& \"C:/My tools/tensorboard\" 'it''s $5'"


def test_study_with_reserved_names_is_valid_on_windows_and_fits_100_columns(tmp_path, capsys):
    variants = {name: {} for name in ["aux", "NUL.txt", 'a:b/c?"', "dots...", "a very long name " * 8]}
    tasks = {"max_episode_steps": [3, 4, 5, 6]}
    study = run_study("plain", variants, 1, tmp_path, vary=tasks, progress=False, report=False, **TINY)
    reported = run_study("plain", variants, 1, tmp_path / "one", progress=False, **TINY)
    assert len(list(reported.directory.glob("tensorboard/seeds/*"))) == 5
    assert not list_invalid_windows_paths(tmp_path)
    terminal.show_study(study)
    lines = [line for line in capsys.readouterr().out.splitlines() if str(tmp_path) not in line]
    assert max(map(len, lines)) <= 100
    assert sum("Mean rank" in line for line in lines) == 2


def test_a_variant_stored_under_a_device_name_is_still_found(tmp_path):
    assert get_record_path(tmp_path, "aux", 0).parent.name != "aux"
    (tmp_path / "runs/aux").mkdir(parents=True)
    assert get_record_path(tmp_path, "aux", 0).parent.name == "aux"


def test_default_run_directory_is_valid_on_windows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = "train plain --variant stable_baselines3:DQN --set total_timesteps=30 --set n_final_episodes=1"
    assert CliRunner().invoke(app, words.split()).exit_code == 0
    assert Path("runs/plain-stable_baselines3_DQN-seed0/run.json").exists()
    assert not list_invalid_windows_paths(tmp_path)


@pytest.mark.parametrize(
    "estimate", [Estimate(-0.001234, -0.004321, -0.0001234), Estimate(1, float("nan"), float("nan"))]
)
def test_claims_fit_100_columns_without_wrapping_an_estimate(estimate, capsys):
    terminal.show_claims(list(CLAIMS.values()))
    terminal.show_outcomes([Outcome(claim, [estimate] * len(claim.checks)) for claim in CLAIMS.values()], [], 30)
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines())) <= 100
    assert text.count(terminal._format_estimate(estimate)) == sum(len(claim.checks) for claim in CLAIMS.values())
