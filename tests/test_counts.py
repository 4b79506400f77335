"""Every part of the package accepts the same values as a count."""

import gymnasium as gym
import numpy as np
import pytest

from sb3_dqn_lessons import LessonDQN, make_model, run_study
from sb3_dqn_lessons.callbacks import BestModelCallback
from sb3_dqn_lessons.experiments.recipes import get_recipe
from sb3_dqn_lessons.wrappers import FiniteHorizon

CONSUMERS = {
    "callback": lambda n: BestModelCallback("CartPole-v1", None, n).eval_freq,
    "wrapper": lambda n: FiniteHorizon(gym.make("CartPole-v1"), n)._max_episode_steps,
    "agent": lambda n: LessonDQN("MlpPolicy", "CartPole-v1", buffer_size=n).buffer_size,
    "recipe": lambda n: get_recipe("plain", total_timesteps=n).total_timesteps,
    "width": lambda n: get_recipe("plain", net_arch=[n]).net_arch[0],
    "seed": lambda n: make_model("plain", seed=n).seed,
}


@pytest.mark.parametrize("consumer", CONSUMERS)
def test_count_accepts_any_integral_value(consumer):
    results = [CONSUMERS[consumer](count) for count in (50, 5e1, np.int64(50), np.float32(50))]
    assert [(type(result), result) for result in results] == [(int, 50)] * 4


@pytest.mark.parametrize("consumer", CONSUMERS)
@pytest.mark.parametrize("invalid", [True, np.True_, 2.5, -1, "50", float("nan"), float("inf")])
def test_count_rejects_other_values(consumer, invalid):
    with pytest.raises(ValueError, match="must be an integer"):
        CONSUMERS[consumer](invalid)


def test_a_study_is_the_same_however_its_counts_are_written(tmp_path):
    settings = {"out": tmp_path, "n_jobs": 1, "report": False, "n_final_episodes": 1, "score_episodes": 1}
    run_study("plain", ["full"], 1, total_timesteps=50, **settings)
    assert len(run_study("plain", ["full"], 2.0, total_timesteps=5e1, **settings).runs) == 2
    with pytest.raises(ValueError, match="seeds must be an integer"):
        run_study("plain", ["full"], True, **settings)
