import sys

import pytest
import torch

from sb3_dqn_lessons.cli import main

# The networks under test are tiny, and the tests already run on every core.
torch.set_num_threads(1)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """A function that runs a command in ``tmp_path``, and returns its error message or else its output."""
    monkeypatch.chdir(tmp_path)

    def run_command(command):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["dqn-lessons", *command.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or capsys.readouterr().out

    return run_command
