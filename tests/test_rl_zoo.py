import json
import runpy
import sys
from pathlib import Path

import gymnasium as gym
import torch as th

from sb3_dqn_lessons import LessonDQN
from sb3_dqn_lessons.callbacks import BestModelCallback

EXAMPLE = Path(__file__).parent.parent / "examples/rl_zoo"


def test_rl_zoo_trains_evaluates_and_resumes_with_the_callbacks_and_wrappers(tmp_path, monkeypatch, capsys):
    def run_train_script(*arguments):
        common = ["--algo", "lesson_dqn", "--env", "CartPole-v1", "--conf-file", str(EXAMPLE / "lesson_dqn.yml")]
        monkeypatch.setattr(sys, "argv", ["train.py", *common, "--seed", "0", "--save-replay-buffer", *arguments])
        runpy.run_path(str(EXAMPLE / "train.py"), run_name="__main__")

    for module in gym.wrappers, gym.wrappers.common:
        monkeypatch.setattr(module, "TimeLimit", module.TimeLimit)  # the zoo replaces it for the whole process
    monkeypatch.chdir(tmp_path)
    run_train_script("-n", "1500", "--env-kwargs", "max_episode_steps:15")
    directory = tmp_path / "logs/lesson_dqn/CartPole-v1_1"
    model = LessonDQN.load(directory / "CartPole-v1.zip")
    model.load_replay_buffer(directory / "replay_buffer.pkl")
    assert (model.dueling, model.active_engine, model._n_updates) == (True, "compiled", 1000)
    assert model.replay_buffer.timeouts.sum() > 10  # the second wrapper undid the first
    assert json.loads((tmp_path / "runs/zoo-best/best_model.json").read_text())["fresh_score"] > 8
    assert "largest drawdown" in capsys.readouterr().out

    options = ["--algo", "lesson_dqn", "--env", "CartPole-v1", "--folder", "logs", "--no-render", "-n", "30"]
    monkeypatch.setattr(sys, "argv", ["enjoy.py", *options])
    runpy.run_path(str(EXAMPLE / "enjoy.py"), run_name="__main__")
    assert "Mean episode length: 1" in capsys.readouterr().out  # The stored env_kwargs limit it to 15 steps.

    run_train_script("-n", "600", "--trained-agent", str(directory / "CartPole-v1.zip"))
    resumed = LessonDQN.load(tmp_path / "logs/lesson_dqn/CartPole-v1_2/CartPole-v1.zip")
    assert resumed._n_updates == 1100
    assert not th.equal(resumed.q_net.q_net[1].weight, model.q_net.q_net[1].weight)

    monkeypatch.undo()  # a best model chosen under the zoo is kept when a new run starts outside it
    best = BestModelCallback("CartPole-v1", tmp_path / "runs/zoo-best", n_final_episodes=0)
    LessonDQN("MlpPolicy", "CartPole-v1", seed=0).learn(1, best)
    assert json.loads((tmp_path / "runs/zoo-best/previous/1/best_model.json").read_text())["best_timestep"] > 500
