import gc
import json
import re
import runpy
import sys
import weakref
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import Counter, EachStep, get_weights

from sb3_dqn_lessons import LessonDQN, make_model, train
from sb3_dqn_lessons.callbacks import evaluate, measure_wobble
from sb3_dqn_lessons.experiments.environments import Environments
from sb3_dqn_lessons.experiments.files import lock_directory
from sb3_dqn_lessons.experiments.recipes import get_recipe
from sb3_dqn_lessons.experiments.runs import training

EXAMPLES = Path(__file__).parent.parent / "examples"
SHORT = {"total_episodes": 45, "learning_starts": 100, "n_final_episodes": 3}


def read_scalars(directory, tag):
    return EventAccumulator(str(directory / "tensorboard"), {"scalars": 0}).Reload().Scalars(tag)


def make_interrupting_callback(step):
    def raise_interrupt(callback):
        if callback.num_timesteps == step:
            raise KeyboardInterrupt

    return EachStep(raise_interrupt)


def test_lesson_1_has_the_lessons_settings():
    model, rates = make_model("lesson1", learning_starts=10**6), {}
    assert sum(parameter.numel() for parameter in model.q_net.parameters()) == 4610
    assert (model.loss, model.max_grad_norm, model.batch_size, model.buffer_size) == ("mse", None, 64, 10_000)
    assert model.env.get_attr("spec")[0].max_episode_steps == 200
    model.learn(
        12_000, EachStep(lambda cb: rates.setdefault(cb.model._episode_num, set()).add(cb.model.exploration_rate))
    )
    assert len(rates) > 100
    for episode, (rate,) in rates.items():
        assert rate == pytest.approx(max(0.05, 1 - episode / 100))


def test_lesson_2_has_the_lessons_settings():
    run = train("lesson2", total_timesteps=11_000, n_final_episodes=1, score_episodes=20)
    assert (run.model._n_updates, run.model.double, run.model.batch_size) == (100, True, 128)
    assert run.model.exploration_rate == pytest.approx(1 - 0.95 * 0.11)
    assert run.score == evaluate(run.model, "CartPole-v1", 20, seed=1000).mean()


@pytest.mark.parametrize(("variant", "timeouts"), [("full", 2), ("timeout-bug", 0)])
def test_the_timeout_bug_reaches_the_buffer(variant, timeouts):
    buffer = make_model("lesson1", variant=variant, max_episode_steps=5).learn(10).replay_buffer
    assert (buffer.dones.sum(), buffer.timeouts.sum()) == (2, timeouts)


def test_changing_the_task_or_the_budget_resets_the_previous_limit():
    assert make_model("lesson1", env="Acrobot-v1").env.get_attr("spec")[0].max_episode_steps == 500
    recipe = get_recipe("lesson1", total_timesteps=9, exploration_steps=5)
    assert (recipe.total_episodes, recipe.agent["exploration_episodes"]) == (None, None)


@pytest.mark.parametrize(
    "make",
    [lambda: Counter, Counter, lambda: make_vec_env(Counter, 2), lambda: lambda: VecNormalize(make_vec_env(Counter))],
    ids=["factory", "instance", "VecEnv", "VecEnv factory"],
)
def test_any_form_of_environment_trains_and_resumes(make, tmp_path):
    first = train(env=make(), out=tmp_path, **SHORT | {"total_episodes": 20})
    again = train(env=make(), out=tmp_path, resume=True, **SHORT)
    assert (first.returns[0], len(first.returns), len(again.returns)) == (28, 20, 45)
    if normalizer := again.model.get_vec_normalize_env():
        assert normalizer.obs_rms.count > 45 * 7


def test_run_equals_plain_learn_and_its_logs_are_complete(tmp_path):
    run = train(seed=3, out=tmp_path, **SHORT)
    steps = run.model.num_timesteps
    bare = make_model(seed=3, **SHORT).learn(steps - 1)  # the run stops before its last step's update
    np.testing.assert_array_equal(get_weights(run.model.q_net), get_weights(bare.q_net))
    assert (len(run.returns), run.returns.sum(), run.score) == (45, steps, run.returns.mean())
    assert run.wobble == measure_wobble(run.returns)
    assert [e.timestep for e in run.evaluations] == [run.ends[19], run.ends[39], steps]

    assert [(e.step, e.value) for e in read_scalars(tmp_path, "episode/return")] == list(
        zip(run.ends, run.returns, strict=True)
    )
    for tag in "rollout/exploration_rate", "train/loss", "train/mean_q", "eval/mean_reward", "wobble/drawdown":
        assert read_scalars(tmp_path, tag)[-1].step == steps
    assert b"buffer_size" in b"".join(
        EventAccumulator(str(tmp_path / "tensorboard")).Reload().PluginTagToContent("hparams").values()
    )
    assert pd.read_csv(tmp_path / "episodes.csv")["return"].tolist() == run.returns.tolist()

    task, seed = (
        Environments(run.recipe).make_eval_env,
        json.loads((tmp_path / "best_model.json").read_text())["setup"]["seed"],
    )
    for name, score in ("best", run.best_score), ("last", run.last_score):
        assert evaluate(DQN.load(tmp_path / f"{name}_model"), task, 3, seed + 5).mean() == score


def test_a_finished_runs_buffer_is_freed_without_waiting_for_the_collector():
    train(**SHORT)  # lets the imports that it causes, and their cycles, happen first
    gc.disable()
    try:
        buffer = weakref.ref(train(**SHORT).model.replay_buffer)
        assert buffer() is None
    finally:
        gc.enable()


def test_evaluations_happen_at_multiples_of_eval_freq():
    run = train("plain", total_timesteps=900, eval_freq=300, value_bias_freq=400, n_envs=3)
    assert [e.timestep for e in run.evaluations] == [300, 600, 900]
    assert [m.timestep for m in run.value_bias] == [402, 801, 900]


def test_after_ctrl_c_the_logs_are_complete_and_the_run_resumes(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(out=tmp_path, callback=make_interrupting_callback(555), prioritized=True, **SHORT)
    assert read_scalars(tmp_path, "train/loss")[-1].step == 555
    before, seen = pd.read_csv(tmp_path / "episodes.csv"), []
    recorder = EachStep(
        lambda cb: seen.append((cb.model.replay_buffer.pos, cb.model.exploration_rate, cb.model._n_updates))
    )
    run = train(out=tmp_path, resume=True, callback=recorder, prioritized=True, **SHORT)
    assert seen[:2] == [(554 + i, pytest.approx(1 - len(before) / 100), 454 + i) for i in (0, 1)]
    assert run.returns[: len(before)].tolist() == before["return"].tolist()
    assert [e.value for e in read_scalars(tmp_path, "episode/return")] == run.returns.tolist()
    assert train(out=tmp_path, resume=True, prioritized=True, **SHORT).returns.tolist() == run.returns.tolist()


def test_a_killed_run_resumes_from_its_last_checkpoint(tmp_path, monkeypatch):
    kept = []
    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    keep = EachStep(
        lambda cb: kept.append((tmp_path / "checkpoint.npz").read_bytes()) if cb.num_timesteps == 200 else None
    )
    train(out=tmp_path, callback=keep, **SHORT | {"total_episodes": 20})
    (tmp_path / "checkpoint.npz").write_bytes(kept[0])
    monkeypatch.undo()
    run = train(out=tmp_path, resume=True, **SHORT)
    assert [e.value for e in read_scalars(tmp_path, "episode/return")] == run.returns.tolist()


def test_stored_run_is_replaced_only_with_overwrite(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    train(out=tmp_path, **SHORT)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(FileExistsError, match="already holds a run"):
        train(out=tmp_path, **SHORT)
    with pytest.raises(ValueError, match="batch_size was 64 and is now 8"):
        train(out=tmp_path, resume=True, batch_size=8, **SHORT)
    with pytest.raises(ValueError, match="gamma"):
        train(out=tmp_path, overwrite=True, gamma=2)
    with lock_directory(tmp_path), pytest.raises(ValueError, match="Another process"):
        train(out=tmp_path, overwrite=True)
    assert {path: path.read_bytes() for path in before} == before
    run = train(seed=1, out=tmp_path, overwrite=True, **SHORT)
    assert [e.value for e in read_scalars(tmp_path, "episode/return")] == run.returns.tolist()
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"recipe": "leson1"}, "mean 'lesson1'"),
        ({"variant": "no_replay"}, "mean 'no-replay'"),
        ({"bufer_size": 5}, "mean 'buffer_size'"),
        ({"env": "CartPol-v1"}, "Did you mean"),
        ({"net_arch": 64}, "list of widths"),
        ({"total_episodes": 0}, "total_episodes"),
        ({"final_learning_rate": 0}, "budget in steps"),
        ({"seed": -1}, "seed"),
        ({"recipe": {"gamma": 0.9}}, "no budget"),
        (
            {"env": make_vec_env("CartPole-v1"), "variant": "timeout-bug"},
            "timeout_bug=True.*cannot be applied to a VecEnv",
        ),
    ],
)
def test_invalid_arguments_name_the_fix(arguments, message):
    with pytest.raises(ValueError, match=message):
        train(**arguments)


def run_example(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["train_cartpole.py", *arguments])
    return runpy.run_path(str(EXAMPLES / "train_cartpole.py"), run_name="__main__")


def test_example_teaches_lesson_1_and_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/lesson1-full-seed0").mkdir(parents=True)
    directory = tmp_path / "runs/lesson1-full-seed0-2"

    def dump_or_interrupt(logger, step, original=Logger.dump):
        if step > 1_000:
            raise KeyboardInterrupt
        original(logger, step)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(Logger, "dump", dump_or_interrupt)
        run_example(monkeypatch)
    with pytest.raises(SystemExit, match="2"):
        run_example(monkeypatch, "--out", str(directory))
    script = run_example(monkeypatch, "--out", str(directory), "--resume")
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("276-300", "Wobble", "did not forget", "best network", "--logdir"))
    assert script["returns"][:40] == train("lesson1", total_episodes=40, n_final_episodes=1).returns.tolist()
    assert [event.value for event in read_scalars(directory, "episode/return")][-200:] == script["returns"][-200:]
    best = LessonDQN.load(directory / "best_model.zip")
    assert evaluate(best, lambda: gym.make("CartPole-v1", max_episode_steps=200), 20).mean() >= 195

    explicit_defaults = {"replay": True, "target_network": True}
    assert script["LESSON1"].change(name="lesson1", collapse_below=100) == get_recipe("lesson1", **explicit_defaults)
    imported = re.findall(
        r"^from (sb3_dqn_lessons\S*) import", (EXAMPLES / "train_cartpole.py").read_text(), re.MULTILINE
    )
    assert imported == ["sb3_dqn_lessons", "sb3_dqn_lessons.callbacks", "sb3_dqn_lessons.wrappers"]


def test_pong_trains_saves_and_resumes(tmp_path):
    pytest.importorskip("ale_py")
    # The limit counts frames, and is long enough for the opponent to score.
    small = {"max_episode_steps": 400, "learning_starts": 80, "batch_size": 4, "buffer_size": 2_000}
    small |= {"n_eval_episodes": 1, "n_final_episodes": 1, "score_episodes": 1}
    first = train("atari", out=tmp_path, total_timesteps=110, **small)
    assert (tmp_path / "checkpoint.npz").stat().st_size < 60e6
    run = train("atari", out=tmp_path, total_timesteps=130, resume=True, **small)
    assert run.model.observation_space.shape == (4, 84, 84)
    assert (run.model.replay_buffer.pos, run.model._n_updates) == (132, 13)
    np.testing.assert_array_equal(
        run.model.replay_buffer.observations[:100], first.model.replay_buffer.observations[:100]
    )
    assert max(run.returns[0], run.last_score) < 0


@pytest.mark.parametrize(("power", "halfway"), [(None, 0.3), (2, 0.2)])
def test_learning_rate_decays_and_stock_dqn_reads_its_schedule(tmp_path, power, halfway):
    make_model("plain", learning_rate=0.5, final_learning_rate=0.1, decay_power=power).save(tmp_path / "model")
    schedule = DQN.load(tmp_path / "model").lr_schedule
    assert [schedule(left) for left in (1, 0.5, 0, -0.1)] == pytest.approx([0.5, halfway, 0.1, 0.1])
    assert schedule.value_schedule.func is np.interp  # It unpickles without this package.
