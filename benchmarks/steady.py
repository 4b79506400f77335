"""Measure `steady`, and what each of its switches is worth.

python benchmarks/steady.py [DIRECTORY] [--only NAME...] [--max-seeds N] [--jobs N]

It can be stopped and resumed. The recipe was tuned on seeds below 5,000, and is measured on seeds from 5,000.
LunarLander needs SWIG and a C++ compiler, and then `pip install box2d-py pygame-ce`.
"""

import argparse
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import tasks

from sb3_dqn_lessons import Study, run_study

CARTPOLE_SOLVED_SCORE = 475
FIRST_SEED = 5_000
# The reported score is `last_score`, whose episodes differ between runs. `score` uses the same episodes for every run.
DEFAULT_SETTINGS = {"eval_freq": 10**6, "n_eval_episodes": 1, "score_episodes": 1, "n_final_episodes": 100}


class Glitches(gym.ObservationWrapper):
    """Replace every value of the 300th observation with 999, and likewise every ``interval`` observations after it."""

    def __init__(self, env: gym.Env, interval: int) -> None:
        super().__init__(env)
        self.interval, self.countdown = interval, 300

    def observation(self, observation: np.ndarray) -> np.ndarray:
        self.countdown -= 1
        if self.countdown:
            return observation
        self.countdown = self.interval
        return np.full_like(observation, 999)


def make_cartpole(reward_factor: float = 1.0, other_units: bool = False, glitch_interval: int = 0) -> gym.Env:
    env: gym.Env = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: reward_factor * float(reward))
    factor, offset = ([1000, 0.001, 57.3, 1], [-5000, 1, 180, 0]) if other_units else (1, 0)
    space = gym.spaces.Box(-np.inf, np.inf, (4,))
    env = gym.wrappers.TransformObservation(env, lambda x: (x * factor + offset).astype(np.float32), space)
    return Glitches(env, glitch_interval) if glitch_interval else env


def make_cartpole_variant(other_units: bool = False, **changes: Any) -> dict[str, Any]:
    """Return a variant that trains on a changed CartPole, and is scored with plain rewards and no glitches."""
    eval_env = partial(make_cartpole, other_units=other_units)
    return {"env": partial(eval_env, **changes), "eval_env": eval_env}


@dataclass
class Benchmark:
    env: Any
    step_count: int
    seed_count: int
    variants: dict[str, Any] = field(default_factory=lambda: {"full": {}})
    settings: dict[str, Any] = field(default_factory=dict)


BENCHMARKS = {
    "taxi": Benchmark("Taxi-v4", 100_000, 40, settings={"n_final_episodes": 300}),
    "lunar-lander": Benchmark("LunarLander-v3", 100_000, 12),
    "frozen-lake": Benchmark("FrozenLake8x8-v1", 50_000, 20, settings={"n_final_episodes": 300}),
    "cartpole": Benchmark("CartPole-v1", 30_000, 20, settings={"eval_freq": 1_000, "n_eval_episodes": 5}),
    "acrobot": Benchmark("Acrobot-v1", 50_000, 10),
    "mountain-car": Benchmark("MountainCar-v0", 100_000, 5),
    "unseen-pendulum": Benchmark(tasks.make_pendulum, 20_000, 5),
    "unseen-shop": Benchmark(tasks.Shop, 20_000, 5),
    "unseen-board": Benchmark(tasks.TicTacToe, 20_000, 5, {"masked": {"masked": True}}),
    "unseen-car": Benchmark(tasks.make_car_with_fuel, 40_000, 5, {"full": {}, "not-persistent": {"persistent": False}}),
    "masks": Benchmark("Taxi-v4", 20_000, 5, {"full": {}, "masked": {"masked": True}}),
    "glitches": Benchmark(
        "CartPole-v1",
        30_000,
        9,
        {
            "one-glitch": make_cartpole_variant(glitch_interval=10**6),
            "glitch-every-100": make_cartpole_variant(glitch_interval=100),
        },
    ),
    "units": Benchmark(
        "CartPole-v1",
        10_000,
        5,
        {
            "plain-units": make_cartpole_variant(),
            "rewards-0.001": make_cartpole_variant(reward_factor=1e-3),
            "rewards-10000": make_cartpole_variant(reward_factor=1e4),
            "rewards-10000-unscaled": make_cartpole_variant(reward_factor=1e4) | {"scale_rewards": False},
            "inputs": make_cartpole_variant(other_units=True),
            "inputs-unscaled": make_cartpole_variant(other_units=True) | {"scale_inputs": False},
            "one-glitch": make_cartpole_variant(glitch_interval=10**6),
            "glitch-every-100": make_cartpole_variant(glitch_interval=100),
        },
    ),
}


def run_benchmark(benchmark: Benchmark, directory: Path, max_seed_count: int, n_jobs: int) -> Study:
    seeds = range(FIRST_SEED, FIRST_SEED + min(benchmark.seed_count, max_seed_count))
    settings: dict[str, Any] = DEFAULT_SETTINGS | benchmark.settings
    settings |= {"env": benchmark.env, "total_timesteps": benchmark.step_count, "max_envs": 50}
    return run_study("steady", benchmark.variants, seeds, directory, n_jobs, report=False, **settings)


def format_scores(study: Study) -> str:
    scores = study.runs.groupby("variant").last_score  # A failed run has no score, so it counts only in `runs`.
    return scores.agg(runs="size", scored="count", mean="mean", sem="sem", worst="min", best="max").round(3).to_string()


def describe_cartpole_stability(study: Study) -> str:
    solved_count, first_steps, late_results = 0, [], []
    for record in study.records("full"):  # A failed run never solves the task.
        solved_count += (record.last_score or 0) >= CARTPOLE_SOLVED_SCORE
        results = [(step, score >= CARTPOLE_SOLVED_SCORE) for step, score in record.evaluations]
        first_steps.append(next((step for step, is_solved in results if is_solved), np.inf))
        late_results += [is_solved for step, is_solved in results if step > BENCHMARKS["cartpole"].step_count / 2]
    return (
        f"The last network solves it on {solved_count} of {len(first_steps)} seeds, the median run first does at "
        f"{np.median(first_steps):,.0f} steps, and {np.mean(late_results):.1%} of second-half evaluations do."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", nargs="?", type=Path, default=Path("runs/steady"))
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS, help="the benchmarks to run")
    parser.add_argument("--max-seeds", type=int, default=100, help="run at most this many seeds of each")
    parser.add_argument("--jobs", type=int, default=-1, help="the number of processes; by default one per core")
    args = parser.parse_args()
    for name in args.only:
        study = run_benchmark(BENCHMARKS[name], args.directory / name, args.max_seeds, args.jobs)
        print(f"\n{name}\n{format_scores(study)}", flush=True)
        if name == "cartpole":
            print(describe_cartpole_stability(study), flush=True)
