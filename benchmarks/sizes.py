"""Time both engines against stock SB3 over widths and batch sizes, to check what engine="auto" picks. Run nothing else.

python benchmarks/sizes.py

Each figure is the better of one thread and all of them, over a whole learn() of about a second on stock SB3.
"""

import itertools
import os
from typing import Any

import torch as th
from speed import CARTPOLE, make_settings, measure_step_rate
from stable_baselines3 import DQN

from sb3_dqn_lessons import LessonDQN

WIDTHS, BATCHES = (64, 256, 512, 1024, 2048), (32, 256, 2048)


def measure_best_rate(algorithm: type[DQN], steps: int, settings: dict[str, Any]) -> float:
    rates = []
    for count in {1} if settings.get("engine") == "compiled" else {1, os.cpu_count() or 1}:
        th.set_num_threads(count)
        rates.append(measure_step_rate(algorithm, CARTPOLE, steps, settings))
    return max(rates)


if __name__ == "__main__":
    for cls in DQN, LessonDQN:
        measure_step_rate(cls, CARTPOLE, 200, {})
    print("| Two layers of | Batch | Stock, per second | Compiled | Torch | `auto` picks |\n|--:|--:|--:|--:|--:|---|")
    for width, batch in itertools.product(WIDTHS, BATCHES):
        settings = make_settings([width, width], batch_size=batch, train_freq=1, learning_starts=0, buffer_size=10_000)
        steps = max(4, round(1 / (2e-3 + width**2 * (batch + 100) / 1.5e10)))
        stock = measure_best_rate(DQN, steps, settings)
        ratios = [
            measure_best_rate(LessonDQN, steps, settings | {"engine": name}) / stock for name in ("compiled", "torch")
        ]
        selected = LessonDQN("MlpPolicy", CARTPOLE(), device="cpu", **settings).active_engine
        print(f"| {width} | {batch} | {stock:,.0f} | {ratios[0]:.2f}x | {ratios[1]:.2f}x | {selected} |", flush=True)
