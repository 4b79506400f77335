"""Planning, storing and extending a study."""

import errno
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import psutil
import pytest
import torch as th
from gymnasium.wrappers import FrameStackObservation, TransformReward
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from study_toys import QUIET, TINY, ConstantRewardEnv, get_record_mtimes, get_results
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import EachStep

from sb3_dqn_lessons import LessonDQN, Recipe, load_study, run_study, train
from sb3_dqn_lessons.experiments.files import lock_directory
from sb3_dqn_lessons.experiments.studies.records import get_model_directory
from sb3_dqn_lessons.pages.findings import list_findings

BIN = Path(sys.executable).parent
SHORT = {"total_episodes": 30, "learning_starts": 100, "n_final_episodes": 2}


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def run_tiny(out, variants=("full",), seeds=1, **options):
    return run_study("lesson1", variants, seeds, out, **QUIET | TINY | options)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sb3_dqn_lessons.pages.report._plot_task", lambda study, task: [])  # No test reads its figures.
        return run_study("lesson1", seeds=4, out=tmp_path_factory.mktemp("study"), n_jobs=1, progress=False, **SHORT)


def test_study_run_equals_a_single_run(reference):
    single = train("lesson1", "no-replay", 2, **SHORT)
    row = reference.runs.query("variant == 'no-replay' and seed == 2").iloc[0]
    assert (row.score, row.steps, row.last_score) == (single.score, single.model.num_timesteps, single.last_score)
    record = list(reference.records("no-replay"))[2]
    assert (record.returns, record.settings["replay"], record.scalars) == (single.returns.tolist(), False, {})
    assert record.versions["gymnasium"] == gym.__version__
    assert reference.curves["no-replay"][2].training[-1] == pytest.approx(single.returns[-25:].mean())
    pd.testing.assert_series_equal(
        reference.summary["mean"], reference.runs.groupby("variant", sort=False).score.mean(), check_names=False
    )
    pd.testing.assert_frame_equal(load_study(reference.directory).runs, reference.runs)


def test_tensorboard_has_each_run_and_each_mean(reference):
    def read_scalars(run, tag):
        return EventAccumulator(str(reference.directory / "tensorboard" / run)).Reload().Scalars(tag)

    curves = [[event.value for event in read_scalars(f"seeds/neither/{seed}", "seeds/neither")] for seed in range(4)]
    mean = read_scalars("mean/neither", "mean/return")
    assert [event.step for event in mean] == list(range(1, 31))
    np.testing.assert_allclose([event.value for event in mean], np.mean(curves, axis=0), rtol=1e-5)
    with pytest.raises(KeyError):  # Four seeds are too few for a band.
        read_scalars("mean/neither", "mean_band/high")


def test_stored_command_survives_sigkill_and_its_workers_exit(reference, tmp_path):
    def has_exited(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    command = re.search("<pre>(.*)</pre>", (reference.directory / "report.html").read_text())[1]
    arguments = [*f"{BIN}/{command}".split(), "--out", tmp_path, "--jobs", "2"]
    parent = subprocess.Popen(arguments, start_new_session=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        wait_until(lambda: len(get_record_mtimes(tmp_path)) >= 2)
        children = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
        parent.wait()
        assert len(children) >= 2
        wait_until(lambda: all(map(has_exited, children)))
    finally:
        with suppress(ProcessLookupError):
            os.killpg(parent.pid, signal.SIGKILL)
    mtimes = get_record_mtimes(tmp_path)
    assert load_study(tmp_path).missing == 16 - len(mtimes) > 0
    study = run_study("lesson1", seeds=4, out=tmp_path, **QUIET, **SHORT)
    assert get_record_mtimes(tmp_path).items() >= mtimes.items()
    pd.testing.assert_frame_equal(get_results(study), get_results(reference))


def test_dask_cluster_gives_the_same_results_when_a_worker_is_killed(reference, tmp_path):
    def start_dask(*arguments):
        (directory := tmp_path / f"machine-{len(processes)}").mkdir()
        options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command = [BIN / "dask", *arguments, *options]
        processes.append(subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL))

    def kill_first_worker():
        wait_until(lambda: len(get_record_mtimes(out)) >= 2)
        processes[1].kill()
        return len(get_record_mtimes(out))

    processes, scheduler_file, out = [], tmp_path / "scheduler.json", tmp_path / "study"
    try:
        start_dask("scheduler", "--port", "0", "--scheduler-file", scheduler_file)
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"))
        address = json.loads(scheduler_file.read_text())["address"]
        for _ in range(2):
            start_dask("worker", address, "--nthreads", "2", "--no-nanny")
        with ThreadPoolExecutor() as pool:
            record_count = pool.submit(kill_first_worker)
            study = run_study("lesson1", seeds=4, out=out, scheduler=address, save_models=True, **QUIET, **SHORT)
        assert record_count.result() < 16
    finally:
        for process in processes:
            process.kill()
            process.wait()
    pd.testing.assert_frame_equal(get_results(study), get_results(reference))
    assert len(list(out.glob("runs/*/seed-*/best_model.zip"))) == 16
    assert not list(tmp_path.glob("machine-*/**/*.json"))


def test_more_seeds_and_variants_extend_a_study(reference, tmp_path):
    run_study("lesson1", ["full"], [3, 1], tmp_path, **QUIET, **SHORT)
    mtimes = get_record_mtimes(tmp_path)
    study = run_study("lesson1", ["no-target", "full"], 4, tmp_path, **QUIET, **SHORT)
    assert get_record_mtimes(tmp_path).items() >= mtimes.items()
    assert study.manifest.variants["full"].seeds == [1, 3, 0, 2]
    pd.testing.assert_frame_equal(get_results(study), get_results(reference)[:8])


def test_other_settings_and_a_second_process_are_rejected(reference):
    directory, before = reference.directory, (reference.directory / "study.json").read_bytes()
    with pytest.raises(ValueError, match=r"gamma was 0\.99 and is now 0\.9"):
        run_study("lesson1", out=directory, gamma=0.9, **QUIET, **SHORT)
    with pytest.raises(ValueError, match="Variant 'neither'"):
        run_study("lesson1", {"neither": {"tau": 0.5}}, out=directory, **QUIET, **SHORT)
    with lock_directory(directory), pytest.raises(ValueError, match="nother process"):
        run_study("lesson1", out=directory, **QUIET, **SHORT)
    assert (directory / "study.json").read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"variants": ["full", "no-targt"]}, "mean 'no-target'"),
        ({"variants": ["full+doubel"]}, "mean 'double'"),
        ({"vary": {"bufer_size": [1]}}, "mean 'buffer_size'"),
        ({"vary": {"gamma": [0.9, 9]}}, "from 0 to 1"),
        ({"vary": {"gamma": [0.9, 9]}, "env": ConstantRewardEnv}, "from 0 to 1"),
        ({"vary": {"gamma": 0.9}}, "list of values"),
        ({"seeds": 0}, "seeds"),
        ({"seeds": range(10**12)}, "100,000"),
        ({"seeds": [0.5]}, "seed"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"worker_timeout": -1}, "worker_timeout"),
        ({"stored_runs": "retrian"}, "mean 'retrain'"),
        ({"reference_scores": {"Acrobot-v1": (-500, 0)}}, "reference_scores"),
        ({"algorithm": "PP0"}, "mean 'PPO'"),
        ({"algorithm": "nowhere:Mine"}, "nowhere:Mine"),
        ({"algorithm": dict}, "SB3 class"),
        ({"algorithm": "ARS"}, "ARS"),
        ({"algorithm": PPO, "variants": ["no-replay"]}, "PPO setting 'replay'"),
        ({"algorithm": SAC}, "action space"),
        ({"env_kwargs": {"gravty": 1}}, "gravty"),
        ({"env": ConstantRewardEnv(), "env_kwargs": {"reward": 1}}, "env_kwargs"),
        ({"eval_env": "Acrobot-v1"}, "observation_space"),
        ({"callback": EachStep(print)}, "function"),
        ({"baseline": "ful"}, "mean 'full'"),
        ({"variants": ["full"], "until_decided": True}, "at least 2 variants"),
    ],
)
def test_bad_request_is_rejected_before_the_directory_is_created(arguments, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        run_study(out=tmp_path / "study", **QUIET | arguments)
    assert not (tmp_path / "study").exists()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"env_kwargs": {"rewrd": 1}}, "rewrd"),
        ({"algorithm": SAC}, "action space"),
        ({"eval_env": "Acrobot-v1"}, "observation_space"),
    ],
)
def test_error_before_the_first_step_is_raised_and_not_stored(mistake, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        run_tiny(tmp_path, env=ConstantRewardEnv, **mistake)
    assert run_tiny(tmp_path, env=ConstantRewardEnv).runs.score.tolist() == [2]


def test_planning_never_builds_a_user_environment(tmp_path):
    calls = []
    with pytest.raises(ValueError, match="baseline"):
        run_tiny(tmp_path, env=lambda: calls.append(1) or ConstantRewardEnv(), baseline="nobody")
    assert calls == []


@pytest.mark.parametrize("error_number", [errno.ENOSPC, errno.EDQUOT])
def test_full_disk_stops_the_study_and_is_not_stored(error_number, tmp_path):
    def write_log(_):
        try:
            if is_full:
                raise OSError(error_number, os.strerror(error_number))
        except OSError as error:
            raise RuntimeError("logging failed") from error

    is_full = True
    with pytest.raises(OSError, match="variant 'full', seed 0") as raised:
        run_tiny(tmp_path, callback=lambda: EachStep(write_log))
    assert (raised.value.errno, len(load_study(tmp_path).runs)) == (error_number, 0)
    is_full = False
    assert run_tiny(tmp_path, callback=lambda: EachStep(write_log)).runs.status.tolist() == ["ok"]


def test_sweep_of_a_custom_recipe_with_unsafe_names(tmp_path):
    name = "../<b>$x^$</b> [red]"
    recipe = Recipe(name=name, total_timesteps=150, n_final_episodes=1, agent={"batch_size": 8})
    th.set_num_threads(2)
    study = run_study(recipe, {name: {}}, 2, tmp_path / "s", 1, vary={"batch_size": [4, 8], "net_arch": [None, [4]]})
    assert th.get_num_threads() == 2
    th.set_num_threads(1)
    assert study.baseline == f"{name}, batch_size=8, net_arch=None"
    assert len(study.comparisons) == 3
    assert [path.name for path in tmp_path.iterdir()] == ["s"]
    assert "<b>" not in (tmp_path / "s/report.html").read_text()


def test_eval_env_scores_every_variant_in_the_same_unit(tmp_path):
    variants = {
        "full": {},
        "scaled": {"env": lambda: TransformReward(ConstantRewardEnv(), lambda reward: reward / 100)},
    }
    separate = run_tiny(tmp_path / "a", variants, env=ConstantRewardEnv)
    assert (separate.runs.score.tolist(), len(separate.tasks), len(separate.comparisons)) == ([2, 0.02], 2, 0)
    assert "eval_env" in " ".join(list_findings(separate))
    study = run_tiny(tmp_path / "b", variants, env=ConstantRewardEnv, eval_env=partial(ConstantRewardEnv, 3))
    assert study.runs[["score", "best_score", "area"]].to_numpy().tolist() == [[6, 6, 6]] * 2
    assert study.comparisons.difference.tolist() == [0]


def test_only_observation_wrappers_leave_the_task_the_same(tmp_path):
    def make_low_gravity_env():
        env = FrameStackObservation(gym.make("CartPole-v1"), 2)
        env.unwrapped.gravity = 1.0
        return env

    variants = {
        "full": {},
        "stacked": {"env": lambda: FrameStackObservation(gym.make("CartPole-v1"), 2)},
        "bonus": {"env": lambda: TransformReward(gym.make("CartPole-v1"), lambda reward: reward + (reward > 5))},
        "moon": {"env": make_low_gravity_env},
    }
    for seed_count in 1, 2:
        study = run_tiny(tmp_path, variants, seed_count, max_episode_steps=30)
        assert [task.variants for task in study.tasks.values()] == [["full", "stacked"], ["bonus"], ["moon"]]
    assert [settings["max_episode_steps"] for settings in study.variants.values()] == [30] * 4


def test_swept_tasks_are_compared_separately(tmp_path):
    def make_callback():
        callbacks.append(EachStep(lambda _: None))
        return callbacks[-1]

    callbacks = []
    options = {"vary": {"env_kwargs.reward": [1, 1000]}, "env_kwargs": {"length": 3}, "baseline": "double"}
    study = run_tiny(tmp_path, ["full", "double"], 2, env=ConstantRewardEnv, callback=make_callback, **options)
    assert [callback.n_calls for callback in callbacks] == [12] * 8
    assert study.comparisons.baseline.tolist() == [f"double, env_kwargs.reward={reward}" for reward in (1, 1000)]
    assert list(study.tasks) == ["ConstantRewardEnv (length=3, reward=1)", "ConstantRewardEnv (length=3, reward=1000)"]


@pytest.mark.parametrize(
    "values",
    [
        [ConstantRewardEnv(1), ConstantRewardEnv(9)],
        [lambda reward=reward: ConstantRewardEnv(reward) for reward in (1, 9)],
        [partial(ConstantRewardEnv, 1), partial(ConstantRewardEnv, 9)],
    ],
)
def test_swept_objects_stay_distinct(values, tmp_path):
    for variants in ["full"], ["full", "double"]:
        study = run_tiny(tmp_path, variants, vary={"env": values})
        assert (study.runs.score.tolist(), len(study.tasks)) == ([2, 18] * len(variants), 2)


def test_log_directory_may_change_between_requests(tmp_path):
    def make_env(log_directory):
        return Monitor(ConstantRewardEnv(), str(log_directory))

    for seed_count in 1, 2:
        study = run_tiny(tmp_path / "study", seeds=seed_count, env=partial(make_env, tmp_path / f"logs{seed_count}"))
        assert len(study.runs) == seed_count


def test_layout_from_the_global_generator_depends_only_on_the_seed(tmp_path):
    expected = [np.random.RandomState(seed).rand() for seed in (0, 1, 2)]
    for name, batches in {"a": [[0, 1, 2]], "b": [[2], [1], [0]]}.items():
        for seeds in batches:
            runs = run_tiny(tmp_path / name, seeds=seeds, env=lambda: ConstantRewardEnv(np.random.rand(), 1)).runs
        np.testing.assert_allclose(runs[["score", "last_score"]].T, [expected] * 2, atol=1e-6)


def test_module_in_policy_kwargs_is_not_shared_between_runs(tmp_path):
    class Extractor(BaseFeaturesExtractor):
        def __init__(self, observation_space, encoder):
            super().__init__(observation_space, 3)
            self.encoder = encoder

        def forward(self, observations):
            return self.encoder(observations)

    policy_kwargs = {
        "features_extractor_class": Extractor,
        "features_extractor_kwargs": {"encoder": th.nn.Linear(4, 3)},
    }
    studies = [
        run_tiny(tmp_path / name, seeds=seeds, policy_kwargs=policy_kwargs, learning_starts=5, batch_size=4)
        for name, seeds in [("a", [0, 1]), ("b", [1])]
    ]
    first, second = (list(study.records("full"))[-1] for study in studies)
    assert (first.start_q, first.updates > 0) == (second.start_q, True)


def test_logged_scalars_are_stored_with_each_run(tmp_path):
    def log_square(callback):
        callback.logger.record("mine/square", callback.num_timesteps**2)

    (record,) = run_tiny(tmp_path, env=ConstantRewardEnv, callback=lambda: EachStep(log_square)).records("full")
    assert list(record.scalars) == ["mine/square"]
    assert all(value == step**2 for step, value in record.scalars["mine/square"])


def test_save_models_stores_the_best_network_also_for_earlier_runs(tmp_path):
    options = {"total_episodes": 8, "learning_starts": 20, "eval_every_episodes": 2, "n_final_episodes": 3}
    run_tiny(tmp_path, **options)
    mtimes = get_record_mtimes(tmp_path)
    study = run_tiny(tmp_path, seeds=2, save_models=True, **options)
    assert get_record_mtimes(tmp_path).items() >= mtimes.items()
    for record in study.records("full"):
        model = LessonDQN.load(get_model_directory(tmp_path, "full", record.seed) / "best_model.zip")
        single = train("lesson1", seed=record.seed, out=tmp_path / f"single-{record.seed}", **TINY | options)
        expected = LessonDQN.load(single.out / "best_model.zip")
        assert model.num_timesteps == record.best_timestep
        np.testing.assert_array_equal(model.q_values(np.ones(4)), expected.q_values(np.ones(4)))

    (tmp_path / "runs/full/seed-1.json").unlink()
    run_tiny(tmp_path, seeds=2, **options)
    assert not get_model_directory(tmp_path, "full", 1).exists()


def test_save_models_stores_no_model_for_a_run_that_cannot_be_reproduced(tmp_path, capsys):
    def make_env():
        return ConstantRewardEnv(np.random.default_rng().random())

    scores = run_tiny(tmp_path, env=make_env).scores("full")
    assert run_tiny(tmp_path, env=make_env, save_models=True).scores("full") == scores
    assert [path.name for path in get_model_directory(tmp_path, "full", 0).iterdir()] == ["NO_MODEL.txt"]
    assert "gave other results" in capsys.readouterr().err


def test_save_models_rejects_an_unsaveable_model_before_training(tmp_path):
    class Locked(LessonDQN):
        def __init__(self, *args, **kwargs):
            self.lock = threading.Lock()
            super().__init__(*args, **kwargs)

    steps = []
    with pytest.raises(ValueError, match="'lock'"):
        run_tiny(tmp_path, algorithm=Locked, save_models=True, callback=lambda: EachStep(steps.append))
    assert steps == []
