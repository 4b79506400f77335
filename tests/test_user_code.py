"""Runs and studies of the user's own algorithm, task and callbacks."""

from functools import partial

import numpy as np
import pytest
from gymnasium.wrappers import NormalizeObservation, TimeLimit
from sb3_contrib import QRDQN, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import VecNormalize
from study_toys import QUIET, TINY, ConstantRewardEnv
from toys import Counter, EachStep, get_weights

from sb3_dqn_lessons import LessonDQN, Recipe, make_model, run_study, train
from sb3_dqn_lessons.experiments.environments import Environments
from sb3_dqn_lessons.experiments.recipes import get_recipe
from sb3_dqn_lessons.experiments.studies.user_code import deserialize_recipe, serialize_recipe

SMALL_EVALUATION = {"n_final_episodes": 1, "n_eval_episodes": 1, "score_episodes": 2}


class Warm(LessonDQN):
    def __init__(self, *args, temperature=1.0, **kwargs):
        self.temperature = temperature
        super().__init__(*args, **kwargs)
        self.n_weights = len(get_weights(self.q_net)) if kwargs.get("_init_setup_model", True) else None


def test_a_run_of_ppo_is_stock_ppo():
    run = train(Recipe(algorithm=PPO, total_timesteps=128, **SMALL_EVALUATION), n_steps=64, n_epochs=2, seed=4)
    stock = PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=2, seed=4).learn(128)
    np.testing.assert_array_equal(get_weights(run.model.policy), get_weights(stock.policy))
    assert run.returns.tolist() == [episode["r"] for episode in stock.ep_info_buffer]


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (
            SAC,
            {"env": "Pendulum-v1", "max_episode_steps": 10, "learning_starts": 30, "buffer_size": 99, "batch_size": 4},
        ),
        (QRDQN, {"learning_starts": 30, "buffer_size": 99, "n_steps": 3}),
        (RecurrentPPO, {"n_steps": 16, "batch_size": 16, "n_epochs": 1, "policy_kwargs": {"lstm_hidden_size": 4}}),
        (Warm, {"temperature": 0.5, "learning_starts": 30, "buffer_size": 99}),
    ],
)
def test_any_algorithm_keeps_its_best_model_and_resumes(algorithm, settings, tmp_path):
    recipe = Recipe(algorithm=algorithm, net_arch=[4], **SMALL_EVALUATION).change(**settings)
    first = train(recipe, out=tmp_path, total_timesteps=32)
    run = train(recipe, out=tmp_path, total_timesteps=64, resume=True)
    assert (type(run.model), run.model.num_timesteps) == (algorithm, 64)
    assert run.returns[: len(first.returns)].tolist() == first.returns.tolist()
    assert run.wobble.count == len(run.returns) > 0
    assert algorithm.load(tmp_path / "best_model.zip").num_timesteps == run.best_timestep
    if hasattr(run.model, "replay_buffer"):
        old, new = first.model.replay_buffer, run.model.replay_buffer
        np.testing.assert_array_equal(new.observations[:32], old.observations[:32])
        assert (new.pos, new.dones[31].item()) == (64, 1)
    assert getattr(run.model, "temperature", 0.5) == 0.5


def test_algorithm_of_a_variant_inherits_only_compatible_settings():
    ppo = make_model("steady", variant="PPO", gamma=0.9, learning_starts=7)
    assert (type(ppo), ppo.learning_rate, ppo.batch_size, ppo.gamma, ppo.n_steps) == (PPO, 3e-4, 64, 0.9, 2048)
    dqn = make_model("lesson1", algorithm="dqn")
    assert (type(dqn), dqn.buffer_size, dqn.max_grad_norm) == (DQN, 10_000, 10)
    mine = make_model("lesson1", variant={"algorithm": Warm, "temperature": 2})
    assert (mine.temperature, mine.loss, mine.n_weights) == (2, "mse", 4610)
    both = get_recipe("lesson2", "neither+dueling").agent
    assert (both["replay"], both["double"], both["dueling"]) == (False, False, True)


def test_new_log_directory_and_unseeded_task_are_accepted(tmp_path):
    def make_env(logs):
        return Monitor(ConstantRewardEnv(np.random.default_rng().random()), str(logs))

    for n in 1, 2:
        env = partial(make_env, tmp_path / f"logs{n}")
        assert len(run_study("lesson1", ["full"], n, tmp_path / "study", env=env, **QUIET, **TINY).runs) == n
        assert len(train(out=tmp_path / "run", resume=True, env=env, **TINY | {"total_episodes": n}).returns) == n


@pytest.mark.parametrize("limit", [3, 9])
def test_max_episode_steps_replaces_the_existing_time_limit(limit):
    ready = Monitor(TimeLimit(ConstantRewardEnv(length=99), 5))
    for env in ready, lambda: TimeLimit(ConstantRewardEnv(length=99), 5), lambda: ConstantRewardEnv(length=99):
        run = train(env=env, max_episode_steps=limit, **TINY)
        assert (run.score, run.last_score) == (limit, limit)
    assert ready.get_wrapper_attr("_max_episode_steps") == 5


def test_vec_normalize_instance_trains_resumes_and_serializes(tmp_path):
    env = VecNormalize(make_vec_env(ConstantRewardEnv, 2, env_kwargs={"reward": 1000}))
    assert train(env=env, out=tmp_path, **TINY).last_score == 2000
    assert train(env=env, out=tmp_path, resume=True, **TINY | {"total_episodes": 8}).score == 2000
    sent = deserialize_recipe(serialize_recipe(Recipe(env=env))).env
    assert (sent.obs_rms.count, sent.reset().shape) == (env.obs_rms.count, (2, 1))


def test_a_resume_keeps_gymnasiums_statistics_and_every_array_of_the_buffer(tmp_path):
    def add_array(callback):
        vars(callback.model.replay_buffer).setdefault("notes", np.arange(3) + callback.num_timesteps)

    options = {
        "env": lambda: NormalizeObservation(ConstantRewardEnv()),
        "out": tmp_path,
        "resume": True,
        "callback": EachStep(add_array),
    }
    train(**options, **TINY)
    model = train(**options, **TINY | {"total_episodes": 5}).model
    assert model.env.get_attr("obs_rms")[0].count == pytest.approx(13 + 4, abs=0.01)  # each step and each reset
    assert model.replay_buffer.notes.tolist() == [1, 2, 3]


def test_every_seed_fits_32_bits():
    seen = []

    class SeedRecorder(ConstantRewardEnv):
        def reset(self, *, seed=None, options=None):
            seen.append(seed or 0)
            return super().reset(seed=seed)

    train(algorithm=DQN, env=SeedRecorder, seed=2**32 - 2, n_envs=2, value_bias_freq=4, **TINY)
    assert (max(seen), len(set(seen)) > 6) == (2**32 - 1, True)
    with pytest.raises(ValueError, match="seed"):
        train(env=SeedRecorder, seed=2**32 - 1, n_envs=2, **TINY)


def test_evaluation_envs_run_concurrently_only_if_safe_or_requested(tmp_path):
    def count_concurrent_envs(**settings):
        open_ids, counts = set(), []

        class Licensed(ConstantRewardEnv):
            def step(self, action):
                open_ids.add(id(self))
                counts.append(len(open_ids))
                return super().step(action)

            def close(self):
                open_ids.discard(id(self))

        train(env=Licensed, **TINY | {"n_final_episodes": 9}, **settings)
        return max(counts) - 1  # Excluding the training environment.

    assert (count_concurrent_envs(out=tmp_path), count_concurrent_envs(max_envs=4)) == (1, 4)
    assert Environments(get_recipe("lesson1")).max_envs == 50


def test_the_users_monitor_file_holds_the_training_episodes_and_no_others(tmp_path):
    def make_env():
        return Monitor(Counter(), str(tmp_path))

    run = train(env=make_env, out=tmp_path / "run", value_bias_freq=10, **TINY)
    with pytest.raises(FileExistsError):
        train(env=make_env, out=tmp_path / "run", **TINY)
    with pytest.raises(ValueError, match="baseline"):  # It is rejected only after planning.
        run_study(env=make_env, out=tmp_path / "study", baseline="nobody", **QUIET, **TINY)
    assert load_results(str(tmp_path)).r.tolist() == run.returns.tolist()


def test_annotations_may_name_what_only_a_type_checker_imports(tmp_path):
    class Typed(ConstantRewardEnv):
        size: Unknown  # noqa: F821

        def __init__(self, *, config: Unknown = None):  # noqa: F821
            super().__init__()

    class Agent(LessonDQN):
        def __init__(self, *args, extra: Unknown = None, **settings):  # noqa: F821
            super().__init__(*args, **settings)

    recipe = deserialize_recipe(serialize_recipe(get_recipe("lesson1", env=Typed, algorithm=Agent)))
    assert train(recipe, out=tmp_path, **TINY).score == 2
    assert train("lesson1", env=Typed, algorithm=Agent, out=tmp_path, resume=True, **TINY).score == 2
