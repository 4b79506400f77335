"""Sending a recipe to workers, and what happens when they fail."""

import os
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from distributed import KilledWorker, LocalCluster
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize
from study_toys import QUIET, TINY, ConstantRewardEnv

from sb3_dqn_lessons import LessonDQN, Recipe, load_study, run_study, train
from sb3_dqn_lessons.experiments.recipes import get_recipe
from sb3_dqn_lessons.experiments.studies import jobs as jobs_module
from sb3_dqn_lessons.experiments.studies.jobs import Job, JobResult, Workers
from sb3_dqn_lessons.experiments.studies.records import RunRecord
from sb3_dqn_lessons.experiments.studies.user_code import deserialize_recipe, serialize_recipe
from sb3_dqn_lessons.pages.findings import list_findings

LOCAL_CLUSTER = {"host": "127.0.0.1", "dashboard_address": None, "protocol": "tcp://", "processes": False}


def test_subproc_vec_env_of_a_registered_id_runs_in_a_worker(tmp_path, monkeypatch):
    def make_env():
        return make_vec_env("Pay-v0", vec_env_cls=SubprocVecEnv)

    monkeypatch.setitem(
        gym.registry, "Pay-v0", gym.envs.registration.EnvSpec("Pay-v0", lambda **_: ConstantRewardEnv(3))
    )
    study = run_study(
        "lesson1", ["full"], 1, tmp_path, **QUIET | {"n_jobs": 2}, env=make_env, eval_env=ConstantRewardEnv, **TINY
    )
    (record,) = study.records("full")
    assert (record.cause, record.returns) == (None, [6] * 4)


def test_failed_runs_are_stored_and_the_others_continue(tmp_path, monkeypatch):
    def transform_reward(function):
        return {"env": lambda: gym.wrappers.TransformReward(gym.make("CartPole-v1"), function)}

    spec = gym.envs.registration.EnvSpec("RegisteredLate-v0", lambda: gym.make("CartPole-v1", max_episode_steps=6))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    variants = {
        "full": {},
        "nan": transform_reward(lambda _: np.nan),
        "raises": transform_reward(lambda _: 1 / 0),
        "dies": transform_reward(lambda _: os._exit(1)),
    }
    study = run_study("lesson1", variants, 1, tmp_path, **QUIET | {"n_jobs": 2}, env=spec.id, **TINY)
    assert study.runs.status.tolist() == ["ok", "diverged", "crashed", "crashed"]
    np.testing.assert_array_equal(study.summary["mean"], [6, np.nan, np.nan, np.nan])
    for cause in "worker process died", "reward at step 1", "ZeroDivisionError":
        assert cause in " ".join(list_findings(study))


def test_unpicklable_recipe_is_rejected_before_the_directory_is_created(tmp_path):
    lock = threading.Lock()
    with pytest.raises(ValueError, match=r"cannot be pickled.*n_jobs=1"):
        run_study("lesson1", out=tmp_path / "study", n_jobs=2, env=lambda: lock and ConstantRewardEnv())
    assert not (tmp_path / "study").exists()


def test_vec_normalize_reaches_a_worker_with_its_environment():
    env = VecNormalize(make_vec_env(ConstantRewardEnv, 2))
    env.reset()
    received = deserialize_recipe(serialize_recipe(Recipe(env=env))).env
    assert (received.obs_rms.count, received.reset().shape) == (env.obs_rms.count, (2, 1))


def test_local_modules_reach_a_worker_that_cannot_import_them(tmp_path, monkeypatch):
    source = "import gymnasium as gym\nfrom study_toys import ConstantRewardEnv\nclass Rich(ConstantRewardEnv): pass\n"
    (tmp_path / "rich_task.py").write_text(source + "gym.register('Rich-v0', 'rich_task:Rich')")
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        payloads = [serialize_recipe(get_recipe("lesson1", env=f"rich_task:{name}")) for name in ("Rich-v0", "Rich")]
    del sys.modules["rich_task"], gym.registry["Rich-v0"]
    assert [train(deserialize_recipe(payload), **TINY).score for payload in payloads] == [2, 2]
    assert "rich_task" not in sys.modules
    del gym.registry["Rich-v0"]


def test_lazy_annotations_and_tuple_keys_reach_a_worker():
    type Rewards = dict[tuple[int, int], float]

    @dataclass
    class Node:
        parent: Node | None = None

    class Typed(ConstantRewardEnv):
        size: Unknown  # noqa: F821

        def __init__(self, rewards: Rewards, config: Unknown = None):  # noqa: F821
            super().__init__(rewards[0, 1])
            self.root = Node()

    class Agent(LessonDQN):
        def __init__(self, *args, extra: Unknown = None, **kwargs):  # noqa: F821
            super().__init__(*args, **kwargs)

    recipe = get_recipe("lesson1", env=Typed, env_kwargs={"rewards": {(0, 1): 4}}, algorithm=Agent, **TINY)
    assert train(deserialize_recipe(serialize_recipe(recipe))).score == 8


def test_cluster_without_workers_waits_and_then_times_out(monkeypatch, capsys, tmp_path):
    def add_worker_after_the_notice():
        while "no workers" not in capsys.readouterr().err:
            threading.Event().wait(0.02)
        cluster.scale(1)

    monkeypatch.setattr(jobs_module, "WORKER_POLL_SECONDS", 0.05)
    with LocalCluster(n_workers=0, **LOCAL_CLUSTER) as cluster, ThreadPoolExecutor() as pool:
        options = {"scheduler": cluster.scheduler_address, **QUIET, **TINY}
        with pytest.raises(TimeoutError, match=r"worker_timeout=0\.1"):
            run_study("lesson1", ["full"], 1, tmp_path, worker_timeout=0.1, **options)
        assert load_study(tmp_path).runs.empty
        capsys.readouterr()
        pool.submit(add_worker_after_the_notice)
        assert run_study("lesson1", ["full"], 1, tmp_path, **options).runs.status.tolist() == ["ok"]


def test_cluster_stores_a_crash_only_for_the_run_that_kills_its_worker(monkeypatch):
    class FakeClient(nullcontext):
        """Reports every job that a dying worker held as killed, as Dask does, but without the restarts."""

        def __init__(self, *args, **kwargs):
            super().__init__()

        def map(self, function, jobs, pure):
            futures = [Future() for _ in jobs]
            for future, job in zip(futures, jobs, strict=True):
                future.release = lambda: None
                if any(other.variant == "fatal" for other in jobs):
                    future.set_exception(KilledWorker(job.variant, SimpleNamespace(address="127.0.0.1"), 3))
                else:
                    future.set_result(JobResult(RunRecord(job.variant, job.seed)))
            return futures

    monkeypatch.setattr("distributed.Client", FakeClient)
    results = Workers(scheduler="unused").run_jobs([Job("fatal", 0, b""), Job("healthy", 0, b"")], "")
    assert [result.record.status for result in results] == ["crashed", "ok"]
