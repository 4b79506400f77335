import gymnasium as gym
import numpy as np
import pytest
from callback_toys import ConstantEnv, make_frozen_model
from stable_baselines3 import DQN
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_dqn_lessons.callbacks import BestModelCallback, ValueBiasCallback, evaluate
from sb3_dqn_lessons.wrappers import FiniteHorizon, TimeLimitAsTruncation, TruncationAsTermination, audit_time_limit


class FourValues(ConstantEnv):
    def step(self, action):
        return np.ones(1, np.float32), 1.0, False, {}


def step_once(env):
    env.reset(seed=0)
    env.step(0)


@pytest.mark.parametrize(
    "entry",
    [
        lambda cls: evaluate(make_frozen_model(DQN, ConstantEnv()), cls),
        lambda cls: evaluate(make_frozen_model(DQN, ConstantEnv()), Monitor(gym.wrappers.TimeLimit(cls(), 5))),
        lambda cls: evaluate(make_frozen_model(DQN, ConstantEnv()), DummyVecEnv([cls])),
        lambda cls: make_frozen_model(DQN, ConstantEnv()).learn(1, BestModelCallback(cls, None)),
        lambda cls: make_frozen_model(DQN, ConstantEnv()).learn(1, ValueBiasCallback(cls)),
        audit_time_limit,
        lambda cls: step_once(FiniteHorizon(cls(), 5)),
        lambda cls: step_once(TimeLimitAsTruncation(cls(), 5)),
        lambda cls: step_once(TruncationAsTermination(cls())),
    ],
)
def test_four_value_step_is_explained(entry):
    with pytest.raises(ValueError, match=r"step\(\) returned 4 values"):
        entry(FourValues)


def test_other_step_errors_propagate_unchanged():
    env = ConstantEnv()
    env.step = lambda action: int("many")
    with pytest.raises(ValueError, match="invalid literal"):
        audit_time_limit(env)
