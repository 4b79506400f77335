"""Measure how often HealthCallback detects an injected fault, and how often it reports one in a healthy run.

Its thresholds were set on seeds from 1000 up; these runs use seeds from 0.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import typer
from gymnasium.wrappers import TransformObservation, TransformReward
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dqn_lessons import make_model
from sb3_dqn_lessons.callbacks import HealthCallback


class Case(NamedTuple):
    """Runs of one kind, and the finding that is expected, if any."""

    name: str
    build: Callable[..., BaseAlgorithm]
    steps: int
    n_seeds: int
    kind: str | None = None


lesson1 = partial(make_model, "lesson1")
dqn = partial(DQN, "MlpPolicy", "CartPole-v1", device="cpu")
ppo = partial(PPO, "MlpPolicy", device="cpu")
sac = partial(SAC, "MlpPolicy", "Pendulum-v1", learning_rate=2e-3, policy_kwargs={"net_arch": [64, 64]}, device="cpu")


def make_normalized_ppo(seed: int) -> BaseAlgorithm:
    """PPO on four Pendulums, with normalized observations and rewards."""
    return ppo(VecNormalize(make_vec_env("Pendulum-v1", 4)), n_steps=256, seed=seed)


def make_model_with_nan(build: Callable[..., BaseAlgorithm], wrapper: Any, seed: int) -> BaseAlgorithm:
    """A model whose environment multiplies one reward or observation, at a random step, by NaN."""
    calls, bad_call = count(), np.random.default_rng(seed).integers(10, 1_000)
    env = wrapper(gym.make("CartPole-v1"), lambda value: value * np.nan if next(calls) == bad_call else value)
    return build(env=env, seed=seed)


def make_model_with_dormant_units(seed: int) -> BaseAlgorithm:
    """Lesson 1 with 60 of the 64 units of its second layer disabled."""
    model: Any = lesson1(seed=seed)
    model.q_net.q_net[2].bias.data[:60] = -100
    return model


def make_model_with_high_values(seed: int) -> BaseAlgorithm:
    """Lesson 1 starting from values of three times CartPole's upper bound."""
    model: Any = lesson1(seed=seed)
    for network in model.q_net, model.q_net_target:
        network.q_net[-1].bias.data += 300
    return model


nan_reward = partial(make_model_with_nan, lesson1, TransformReward)
nan_observation = partial(make_model_with_nan, ppo, partial(TransformObservation, observation_space=None))

CASES = [
    Case("Lesson 1", lesson1, 40_000, 30),
    Case("Lesson 1's agent on Acrobot", partial(lesson1, "Acrobot-v1"), 20_000, 7),
    Case("Lesson 1's agent on MountainCar", partial(lesson1, "MountainCar-v0"), 20_000, 7),
    Case("Lesson 1's agent on FrozenLake", partial(lesson1, "FrozenLake-v1"), 20_000, 7),
    Case("Stock DQN, target update every 250 steps", partial(dqn, target_update_interval=250), 10_000, 2),
    Case("Stock PPO on CartPole", partial(ppo, "CartPole-v1"), 10_000, 3),
    Case("Stock PPO on Pendulum, with VecNormalize", make_normalized_ppo, 10_000, 2),
    Case("Stock SAC on Pendulum", sac, 2_000, 2),
    Case("One NaN reward", nan_reward, 1_000, 10, "non-finite"),
    Case("One NaN observation, stock PPO", nan_observation, 1_000, 10, "non-finite"),
    Case("Values that start at three times the bound", make_model_with_high_values, 2_000, 10, "value-bound"),
    Case("No target network", partial(lesson1, variant="no-target"), 10_000, 10, "value-bound"),
    Case("60 of a layer's 64 units disabled", make_model_with_dormant_units, 2_000, 10, "dormant"),
    Case("Learning rate 0.3", partial(lesson1, learning_rate=0.3), 5_000, 10, "dormant"),
    Case("Warm-up longer than the run", partial(lesson1, learning_starts=50_000), 1_000, 10, "no-updates"),
    Case("Stock DQN's defaults on a short run", dqn, 1_000, 10, "few-target-copies"),
]


def collect_finding_kinds(case: Case, seed: int) -> set[str]:
    """Train one run, and return the kinds of its findings."""
    model, health = case.build(seed=seed), HealthCallback(verbose=0)
    crashes = (FloatingPointError, ValueError) if case.kind == "non-finite" else ()
    with suppress(*crashes):  # The finding must come before the crash.
        model.learn(case.steps, health)
    return {finding.kind for finding in health.findings}


def main(repeat: int = 1) -> None:
    """Print the table. REPEAT multiplies the number of seeds."""
    torch.set_num_threads(1)
    print("| Run | Steps | Expected finding | Runs that gave it |\n|---|---|---|---|")
    for case in CASES:
        results = [collect_finding_kinds(case, seed) for seed in range(case.n_seeds * repeat)]
        correct_count = sum(case.kind in kinds if case.kind else not kinds for kinds in results)
        print(
            f"| {case.name} | {case.steps:,} | {case.kind or 'none'} | {correct_count} of {len(results)} |", flush=True
        )


if __name__ == "__main__":
    typer.run(main)
