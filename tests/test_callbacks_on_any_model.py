import json
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from callback_toys import ALGORITHMS, ConstantEnv, make_frozen_model, make_small_model, set_value
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dqn_lessons import LessonDQN
from sb3_dqn_lessons.callbacks import BestModelCallback, HealthCallback, ValueBiasCallback


class Stateful(FlattenExtractor):
    """Changes with every pass in training mode."""

    def __init__(self, space):
        super().__init__(space)
        self.flatten = torch.nn.Sequential(torch.nn.BatchNorm1d(self.features_dim), torch.nn.Dropout(0.2))


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        *[(algorithm, {}) for algorithm in ALGORITHMS],
        (LessonDQN, {"engine": "compiled"}),
        (PPO, {"use_sde": True, "sde_sample_freq": 5}),
        (SAC, {"use_sde": True}),
        (DQN, {"policy_kwargs": {"features_extractor_class": Stateful}}),
    ],
)
def test_callbacks_leave_training_bit_identical(tmp_path, algorithm, settings):
    make_env = partial(gym.make, "CartPole-v1" if issubclass(algorithm, DQN) else "Pendulum-v1", max_episode_steps=12)

    def train(callbacks):
        env = VecNormalize(make_vec_env(make_env, 2))
        model = (
            make_small_model(algorithm, env, **settings)
            .learn(48, callbacks)
            .learn(32, callbacks, reset_num_timesteps=False)
        )
        return model.policy.state_dict(), env.obs_rms.mean, env.ret_rms.var, model.policy.training

    best, bias = BestModelCallback(make_env, tmp_path, 22, 2, n_final_episodes=2), ValueBiasCallback(make_env, 22)
    torch.testing.assert_close(train([best, bias, HealthCallback(22, verbose=0)]), train([]), rtol=0, atol=0)
    assert len(best.evaluations) == len(bias.measurements) >= 5


def test_discrete_spaces_that_do_not_start_at_zero():
    def make_env():
        env = ConstantEnv(reward=0.0, bonus=1.0)
        env.action_space = gym.spaces.Discrete(3, start=-1)
        return gym.wrappers.TransformObservation(env, lambda _: 8, gym.spaces.Discrete(2, start=7))

    model = make_frozen_model(LessonDQN, make_env(), target_update_interval=1)
    set_value(model, [-90.0, -95.0, -99.0])
    best, bias = BestModelCallback(make_env, None), ValueBiasCallback(make_env)
    model.learn(32, [best, bias, HealthCallback()])
    assert (best.fresh_score, bias.last_bias) == pytest.approx((-5, 10))


PROJECT = """
import gymnasium as gym
from callbacks import Mine
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize
from sb3_dqn_lessons.callbacks import BestModelCallback, HealthCallback, ValueBiasCallback, evaluate

def make():
    env = gym.make("CartPole-v1")
    space = gym.spaces.Dict(state=env.observation_space, side=gym.spaces.Discrete(2))
    return gym.wrappers.TransformObservation(env, lambda x: {"state": x, "side": int(x[2] > 0)}, space)

def workers():
    return make_vec_env(make, 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})

def train(callbacks):
    env = VecNormalize(workers(), norm_obs_keys=["state"])
    return PPO("MultiInputPolicy", env, n_steps=32, n_epochs=2, seed=0, device="cpu").learn(128, [Mine(), *callbacks])

best = BestModelCallback(workers, "best", 50, 3, n_final_episodes=5)
bias, health = ValueBiasCallback(make, 50), HealthCallback(50)
model = train([best, bias, health])
assert (model.policy.parameters_to_vector() == train([]).policy.parameters_to_vector()).all()
assert len(bias.measurements) == 3 and health.findings == []

restarted = BestModelCallback(make, "best", 50, 3, n_final_episodes=5)
train([restarted])
assert restarted.evaluations == best.evaluations
try:
    model.learn(1, BestModelCallback(model.get_env().venv, None))
except ValueError as error:
    print(error)
env = VecNormalize.load("best/best_vecnormalize.pkl", workers())
print(evaluate(PPO.load("best/best_model.zip", device="cpu"), env, 5, best.fresh_seed).mean())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks its workers, which saves importing torch in each")
def test_a_ppo_project_with_a_local_callbacks_module_workers_and_dict_observations(tmp_path):
    (tmp_path / "callbacks.py").write_text("from stable_baselines3.common.callbacks import EventCallback as Mine")
    (tmp_path / "train.py").write_text(PROJECT)
    done = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    _moved, error, score = done.stdout.splitlines()
    assert "is the training environment" in error
    assert float(score) == json.loads((tmp_path / "best" / "best_model.json").read_text())["fresh_score"]


def test_the_example_runs(tmp_path, capsys):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "reuse_callbacks.py"))
    # The example's defaults would spend seconds on 120 Pendulum episodes.
    example["main"].__globals__["BestModelCallback"] = partial(BestModelCallback, n_eval_episodes=1, n_final_episodes=1)
    example["main"](ppo_steps=1, sac_steps=2, out=tmp_path)
    assert sorted(path.parent.name for path in tmp_path.rglob("best_model.zip")) == ["ppo", "sac"]
    assert capsys.readouterr().out.count("fresh episodes") == 2
