import io
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from callback_toys import (
    ConstantEnv,
    ScheduledCallback,
    make_action_setter,
    make_frozen_model,
    make_small_model,
    read_scalars,
)
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_dqn_lessons.callbacks import BestModelCallback, evaluate
from sb3_dqn_lessons.callbacks.support import best_model_files

make_bonus_env = partial(ConstantEnv, reward=0.0, bonus=1.0)  # Always taking action a scores 5a.


def run_training(directory, actions, env=make_bonus_env, model=None, **options):
    """Train for 20 steps per action, with that action greedy at the evaluation that ends them."""
    best = BestModelCallback(env, directory, **{"eval_freq": 20, "n_eval_episodes": 2, "n_final_episodes": 3} | options)
    model = model or make_frozen_model(DQN, make_bonus_env())
    model.learn(
        20 * len(actions),
        [ScheduledCallback({20 * i + 1: make_action_setter(action) for i, action in enumerate(actions)}), best],
    )
    return best


def make_trained_model(**settings):
    """Return a model that has had an update, so that its next run is a continuation."""
    return make_frozen_model(DQN, make_bonus_env(), **settings).learn(16)


def get_score(model):
    return evaluate(model, make_bonus_env, 1)[0]


def read_record(directory):
    return json.loads((directory / "best_model.json").read_text())


def test_tie_selects_the_later_model_and_both_scores_are_reported(tmp_path, capsys):
    best = run_training(
        tmp_path, [1, 2, 2, 0], model=make_frozen_model(DQN, make_bonus_env(), tensorboard_log=str(tmp_path)), verbose=1
    )
    assert best.evaluations == [(20, 5), (40, 10), (60, 10), (80, 0)]
    assert (best.best_score, best.best_timestep, best.fresh_score) == (10, 60, 10)
    saved = DQN.load(tmp_path / "best_model.zip")
    assert (get_score(saved), saved.num_timesteps, get_score(best.model)) == (10, 60, 0)
    assert (
        read_record(tmp_path).items()
        >= {"version": 3, "best_score": 10, "best_timestep": 60, "fresh_score": 10}.items()
    )
    assert "10.0 when selected, 10.0 on 3 fresh episodes" in capsys.readouterr().out
    logged = read_scalars(tmp_path)
    assert (logged["eval/mean_reward"], logged["eval/fresh_score"]) == (best.evaluations, [(80, 10)])
    assert [value for _, value in logged["eval/best_score"]] == [5, 10, 10, 10]


def test_evaluation_seeds_are_fixed_and_training_end_is_idempotent():
    env = make_bonus_env()
    best = run_training(None, [0, 1], env=env, seed=7)
    best.on_training_end()
    assert env.seeds == [7, 8] * 2 + [9, 10, 11]
    assert best.fresh_seed == 9


def test_the_fresh_score_is_that_of_the_saved_model(tmp_path):
    best = BestModelCallback("CartPole-v1", tmp_path, 32, 3, n_final_episodes=7)
    make_small_model(PPO, "CartPole-v1", learning_rate=0.02).learn(160, best)
    saved = PPO.load(tmp_path / "best_model.zip")
    assert best.best_score == evaluate(saved, "CartPole-v1", 3, best.seed).mean()
    assert best.fresh_score == evaluate(saved, "CartPole-v1", 7, best.fresh_seed).mean() != best.best_score


def test_a_run_shorter_than_eval_freq_still_saves_its_final_weights(tmp_path):
    model = make_small_model(PPO, "CartPole-v1").learn(
        16, BestModelCallback("CartPole-v1", tmp_path, n_final_episodes=0)
    )
    saved = PPO.load(tmp_path / "best_model.zip")
    np.testing.assert_array_equal(saved.policy.parameters_to_vector(), model.policy.parameters_to_vector())


@pytest.mark.parametrize(
    ("schedule", "steps"), [({"eval_freq": 20}, [21, 42, 60]), ({"eval_every_episodes": 4}, [30, 45, 60])]
)
def test_schedules_count_all_environments_and_continue_across_calls(schedule, steps):
    best, model = (
        BestModelCallback(make_bonus_env, None, **schedule),
        make_frozen_model(DQN, DummyVecEnv([make_bonus_env] * 3)),
    )
    model.learn(36, best).learn(36, best, reset_num_timesteps=False)
    assert [step for step, _ in best.evaluations] == sorted([*steps, 36, 72])


def test_environments_are_built_once_and_closed():
    built = []
    run_training(None, [0, 1, 2], env=lambda: built.append(make_bonus_env()) or built[-1], max_envs=9)
    assert [env.closed for env in built] == [True] * 3


def test_restore_keeps_tensor_addresses():
    model = make_frozen_model(DQN, make_bonus_env())
    addresses = [weights.data_ptr() for weights in model.policy.parameters()]
    run_training(None, [2, 0], model=model, restore_best=True)
    assert get_score(model) == 10
    assert addresses == [weights.data_ptr() for weights in model.policy.parameters()]
    with pytest.raises(RuntimeError, match="no best model"):
        BestModelCallback(make_bonus_env, None).restore()


def test_statistics_are_from_the_best_timestep(tmp_path):
    env = VecNormalize(DummyVecEnv([make_bonus_env]))
    best = run_training(tmp_path, [2, 0], model=make_frozen_model(DQN, env))
    saved = VecNormalize.load(tmp_path / "best_vecnormalize.pkl", DummyVecEnv([make_bonus_env]))
    assert (round(saved.obs_rms.count), round(env.obs_rms.count)) == (21, 41)  # One reset, then the steps.
    best.restore()
    assert round(env.obs_rms.count) == 21


def test_new_run_reports_its_scores_and_moves_the_stored_model(tmp_path, capsys):
    run_training(tmp_path, [2])
    run_training(tmp_path, [1])
    files = {path.name: path.read_bytes() for path in tmp_path.glob("[be]*")}
    best = run_training(tmp_path, [0])
    assert (best.best_score, best.fresh_score, read_record(tmp_path)["fresh_score"]) == (0, 0, 0)
    assert {path.name: path.read_bytes() for path in (tmp_path / "previous/2").iterdir()} == files and len(files) == 3
    assert read_record(tmp_path / "previous/1")["best_score"] == 10
    assert capsys.readouterr().out.splitlines() == [
        f"Moved the best model of an earlier run to {tmp_path / 'previous' / index}." for index in "12"
    ]


def test_continuation_evaluates_the_stored_model_on_the_current_env(tmp_path):
    run_training(tmp_path, [0, 1])
    worse = run_training(
        tmp_path, [0], partial(make_bonus_env, length=7), make_trained_model(), restore_best=True, n_eval_episodes=3
    )
    assert (worse.best_score, worse.fresh_score, worse.best_timestep, get_score(worse.model)) == (7, 7, 40, 5)
    assert worse.evaluations == [(20, 0)] and read_record(tmp_path)["best_score"] == 7
    run_training(
        tmp_path, [2], partial(make_bonus_env, length=1), make_trained_model()
    )  # 2 is below the stored score, but beats its model.
    assert (get_score(DQN.load(tmp_path / "best_model.zip")), read_record(tmp_path)["fresh_score"]) == (10, 2)
    assert not (tmp_path / "previous").exists()


@pytest.mark.parametrize("writer", [BestModelCallback, EvalCallback])
@pytest.mark.parametrize(
    ("network", "expected"),
    [({}, 10), ({"net_arch": [8]}, 0), ({"activation_fn": torch.nn.Tanh}, 0)],
)
def test_continuation_keeps_only_a_model_that_it_can_evaluate(tmp_path, writer, network, expected):
    base = {"net_arch": [16], "activation_fn": torch.nn.ReLU}
    if writer is EvalCallback:
        callback = EvalCallback(
            Monitor(make_bonus_env()), eval_freq=20, best_model_save_path=tmp_path, log_path=tmp_path
        )
    else:
        callback = BestModelCallback(make_bonus_env, tmp_path, 20, 1, n_final_episodes=0)
    make_frozen_model(DQN, make_bonus_env(), policy_kwargs=base).learn(
        20, [ScheduledCallback({1: make_action_setter(2)}), callback]
    )
    assert run_training(tmp_path, [0], model=make_trained_model(policy_kwargs=base | network)).fresh_score == expected
    assert get_score(DQN.load(tmp_path / ("best_model.zip" if expected else "previous/1/best_model.zip"))) == 10


@pytest.mark.parametrize("make_model", [lambda: make_frozen_model(DQN, make_bonus_env()), make_trained_model])
def test_corrupt_files_move_to_previous(tmp_path, make_model):
    names = "best_model.zip", "best_model.json", "best_vecnormalize.pkl", "evaluations.npz"
    for name in names:
        (tmp_path / name).write_text("[1")
    assert run_training(tmp_path, [1], model=make_model()).fresh_score == read_record(tmp_path)["fresh_score"] == 5
    assert [(tmp_path / "previous/1" / name).read_text() for name in names] == ["[1"] * 4


def test_callback_keeps_its_best_across_models_and_other_runs(tmp_path):
    best = run_training(tmp_path, [2])
    make_frozen_model(DQN, make_bonus_env()).learn(20, [ScheduledCallback({1: make_action_setter(0)}), best])
    assert best.best_score == 10 and not (tmp_path / "previous").exists()
    run_training(tmp_path, [1])
    make_frozen_model(DQN, make_bonus_env()).learn(20, [ScheduledCallback({1: make_action_setter(0)}), best])
    assert get_score(DQN.load(tmp_path / "best_model.zip")) == read_record(tmp_path)["fresh_score"] == 10
    assert read_record(tmp_path / "previous/2")["best_score"] == 5


def test_save_dir_is_locked_during_a_run(tmp_path):
    def start_other_run(_model=None):
        with ThreadPoolExecutor(1) as pool:
            errors.append(pool.submit(run_training, tmp_path, [2]).exception())

    errors = []
    make_frozen_model(DQN, make_bonus_env()).learn(
        20,
        [
            ScheduledCallback({1: make_action_setter(1), 5: start_other_run}),
            BestModelCallback(make_bonus_env, tmp_path),
        ],
    )
    assert "is locked by another run" in str(errors[0]) and read_record(tmp_path)["best_score"] == 5
    start_other_run()
    assert errors[1] is None


def test_interrupted_run_does_not_block_or_overwrite_the_next(tmp_path):
    interrupted = BestModelCallback(make_bonus_env, tmp_path, 10, 1)
    with pytest.raises(ZeroDivisionError):
        make_frozen_model(DQN, make_bonus_env()).learn(
            20, [ScheduledCallback({1: make_action_setter(1), 15: lambda _: 1 / 0}), interrupted]
        )
    assert run_training(tmp_path, [2]).fresh_score == 10
    interrupted.on_training_end()
    assert (read_record(tmp_path)["fresh_score"], read_record(tmp_path / "previous/2")["fresh_score"]) == (5, 10)


def test_interrupted_callback_can_be_used_again(tmp_path):
    best, model = BestModelCallback(make_bonus_env, tmp_path, 10, 1), make_frozen_model(DQN, make_bonus_env())
    with pytest.raises(ZeroDivisionError):
        model.learn(20, [ScheduledCallback({1: make_action_setter(1), 15: lambda _: 1 / 0}), best])
    model.learn(5, best, reset_num_timesteps=False)
    assert best.fresh_score == 5 and not (tmp_path / "previous").exists()


def test_unserializable_model_is_rejected_before_anything_changes(tmp_path):
    run_training(tmp_path, [1])
    model = make_frozen_model(DQN, make_bonus_env())
    model.mutex = threading.Lock()
    with pytest.raises(TypeError, match="'mutex'"):
        run_training(tmp_path, [2], model=model)
    assert model.num_timesteps == 0 and read_record(tmp_path)["best_score"] == 5


def test_best_files_are_available_without_a_save_dir():
    model = make_frozen_model(DQN, VecNormalize(DummyVecEnv([make_bonus_env])))
    model.visit_counts = {(1, 2): 3}
    files = run_training(None, [2, 0], model=model, keep_files=True).get_best_files()
    assert set(files) == {"best_model.zip", "best_model.json", "best_vecnormalize.pkl"}
    loaded = DQN.load(io.BytesIO(files["best_model.zip"]))
    assert (loaded.num_timesteps, loaded.visit_counts) == (20, {(1, 2): 3})


def test_failed_save_keeps_the_stored_model(tmp_path, monkeypatch):
    events = {
        1: make_action_setter(1),
        21: make_action_setter(2),
        22: lambda _: monkeypatch.setattr(torch, "save", lambda *_: 1 / 0),
    }
    with pytest.raises(ZeroDivisionError):
        make_frozen_model(DQN, make_bonus_env()).learn(
            40, [ScheduledCallback(events), BestModelCallback(make_bonus_env, tmp_path, 20, 1)]
        )
    assert get_score(DQN.load(tmp_path / "best_model.zip")) == read_record(tmp_path)["best_score"] == 5


def test_continuation_repairs_a_crash_between_two_files(tmp_path):
    run_training(tmp_path, [2], model=make_frozen_model(DQN, VecNormalize(DummyVecEnv([make_bonus_env]))))
    statistics = (tmp_path / "best_vecnormalize.pkl").read_bytes()
    (tmp_path / "best_vecnormalize.pkl").write_text("stale")
    (tmp_path / "best_model.json").unlink()
    run_training(tmp_path, [1], model=make_frozen_model(DQN, VecNormalize(DummyVecEnv([make_bonus_env]))).learn(16))
    assert (
        read_record(tmp_path)["fresh_score"] == 10 and (tmp_path / "best_vecnormalize.pkl").read_bytes() == statistics
    )


def test_eval_env_is_built_once_and_stepped_only_to_evaluate(tmp_path):
    built = []
    run_training(tmp_path, [0], env=lambda: built.append(make_bonus_env()) or built[-1], seed=0)
    assert [env.seeds for env in built] == [[0, 1, 2, 3, 4]]


def test_a_nan_score_is_never_the_best(tmp_path):
    best = run_training(tmp_path, [1], env=partial(ConstantEnv, reward=np.nan))
    assert (best.best_timestep, list(tmp_path.glob("best*"))) == (None, [])


def test_continuation_rejects_a_newer_format(tmp_path, monkeypatch):
    run_training(tmp_path, [1])
    monkeypatch.setattr(best_model_files, "VERSION", 2)
    with pytest.raises(ValueError, match="has format 3"):
        run_training(tmp_path, [2], model=make_trained_model())


@pytest.mark.parametrize("env", [5, lambda: 5, gym.make_vec("CartPole-v1"), partial(gym.make_vec, "CartPole-v1")])
def test_invalid_eval_env_is_rejected(env, tmp_path):
    with pytest.raises(TypeError, match="Cannot evaluate on"):
        run_training(tmp_path, [0], env=env)


@pytest.mark.parametrize("version", [1, 2])
def test_continues_from_an_older_format(tmp_path, version):
    directory = shutil.copytree(Path(__file__).parent / f"fixtures/best_model_v{version}", tmp_path / "best")
    best = run_training(directory, [0], model=make_trained_model(), restore_best=True)
    assert (best.best_score, best.best_timestep, best.fresh_score, get_score(best.model)) == (10, 20, 10, 10)


@pytest.mark.parametrize(
    "wrap_env",
    [
        lambda env, model: env,
        lambda env, model: lambda: env,
        lambda env, model: gym.wrappers.TimeLimit(env, 3),
        lambda env, model: VecNormalize(model.get_env()),
    ],
)
def test_rejects_the_training_environment_before_the_first_step(wrap_env):
    env = make_bonus_env()
    model = make_frozen_model(DQN, env)
    with pytest.raises(ValueError, match="is the training environment"):
        model.learn(20, BestModelCallback(wrap_env(env, model), None))
    assert model.num_timesteps == 0 and not env.closed
