"""Time LessonDQN against the JAX libraries SBX and rejax. Run nothing else meanwhile.

    pip install sbx-rl rejax
    pip install --no-deps "gymnax<1"
    python benchmarks/peers.py

Each figure is the median of three runs, taken in turn, and nobody is charged for compiling. rejax cannot step a
Gymnasium environment, so it runs gymnax's CartPole, compiled into its training loop. Its network is always 64-64.
"""

import importlib
import time
from functools import partial
from typing import Any

import speed
from stable_baselines3 import DQN

from sb3_dqn_lessons import LessonDQN

STEPS = 20_000
DEFAULTS = {"learning_starts": 100, "batch_size": 32, "train_freq": 4, "target_update_interval": 10_000}
SHAPES: dict[str, dict[str, Any]] = {
    "Lesson 1's shape": speed.LESSON1,
    "Lesson 2's shape": speed.LESSON2,
    "SB3's defaults, buffer of 20,000": DEFAULTS | {"learning_rate": 1e-4, "buffer_size": STEPS},
}


def make_rejax_timer(settings: dict[str, Any]) -> tuple[speed.Timer, float]:
    """Return a timer of rejax's training, and the seconds that it took to compile."""
    jax, rejax = importlib.import_module("jax"), importlib.import_module("rejax")
    algorithm = rejax.DQN.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "relu"},
        total_timesteps=STEPS,
        eval_freq=STEPS,
        skip_initial_evaluation=True,
        num_envs=settings["train_freq"],  # It updates once per step of all its environments, and has no other way.
        learning_rate=settings["learning_rate"],
        buffer_size=settings["buffer_size"],
        fill_buffer=settings["learning_starts"],
        batch_size=settings["batch_size"],
        target_update_freq=settings["target_update_interval"],
        ddqn=False,
    ).replace(eval_callback=lambda *_: ())
    key, start = jax.random.PRNGKey(0), time.perf_counter()
    train = jax.jit(lambda key: algorithm.train(key)[0].q_ts.params).lower(key).compile()
    return partial(speed.measure_rate, STEPS, lambda: jax.block_until_ready(train(key))), time.perf_counter() - start


if __name__ == "__main__":
    sbx = importlib.import_module("sbx")
    print("| Steps per second | Stock SB3 | SBX | rejax | Ours |\n|---|--:|--:|--:|--:|")
    for name, settings in SHAPES.items():
        settings |= {"policy_kwargs": {"net_arch": [64, 64]}} | settings  # SBX's own default is wider
        timers = {
            algorithm.__module__: speed.make_timer(algorithm, speed.CARTPOLE, steps, settings)
            for algorithm, steps in ((DQN, STEPS), (sbx.DQN, STEPS), (LessonDQN, STEPS))
        }
        if settings["policy_kwargs"]["net_arch"] == [64, 64]:
            timers["rejax"], compile_seconds = make_rejax_timer(settings)
            name += f" (rejax compiles for {compile_seconds:.1f} s)"
        stock, sbx_rate, lesson_rate, *rejax_rates = (
            f"{rate:,.0f}" for rate in speed.measure_medians(*timers.values())
        )
        print(f"| {name} | {stock} | {sbx_rate} | {''.join(rejax_rates)} | {lesson_rate} |", flush=True)
