"""Time LessonDQN against stock SB3. Run nothing else meanwhile; it takes up to 20 minutes.

    python benchmarks/speed.py [--only WORD]

Each figure is the median of three runs, taken in turn. Stock SB3 gets the better of one thread and all of them.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import gymnasium as gym
import numpy as np
import numpy_dqn
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import FakeImageEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_dqn_lessons import Batch, LessonDQN, make_model, train
from sb3_dqn_lessons.callbacks import HealthCallback, WobbleCallback, evaluate
from sb3_dqn_lessons.experiments.recipes import RAINBOW_PARTS

type Timer = Callable[[], float]  # does the work once, and returns how much of it was done per second


def make_settings(widths: list[int], **settings: Any) -> dict[str, Any]:
    return {"policy_kwargs": {"net_arch": widths}, **settings}


LESSON1 = make_settings(
    [64, 64],
    learning_rate=1e-3,
    buffer_size=10_000,
    learning_starts=500,
    batch_size=64,
    train_freq=1,
    target_update_interval=200,
)
LESSON2 = make_settings(
    [128, 128],
    learning_rate=2.5e-4,
    buffer_size=10_000,
    learning_starts=2_000,
    batch_size=128,
    train_freq=10,
    target_update_interval=500,
    exploration_fraction=0.5,
)
ZOO = make_settings(
    [256, 256],
    learning_rate=2.3e-3,
    buffer_size=100_000,
    learning_starts=1_000,
    batch_size=64,
    train_freq=256,
    gradient_steps=128,
    target_update_interval=10,
    exploration_fraction=0.16,
    exploration_final_eps=0.04,
)
NO_ADDED_LAYERS: dict[str, Any] = dict.fromkeys(["scale_inputs", "scale_rewards", "dueling", "layer_norm"], False)
TAXI = partial(gym.make, next(name for name in gym.registry if name.startswith("Taxi")))
CARTPOLE = partial(gym.make, "CartPole-v1")


def make_lesson1_settings(**network: Any) -> dict[str, Any]:
    return LESSON1 | {"policy_kwargs": LESSON1["policy_kwargs"] | network}


def make_dict_cartpole() -> gym.Env:
    half = gym.spaces.Box(-np.inf, np.inf, (2,))
    space = gym.spaces.Dict({"cart": half, "pole": half, "side": gym.spaces.Discrete(2)})
    return gym.wrappers.TransformObservation(
        CARTPOLE(), lambda x: {"cart": x[:2], "pole": x[2:], "side": int(x[0] > 0)}, space
    )


class OwnTarget(LessonDQN):
    def td_targets(self, batch: Batch) -> np.ndarray:
        return batch.rewards + batch.discounts * self.q_values(batch.next_observations, target=True).max(axis=1)


class Conservative(LessonDQN):
    def compute_loss(self, q_values: th.Tensor, targets: th.Tensor, batch: Batch) -> th.Tensor:
        selected = q_values.gather(1, batch.actions[:, None])[:, 0]
        return super().compute_loss(q_values, targets, batch) + 0.1 * (q_values.logsumexp(1) - selected)


class RewardCounter(BaseCallback):
    total_reward = 0.0

    def _on_step(self) -> bool:
        self.total_reward += self.locals["rewards"][0]
        return True


# Name: environment, steps, settings for both, and settings for ours alone.
WORK: dict[str, tuple[Callable[[], Any], int, dict[str, Any], dict[str, Any]]] = {
    "Lesson 1's shape": (CARTPOLE, 10_000, LESSON1, {}),
    "Lesson 2's shape": (CARTPOLE, 40_000, LESSON2, {}),
    "RL Zoo's CartPole shape": (CARTPOLE, 10_240, ZOO, {}),
    "SB3's defaults": (CARTPOLE, 20_000, {}, {}),
    "SB3's defaults, Acrobot": (partial(gym.make, "Acrobot-v1"), 20_000, {}, {}),
    "SB3's defaults, FrozenLake": (partial(gym.make, "FrozenLake-v1"), 20_000, {}, {}),
    "SB3's defaults, 8 environments": (partial(make_vec_env, "CartPole-v1", 8), 80_000, {}, {}),
    "Lesson 1's shape, prioritized": (CARTPOLE, 10_000, LESSON1, {"prioritized": True}),
    "Lesson 1's shape, Rainbow": (CARTPOLE, 10_000, LESSON1, RAINBOW_PARTS),
    "Lesson 1's shape, `layer_norm`": (CARTPOLE, 10_000, LESSON1, {"layer_norm": True}),
    "Lesson 1's shape, own `td_targets`": (CARTPOLE, 10_000, LESSON1, {"algorithm": OwnTarget}),
    "Lesson 1's shape, own `compute_loss`": (CARTPOLE, 10_000, LESSON1, {"algorithm": Conservative}),
    "Lesson 1's shape, a callback that reads `locals`": (
        CARTPOLE,
        10_000,
        LESSON1 | {"callbacks": [RewardCounter]},
        {},
    ),
    "Lesson 1's shape, `WobbleCallback` and `HealthCallback`": (
        CARTPOLE,
        10_000,
        LESSON1 | {"callbacks": [WobbleCallback, partial(HealthCallback, verbose=0)]},
        {},
    ),
    "Lesson 1's shape, dict observations": (make_dict_cartpole, 5_000, LESSON1 | {"policy": "MultiInputPolicy"}, {}),
    "Lesson 1's shape, AdamW": (CARTPOLE, 5_000, make_lesson1_settings(optimizer_class=th.optim.AdamW), {}),
    "Lesson 1's shape, LeakyReLU": (CARTPOLE, 5_000, make_lesson1_settings(activation_fn=th.nn.LeakyReLU), {}),
    "Taxi, 100-50-25 Tanh, batch 50": (
        TAXI,
        10_000,
        {"policy_kwargs": {"net_arch": [100, 50, 25], "activation_fn": th.nn.Tanh}, "batch_size": 50},
        {},
    ),
    "SB3's defaults, Taxi": (TAXI, 10_000, {}, {}),
    "SB3's defaults, Taxi, `masked`": (TAXI, 10_000, {}, {"masked": True}),
    "1024-1024, batch 512": (CARTPOLE, 500, make_settings([1024, 1024], batch_size=512), {}),
    "Torch engine, MLP": (CARTPOLE, 4_000, LESSON1, {"engine": "torch"}),
    "Torch engine, CNN": (FakeImageEnv, 800, {"policy": "CnnPolicy", "buffer_size": 1_000}, {"engine": "torch"}),
}


def measure_rate(amount: int, work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return amount / (time.perf_counter() - start)


def measure_step_rate(algorithm: Any, env: Callable[[], Any], steps: int, settings: dict[str, Any]) -> float:
    settings = {"policy": "MlpPolicy", "env": env(), "seed": 0, "device": "cpu", **settings}
    callbacks = [make_callback() for make_callback in settings.pop("callbacks", [])]
    model = settings.pop("algorithm", algorithm)(**settings)
    return measure_rate(steps, lambda: model.learn(steps, callbacks or None))


def measure_medians(*timers: Timer) -> list[float]:
    return [statistics.median(runs) for runs in zip(*([timer() for timer in timers] for _ in range(3)), strict=True)]


def select_thread_count(timer: Timer, trial: Timer | None = None) -> Timer:
    """Return ``timer`` on one thread or on all, whichever does ``trial``, or else the work itself, faster."""

    def run_with_threads(work: Timer, count: int) -> float:
        th.set_num_threads(count)
        return work()

    return partial(
        run_with_threads, timer, max({1, os.cpu_count() or 1}, key=partial(run_with_threads, trial or timer))
    )


def make_timer(algorithm: Any, env: Callable[[], Any], steps: int, settings: dict[str, Any]) -> Timer:
    """Return a timer of a whole ``learn``. A shorter run compiles, if need be, and chooses the threads."""
    short = partial(measure_step_rate, algorithm, env, max(steps // 8, 200), settings | {"learning_starts": 100})
    measure_step_rate(algorithm, env, 8, settings | {"learning_starts": 0, "train_freq": 1, "gradient_steps": 1})
    return select_thread_count(partial(measure_step_rate, algorithm, env, steps, settings), short)


def print_row(name: str, lesson: float, other: float) -> None:
    cells = [name, f"{other:,.0f}", f"{lesson:,.0f}", f"{lesson / other:.2f}x"]
    print("|", " | ".join(cells), "|", flush=True)


@cache
def print_training_rows(name: str) -> None:
    """Time, in turn, stock SB3 and each of our rows that is compared with that same work."""
    env, steps, shared, _ = WORK[name]
    names = [other for other, work in WORK.items() if work[:3] == WORK[name][:3]]
    timers = [make_timer(LessonDQN, env, steps, shared | WORK[other][3]) for other in names]
    stock, *rates = measure_medians(make_timer(DQN, env, steps, shared), *timers)
    for other, lesson in zip(names, rates, strict=True):
        print_row(other, lesson, stock)


def print_inference_rows() -> None:
    lesson = make_model("steady", net_arch=[64, 64], **NO_ADDED_LAYERS).learn(10_000)
    stock = DQN("MlpPolicy", "CartPole-v1", device="cpu")
    stock.policy.load_state_dict(lesson.policy.state_dict())
    state = np.zeros(4, np.float32)

    def measure_predict(model: DQN) -> float:
        return measure_rate(20_000, lambda: [model.predict(state, deterministic=True) for _ in range(20_000)])

    print_row(
        "`predict`, one observation",
        *measure_medians(partial(measure_predict, lesson), select_thread_count(partial(measure_predict, stock))),
    )
    stock_timer = select_thread_count(
        lambda: measure_rate(100, lambda: evaluate_policy(stock, Monitor(CARTPOLE()), 100))
    )
    for name, model in ("stock model", stock), ("our model", lesson):
        timer = partial(measure_rate, 100, partial(evaluate, model, "CartPole-v1", 100))
        print_row(f"`evaluate`, 100 episodes, {name}", *measure_medians(timer, stock_timer))


def print_lesson_rows() -> None:
    run = train("lesson1")
    steps = run.model.num_timesteps

    def measure_learn() -> float:
        model = make_model("lesson1")
        return measure_rate(steps, lambda: model.learn(steps))

    def measure_train() -> float:
        with tempfile.TemporaryDirectory() as directory:
            return measure_rate(steps, lambda: train("lesson1", out=directory, progress=True))

    lesson, loop, whole = measure_medians(
        measure_learn, lambda: measure_rate(steps, lambda: numpy_dqn.learn(steps)), measure_train
    )
    print_row("Lesson 1, against a NumPy loop", lesson, loop)
    print_row("The example's `train`, against bare `learn`", whole, lesson)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="time only the rows whose name has this in it")
    only = parser.parse_args().only.lower()
    titles = ["Work, per second", "Stock SB3", "Ours", "Ratio"]
    print("|", " | ".join(titles), "|\n|---|" + "--:|" * (len(titles) - 1))
    first_names = {name: next(first for first in WORK if WORK[first][:3] == WORK[name][:3]) for name in WORK}
    parts = {name: partial(print_training_rows, first) for name, first in first_names.items()}
    for name, part in (
        parts | {"predict, evaluate": print_inference_rows, "NumPy loop, example": print_lesson_rows}
    ).items():
        if only in name.lower():
            part()
