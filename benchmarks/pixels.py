"""Measure the scores and speeds in docs/pixels.md.

    python benchmarks/pixels.py scores [--tasks pong breakout] [--seeds 301 302] [--device cuda] [--jobs 8]
    python benchmarks/pixels.py speed [--device cuda] [--whole]

`scores` trains the pixels recipe on every task: several hours on two cores. `speed` takes 3 minutes, and with --whole
also trains Pong. The runs are stored in runs/pixel-benchmark.
Run nothing else during `speed`.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_dqn_lessons import make_model, train


class Task(NamedTuple):
    env_id: str
    total_timesteps: int
    seeds: tuple[int, ...]  # never to be used for tuning
    target_score: float | None = None


TASKS = {
    "pong": Task("PongNoFrameskip-v4", 400_000, (301, 302, 303), 18),
    "breakout": Task("BreakoutNoFrameskip-v4", 400_000, (301, 302), 30),
    "minatar-breakout": Task("MinAtar/Breakout-v1", 500_000, (301, 302), 9),
    "minatar-space-invaders": Task("MinAtar/SpaceInvaders-v1", 500_000, (301, 302), 32),
    # These two tasks, one with sticky actions and one outside Atari, are never to be used for tuning.
    "qbert": Task("ALE/Qbert-v5", 100_000, (301,)),
    "minatar-asterix": Task("MinAtar/Asterix-v1", 250_000, (301,)),
}
ZOO_STEPS_TO_18 = 1_220_000  # RL Zoo's DQN on PongNoFrameskip-v4
WARM_UP_STEPS = 1_024
OUTPUT_DIRECTORY = Path("runs/pixel-benchmark")


class Stopwatch(BaseCallback):
    """Records the seconds since its construction at every step."""

    read_only = True

    def __init__(self) -> None:
        super().__init__()
        self.start_time, self.seconds_by_step = time.perf_counter(), {0: 0.0}

    def _on_step(self) -> bool:
        self.seconds_by_step[self.num_timesteps] = time.perf_counter() - self.start_time
        return True


class Result(NamedTuple):
    task_name: str
    score: float
    seconds: float
    seconds_to_target: float | None


def train_task(task_name: str, seed: int, device: str) -> Result:
    """Train, evaluate and store one run, and print its row."""
    task, stopwatch = TASKS[task_name], Stopwatch()
    options: dict[str, Any] = {"env": task.env_id, "total_timesteps": task.total_timesteps, "device": device}
    output_directory = OUTPUT_DIRECTORY / f"{task_name}-{seed}"
    run = train("pixels", seed=seed, out=output_directory, overwrite=True, callback=stopwatch, **options)
    seconds = time.perf_counter() - stopwatch.start_time
    target = task.target_score
    step = next((step for step, score in run.evaluations if target is not None and score >= target), None)
    seconds_to_target = None if step is None else stopwatch.seconds_by_step[step]
    print(
        f"{task_name} seed {seed}: best network {run.best_score:.1f}, last {run.last_score:.1f}, {seconds:.0f} s; "
        + (f"first evaluation of {target} at {step:,} steps and {seconds_to_target:.0f} s; " if step else "")
        + f"evaluations {[round(score, 1) for _, score in run.evaluations]}",
        flush=True,
    )
    return Result(task_name, run.best_score, seconds, seconds_to_target)


def print_scores(task_names: list[str], seeds: list[int] | None, device: str, job_count: int) -> None:
    jobs = [(name, seed, device) for name in task_names for seed in seeds or TASKS[name].seeds]
    results = joblib.Parallel(job_count)(joblib.delayed(train_task)(*job) for job in jobs)
    print("\n| Task | Steps | Best network on fresh games, by seed | Mean | Target |\n|---|--:|---|--:|--:|")
    for name in task_names:
        task, scores = TASKS[name], [result.score for result in results if result.task_name == name]
        cells = ", ".join(f"{score:.1f}" for score in scores), f"{statistics.mean(scores):.1f}", task.target_score or ""
        print(f"| {task.env_id} | {task.total_timesteps:,} |", " | ".join(map(str, cells)), "|")


def make_stock_model(device: str) -> DQN:
    """Return RL Zoo's DQN for Pong, with a short warm-up."""
    env = VecFrameStack(make_atari_env(f"ale_py:{TASKS['pong'].env_id}", seed=0), 4)
    options = {"buffer_size": 20_000, "learning_starts": WARM_UP_STEPS // 2, "target_update_interval": 1_000}
    return DQN("CnnPolicy", env, exploration_final_eps=0.01, seed=0, device=device, **options)  # type: ignore[arg-type]


def measure_rate(model: BaseAlgorithm, step_count: int) -> float:
    """Return the steps per second of ``step_count`` further steps."""
    start_time, first_step = time.perf_counter(), model.num_timesteps
    model.learn(step_count, reset_num_timesteps=False)
    if model.device.type == "cuda":
        th.cuda.synchronize()
    return (model.num_timesteps - first_step) / (time.perf_counter() - start_time)


def print_speeds(device: str, whole: bool) -> None:
    """Time each model three times in turn, all acting greedily, as they do for most of a run."""
    options: dict[str, Any] = {"device": device, "learning_starts": WARM_UP_STEPS // 2, "exploration_steps": 1}
    options |= {"exploration_final_eps": 0.01, "buffer_size": 30_000}
    models = {
        "stock SB3": (make_stock_model(device), 1_500),
        "atari recipe": (make_model("atari", **options), 2_000),
        "atari recipe, n_envs=4": (make_model("atari", n_envs=4, train_freq=1, **options), 2_000),
        "pixels recipe": (make_model("pixels", **options), 8_000),
    }
    models["stock SB3"][0].exploration_schedule = lambda _: 0.01
    for model, _ in models.values():
        model.learn(WARM_UP_STEPS)
    rounds = [[measure_rate(*entry) for entry in models.values()] for _ in range(3)]
    rates = dict(zip(models, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    print(f"| On {device}, {th.get_num_threads()} threads | Steps a second | Against stock SB3 |\n|---|--:|--:|")
    for name, rate in rates.items():
        print(f"| {name} | {rate:,.0f} | {rate / rates['stock SB3']:.2f}x |", flush=True)
    if whole:
        models.clear()
        stock_seconds, result = ZOO_STEPS_TO_18 / rates["stock SB3"], train_task("pong", TASKS["pong"].seeds[0], device)
        print(f"Stock SB3 would take {stock_seconds:,.0f} s for {ZOO_STEPS_TO_18:,} steps.")
        for label, seconds in ("The whole train", result.seconds), ("18 points", result.seconds_to_target):
            print(
                f"{label}: " + (f"{seconds:,.0f} s, or 1/{stock_seconds / seconds:.1f}" if seconds else "not reached")
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurement", choices=["scores", "speed"])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, help="in place of each task's own")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="the number of runs in parallel")
    parser.add_argument("--whole", action="store_true", help="also time a whole run of Pong")
    arguments = parser.parse_args()
    if arguments.measurement == "scores":
        print_scores(arguments.tasks, arguments.seeds, arguments.device, arguments.jobs)
    else:
        print_speeds(arguments.device, arguments.whole)


if __name__ == "__main__":
    main()
