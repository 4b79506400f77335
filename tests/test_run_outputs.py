"""What a run logs and prints, and the environments that it builds."""

import pickle
import re

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeObservation, TransformReward
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize
from study_toys import TINY, ConstantRewardEnv
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import EachStep

from sb3_dqn_lessons import LessonDQN, make_eval_env, make_model, train
from sb3_dqn_lessons.callbacks import Symptoms, evaluate
from sb3_dqn_lessons.experiments.recipes import RECIPES, get_recipe
from sb3_dqn_lessons.experiments.runs.eval_env import load_run_algorithm
from sb3_dqn_lessons.experiments.runs.recorder import MAX_SCALAR_POINTS, History
from sb3_dqn_lessons.experiments.runs.training import Training
from sb3_dqn_lessons.pages.run_summary import summarize_run

SMALL = {"net_arch": [4], "n_eval_episodes": 1, "n_final_episodes": 1, "score_episodes": 1}


def read_scalars(directory):
    events = EventAccumulator(str(directory / "tensorboard"), {"scalars": 0}).Reload()
    return events, {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def record_step(callback):
    callback.logger.record("mine/step", np.array(callback.num_timesteps))
    callback.logger.record_mean("mine/mean", callback.num_timesteps)
    callback.logger.record("mine/hidden", 1, exclude="tensorboard")


def test_every_record_of_a_callback_or_hook_reaches_tensorboard(tmp_path):
    class Logging(LessonDQN):
        def td_targets(self, batch):
            self.logger.record("train/bonus", -self.num_timesteps)
            return super().td_targets(batch)

    callbacks = [
        EachStep(record_step),
        EachStep(lambda cb: cb.logger.record("note", "text") if cb.n_calls == 1 else None),
    ]
    settings = {"algorithm": Logging, "env": ConstantRewardEnv, "total_timesteps": 13, "learning_starts": 9, **SMALL}
    (training := Training(tmp_path)).train("plain", "full", 0, settings, callbacks)
    events, scalars = read_scalars(tmp_path)
    expected = {
        "mine/step": [(step, step) for step in range(1, 14)],
        "mine/mean": [(8, 4.5), (13, 11)],  # SB3 dumps after every 4 episodes.
        "train/bonus": [(step, -step) for step in range(10, 14)],
    }
    assert {tag: scalars[tag] for tag in expected} == expected
    assert {tag: [*map(tuple, points)] for tag, points in training.history.scalars.items()} == expected
    assert scalars["rollout/ep_rew_mean"] == [(8, 2), (13, 2)]
    assert ("time/fps" in scalars, "mine/hidden" in scalars) == (True, False)
    assert events.Tags()["tensors"].count("note/text_summary") == 1


def test_on_policy_keys_and_those_of_a_long_episode_arrive(tmp_path):
    settings = {"env": ConstantRewardEnv, "n_steps": 8, "batch_size": 8, "n_epochs": 1, "total_timesteps": 16, **SMALL}
    train("plain", algorithm=PPO, out=tmp_path / "ppo", **settings)
    scalars = read_scalars(tmp_path / "ppo")[1]
    assert (scalars["rollout/ep_rew_mean"], len(scalars["train/value_loss"])) == ([(8, 2), (16, 2)], 2)

    settings = {
        "env": lambda: ConstantRewardEnv(length=9_000),
        "eval_env": ConstantRewardEnv,
        "learning_starts": 10**6,
        **SMALL,
    }
    train("plain", out=tmp_path / "long", total_timesteps=2_700, **settings)
    assert [step for step, _ in read_scalars(tmp_path / "long")[1]["time/fps"]] == [2_600, 2_700]


def test_stored_scalars_are_thinned_evenly():
    history = History()
    for step in range(20_000):
        history.add_scalar("tag", step, step)
    steps = [step for step, _ in history.scalars["tag"]]
    assert MAX_SCALAR_POINTS // 4 <= len(steps) <= MAX_SCALAR_POINTS
    assert (steps[-1], np.diff([0, *steps]).max() < 100) == (19_999, True)


@pytest.mark.parametrize(("limit", "expected"), [(None, 5), (3, 3)])
def test_the_factorys_monitor_decides_the_returns(limit, expected):
    run = train(
        env=lambda: TransformReward(Monitor(ConstantRewardEnv(length=5)), lambda _: -7), max_episode_steps=limit, **TINY
    )
    assert run.returns.tolist() == [expected] * 4


def test_redirected_progress_has_a_line_per_tenth(capsys):
    train("plain", env=ConstantRewardEnv, total_timesteps=40, progress=True, **SMALL)
    lines = capsys.readouterr().err.splitlines()
    assert lines[-1] == "Training plain: 100%, step 40, evaluating: 0/1 episodes, step 1"
    assert [line.split()[2] for line in lines if "evaluating" not in line] == ["5%,"] + [
        f"{n}0%," for n in range(1, 11)
    ]


def test_default_evaluation_shrinks_with_a_small_budget():
    def get_counts(recipe="steady", **settings):
        recipe = get_recipe(recipe, **settings)
        return recipe.n_eval_episodes, recipe.n_final_episodes, recipe.score_episodes

    assert get_counts(total_timesteps=30_000) == get_counts(total_timesteps=10**6) == (10, 100, 100)
    assert get_counts(total_timesteps=15_000) == (3, 25, 25)
    assert get_counts(total_timesteps=100, score_episodes=70) == (3, 10, 70)
    assert get_counts(RECIPES["steady"], total_timesteps=100) == (10, 100, 100)
    assert get_counts("lesson1", total_timesteps=100) == (3, 10, 50)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (gym.spaces.Dict(mission=gym.spaces.Text(8)), "observation 'mission' has a Text space.*FilterObservation"),
        (gym.spaces.Sequence(gym.spaces.Discrete(2)), "observation has a Sequence space"),
        (gym.spaces.Dict(inner=gym.spaces.Dict(a=gym.spaces.Discrete(2))), "'inner' has a Dict.*FlattenObservation"),
    ],
)
def test_unsupported_observation_space_is_named(space, message):
    with pytest.raises(ValueError, match=message):
        make_model("steady", env=type("Task", (ConstantRewardEnv,), {"observation_space": space}))


def test_atari_recipe_rejects_another_task():
    pytest.importorskip("ale_py")
    with pytest.raises(ValueError, match=r"atari preprocessing needs a game.*not CartPole-v1"):
        make_model("atari", env="CartPole-v1")


def make_cartpole():
    return gym.make("CartPole-v1")


@pytest.mark.parametrize("model", ["best", "last"])
@pytest.mark.parametrize(
    "settings",
    [
        {"env": lambda: NormalizeObservation(make_cartpole()), "max_episode_steps": 30},
        {"env": lambda: VecNormalize(make_vec_env("CartPole-v1"))},
        {"env": VecNormalize(make_vec_env("CartPole-v1")), "eval_env": "CartPole-v1"},
    ],
    ids=["gymnasium", "factory", "eval_env"],
)
def test_eval_env_of_a_run_reproduces_its_scores(settings, model, tmp_path):
    small = SMALL | {"total_timesteps": 60, "learning_starts": 20, "eval_freq": 20, "n_final_episodes": 3}
    run = train("plain", out=tmp_path, seed=0, **settings, **small)
    env = make_eval_env(tmp_path, model=model)
    returns = evaluate(LessonDQN.load(tmp_path / f"{model}_model.zip"), env, 3, seed=2**30 + 1)
    assert returns.mean() == getattr(run, f"{model}_score")
    if isinstance(env, VecNormalize):
        expected = pickle.loads((tmp_path / f"{model}_vecnormalize.pkl").read_bytes()).obs_rms
    else:
        env.reset()
        assert env.obs_rms.count > 20
        expected = make_eval_env(tmp_path, model=model).obs_rms
    np.testing.assert_array_equal(env.obs_rms.mean, expected.mean)


def test_run_restores_a_scripts_registration_and_algorithm_or_asks_for_env(tmp_path):
    class Agent(LessonDQN):
        pass

    gym.register("Scripted-v0", lambda **arguments: ConstantRewardEnv(**arguments))
    train(env="Scripted-v0", env_kwargs={"reward": 4}, algorithm=Agent, out=tmp_path / "id", **TINY)
    del gym.registry["Scripted-v0"]
    env = make_eval_env(tmp_path / "id")
    env.reset()
    assert env.step(0)[1] == 4
    del gym.registry["Scripted-v0"]
    assert load_run_algorithm(tmp_path / "id").__name__ == "Agent"

    generator = (reward for reward in [5] * 9)  # It has no pickle.
    train(env=lambda: ConstantRewardEnv(next(generator)), out=tmp_path / "lambda", **TINY)
    with pytest.raises(ValueError, match="env=<lambda>, which cannot be rebuilt"):
        make_eval_env(tmp_path / "lambda")
    assert isinstance(make_eval_env(str(tmp_path / "lambda"), ConstantRewardEnv), ConstantRewardEnv)


@pytest.mark.parametrize(
    "env", [None, make_cartpole, lambda: make_vec_env("CartPole-v1", env_kwargs={"render_mode": None})]
)
def test_render_mode_reaches_any_form_of_environment(env):
    assert make_eval_env("lesson1", env, render_mode="rgb_array").render_mode == "rgb_array"
    with pytest.raises(ValueError, match="render_mode='ansi'"):
        make_eval_env("lesson1", ConstantRewardEnv, render_mode="ansi")


def test_summary_names_only_the_problems_that_the_diagnosis_found():
    run = train(env=ConstantRewardEnv, **TINY)
    for value, old_error, expected in (50, 1, []), (900, 1, ["values ran away"]), (50, 99, ["network forgot"]):
        run.symptoms = [Symptoms(8, value, 100, 200, old_error, 1, 0)]
        assert re.findall(r"^The ([^:]+):", "\n".join(summarize_run(run)), re.MULTILINE) == expected


def test_run_records_its_agent():
    pytest.importorskip("pygame")
    assert "<img" in train(**TINY).record(max_steps=2)._repr_html_()
