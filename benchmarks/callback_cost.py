"""What the callbacks add to a stock SB3 run at their defaults, and how fast `evaluate` is.

Each callback is timed from inside one run and compared with the rest of that run. Two separate runs would differ by
more than the cost being measured.
"""

from collections.abc import Callable
from functools import partial
from tempfile import TemporaryDirectory
from time import process_time
from typing import Any

import gymnasium as gym
import torch
import typer
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_dqn_lessons.callbacks import BestModelCallback, HealthCallback, ValueBiasCallback, evaluate

RUNS = [(DQN, "CartPole-v1", 50_000), (SAC, "Pendulum-v1", 5_000), (PPO, "CartPole-v1", 50_000)]


class Stopwatch:
    """Adds up the processor time that ``callback`` takes, in ``seconds``."""

    def __init__(self, callback: BaseCallback) -> None:
        self.seconds = 0.0
        for hook in ("on_training_start", "on_step", "on_training_end"):
            setattr(callback, hook, partial(self._measure_call, getattr(callback, hook)))

    def _measure_call(self, hook: Callable[..., Any], *arguments: Any) -> Any:
        start = process_time()
        result = hook(*arguments)
        self.seconds += process_time() - start
        return result


def print_costs(model: BaseAlgorithm, env_id: str, steps: int) -> None:
    """Train ``model``, and print each callback's time as a fraction of the training's own."""
    with TemporaryDirectory() as directory:
        callbacks = [HealthCallback(verbose=0), ValueBiasCallback(env_id), BestModelCallback(env_id, directory)]
        stopwatches = [Stopwatch(callback) for callback in callbacks]
        start = process_time()
        model.learn(steps, [*callbacks])
        training_seconds = process_time() - start - sum(stopwatch.seconds for stopwatch in stopwatches)
    fractions = " | ".join(f"{stopwatch.seconds / training_seconds:.1%}" for stopwatch in stopwatches)
    print(f"| {type(model).__name__}, {env_id}, {steps:,} steps | {training_seconds:.1f} s | {fractions} |")


def print_evaluation_speed(model: BaseAlgorithm, env_id: str) -> None:
    """Compare the time per step over 100 episodes, since the two play different ones."""
    start = process_time()
    steps = evaluate(model, env_id, 100).sum()  # CartPole pays 1 per step.
    evaluate_seconds = (process_time() - start) / steps
    env = Monitor(gym.make(env_id))
    start = process_time()
    evaluate_policy(model, env, 100)
    stock_seconds = (process_time() - start) / env.get_total_steps()
    print(
        f"\nPer step, evaluate takes {evaluate_seconds * 1e6:.1f} us and evaluate_policy {stock_seconds * 1e6:.1f} us"
    )


def main(scale: float = 1.0) -> None:
    """Print the table. SCALE multiplies every run's length."""
    torch.set_num_threads(1)
    print("| Stock run | Training | Health | ValueBias | BestModel |\n|---|---|---|---|---|")
    for algorithm, env_id, steps in RUNS:
        model = algorithm("MlpPolicy", env_id, seed=0, device="cpu")
        print_costs(model, env_id, int(steps * scale))
    print_evaluation_speed(model, env_id)


if __name__ == "__main__":
    typer.run(main)
