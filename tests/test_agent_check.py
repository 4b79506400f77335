import runpy
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3 import PPO

from sb3_dqn_lessons import LessonDQN, check_agent
from sb3_dqn_lessons.experiments.recipes import LESSON1

ROOT = Path(__file__).parent.parent
PLANTED, IDEAS = (runpy.run_path(str(ROOT / path)) for path in ("benchmarks/mistakes.py", "examples/own_idea.py"))
CORRECT_AGENTS = PLANTED["CORRECT_AGENTS"] | {
    name: (IDEAS[name], {}) for name in ("Munchausen", "Boltzmann", "NewestToo")
}
CORRECT_AGENTS["lesson 1's settings"] = LessonDQN, LESSON1.agent


@pytest.mark.parametrize("name", PLANTED["MISTAKES"])
def test_planted_mistake_is_attributed_to_its_idea(name):
    idea, cls = PLANTED["MISTAKES"][name]
    result = check_agent(cls, seed=100)
    assert (result.ok, result.problems[0].idea) == (False, idea)
    assert f"Broken: {idea}" in str(result)


@pytest.mark.parametrize("name", CORRECT_AGENTS)
def test_correct_agent_passes(name):
    cls, settings = CORRECT_AGENTS[name]
    result = check_agent(cls, seed=100, **settings)
    assert (result.ok, result.problems) == (True, [])


def test_error_in_a_hook_is_reported_and_invalid_arguments_raise():
    class Unfinished(LessonDQN):
        def td_targets(self, batch):
            raise NotImplementedError("your turn")

    np.random.seed(1)
    (problem,) = check_agent(Unfinished).problems
    assert "td_targets" in problem and "your turn" in problem
    assert np.random.rand() == np.random.RandomState(1).rand()
    with pytest.raises(ValueError, match="subclass of DQN"):
        check_agent(PPO)
    with pytest.raises(ValueError, match="mean 'double'"):
        check_agent(LessonDQN, dubble=True)


def test_a_temperature_equal_to_epsilon_passes():
    class Annealed(LessonDQN):
        def choose_actions(self, q, rng):
            weights = np.exp((q - q.max(axis=1, keepdims=True)) / self.exploration_rate).astype(float)
            return [rng.choice(len(row), p=row / row.sum()) for row in weights]

    assert check_agent(Annealed).ok
