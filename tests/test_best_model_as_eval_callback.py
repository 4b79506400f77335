import os
from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from callback_toys import (
    ConstantEnv,
    ScheduledCallback,
    make_action_setter,
    make_frozen_model,
    make_small_model,
    read_scalars,
)
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import (
    CallbackList,
    EvalCallback,
    EveryNTimesteps,
    StopTrainingOnNoModelImprovement,
    StopTrainingOnRewardThreshold,
)
from stable_baselines3.common.logger import KVWriter, configure
from stable_baselines3.common.monitor import Monitor

from sb3_dqn_lessons.callbacks import BestModelCallback, HealthCallback, ValueBiasCallback, WobbleCallback
from sb3_dqn_lessons.callbacks.support import best_model_files
from sb3_dqn_lessons.callbacks.support.files import atomic_write, write_text


class Goal(gym.Wrapper):
    """Always taking action a scores 5a, and action 2 succeeds."""

    def __init__(self):
        super().__init__(ConstantEnv(reward=0.0, bonus=1.0))

    def step(self, action):
        return *self.env.step(action)[:4], {"is_success": action == 2}


def run_training(actions, *callbacks, **settings):
    script = ScheduledCallback({20 * i + 1: make_action_setter(action) for i, action in enumerate(actions)})
    return make_frozen_model(DQN, Goal(), **settings).learn(20 * len(actions), [script, *callbacks])


def make_best_callback(directory, **options):
    return BestModelCallback(Goal, directory, 20, 2, n_final_episodes=1, **options)


def make_eval_callback(**options):
    return EvalCallback(Monitor(Goal()), eval_freq=20, n_eval_episodes=2, verbose=0, **options)


@pytest.mark.parametrize(
    ("rule", "step"),
    [
        (lambda: {"callback_on_new_best": StopTrainingOnRewardThreshold(9)}, 120),
        (lambda: {"callback_after_eval": StopTrainingOnNoModelImprovement(2)}, 100),
    ],
)
def test_sb3_stopping_rules_match_eval_callback(rule, step, tmp_path):
    actions = [0, 1, 1, 0, 1, 2, 0, 0]
    assert run_training(actions, make_eval_callback(**rule())).num_timesteps == step
    for _ in range(2):
        best = make_best_callback(tmp_path, **rule())
        assert run_training(actions, best).num_timesteps == step
        assert [evaluation.timestep for evaluation in best.evaluations] == list(range(20, step + 1, 20))


def test_log_and_tags_match_eval_callback(tmp_path):
    run_training(
        [0, 2, 1], make_eval_callback(log_path=tmp_path / "a"), tensorboard_log=str(tmp_path / "a")
    ).logger.close()
    run_training([0, 2, 1], make_best_callback(tmp_path / "b"), tensorboard_log=str(tmp_path / "b"))
    with np.load(tmp_path / "a/evaluations.npz") as reference, np.load(tmp_path / "b/evaluations.npz") as actual:
        assert len(reference) == 4
        for name in reference:
            np.testing.assert_array_equal(actual[name], reference[name])
    for name in "mean_reward", "mean_ep_length", "success_rate":
        assert read_scalars(tmp_path / "b")[f"eval/{name}"] == read_scalars(tmp_path / "a")[f"eval/{name}"]


def test_a_resume_adds_to_the_log_and_a_restart_replaces_it(tmp_path):
    run_training([0, 1], make_best_callback(tmp_path)).learn(
        20, make_best_callback(tmp_path), reset_num_timesteps=False
    )
    assert np.load(tmp_path / "evaluations.npz")["timesteps"].tolist() == [20, 40, 60]
    run_training([0], make_best_callback(tmp_path))
    assert np.load(tmp_path / "evaluations.npz")["timesteps"].tolist() == [20]


def test_no_tag_or_file_is_shared_with_eval_callback(tmp_path):
    reference = CallbackList([make_eval_callback(log_path=tmp_path, best_model_save_path=tmp_path / "stock")])
    run_training(
        [0, 2], make_best_callback(tmp_path), reference, make_best_callback(None), tensorboard_log=str(tmp_path)
    )
    logged = read_scalars(tmp_path)
    for prefix in "eval", "best_model", "eval_2":
        assert logged[f"{prefix}/mean_reward"] == [(20, 0), (40, 10)]
    assert "written_by" not in np.load(tmp_path / "evaluations.npz")
    assert np.load(tmp_path / "best_model_evaluations.npz")["results"].tolist() == [[0, 0], [10, 10]]


def test_shared_save_dir_is_rejected_before_the_first_step(tmp_path):
    for other in make_eval_callback(best_model_save_path=os.path.relpath(tmp_path)), make_best_callback(tmp_path):
        with pytest.raises(ValueError, match="overwrite each other"):
            run_training([2], make_best_callback(tmp_path), other)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "make", [partial(make_best_callback, None), WobbleCallback, HealthCallback, partial(ValueBiasCallback, Goal)]
)
@pytest.mark.parametrize(
    "nest",
    [
        lambda child: EveryNTimesteps(10, child),
        lambda child: EveryNTimesteps(10, CallbackList([CallbackList([child])])),
        lambda child: make_eval_callback(callback_on_new_best=child),
        lambda child: make_best_callback(None, callback_after_eval=CallbackList([child])),
    ],
)
def test_event_callback_parent_is_rejected(make, nest):
    with pytest.raises(ValueError, match="Pass it to learn"):
        run_training([0], nest(make()))


@pytest.mark.parametrize("algorithm", [DQN, PPO])
def test_the_last_step_is_evaluated_once_with_the_final_weights(algorithm, tmp_path):
    best, bias = BestModelCallback(ConstantEnv, tmp_path, 16, 1, n_final_episodes=0), ValueBiasCallback(ConstantEnv, 16)
    model = make_small_model(algorithm, ConstantEnv()).learn(30, [best, bias])  # The last rollout runs on to 32.
    assert [item.timestep for item in best.evaluations] == [item.timestep for item in bias.measurements] == [16, 32]
    saved = algorithm.load(tmp_path / "best_model.zip")
    np.testing.assert_array_equal(saved.policy.parameters_to_vector(), model.policy.parameters_to_vector())


def test_only_the_callbacks_temporary_files_are_removed(tmp_path):
    foreign = ["evaluations.npz", ".notes.0123abcd.tmp", ".best_model.zip.mine.tmp"]
    for name in *foreign, ".best_vecnormalize.pkl.0123abcd.tmp":
        (tmp_path / name).write_text("mine")
    run_training([1, 2], make_best_callback(tmp_path))
    assert [(tmp_path / name).read_text() for name in foreign] == ["mine"] * 3
    written = {path for path in tmp_path.iterdir() if path.name not in [*foreign, best_model_files.LOCK]}
    assert written == set(best_model_files.list_callback_files(tmp_path))


def test_every_writer_gets_each_evaluation_once_at_its_step(tmp_path):
    class RecordingWriter(KVWriter):
        def write(self, key_values, key_excluded, step=0):
            rows.extend((key, step, value) for key, value in key_values.items())

    rows, model = [], make_frozen_model(DQN, Goal())
    model.set_logger(configure(str(tmp_path), ["csv", "log"]))
    model.logger.output_formats.append(RecordingWriter())
    model.logger.record("mine", 1)
    model.learn(
        40,
        [ScheduledCallback({1: make_action_setter(2), 21: make_action_setter(1)}), make_best_callback(None)],
        log_interval=5,
    )
    model.logger.dump(99)
    assert [row[1:] for row in rows if row[0] == "eval/mean_reward"] == [(20, 10), (40, 5)]
    assert [row[1:] for row in rows if row[0] in ("mine", "eval/fresh_score")] == [(25, 1), (40, 10)]
    table = pd.read_csv(tmp_path / "progress.csv")[["time/total_timesteps", "eval/mean_reward"]]
    assert table.dropna().to_numpy().tolist() == [[20, 10], [40, 5]]
    assert (tmp_path / "log.txt").read_text().count("fresh_score") == 1


def test_read_only_is_not_inherited_or_kept_with_user_code():
    class Subclass(HealthCallback):
        pass

    class Declared(Subclass):
        read_only = True

    assert all(
        callback.read_only
        for callback in (make_best_callback(None), WobbleCallback(), ValueBiasCallback(Goal), Declared())
    )
    with_user_code = (
        Subclass(),
        WobbleCallback(on_dip=print),
        make_best_callback(None, callback_after_eval=ScheduledCallback({})),
    )
    assert not any(callback.read_only for callback in with_user_code)


def test_concurrent_atomic_writes_both_succeed(tmp_path):
    with atomic_write(tmp_path / "a[1].txt") as slow:
        slow.write(b"slow")
        write_text(tmp_path / "a[1].txt", "quick")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["quick"]
