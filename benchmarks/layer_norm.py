"""Lesson 1's agent with and without LayerNorm, and with fewer tricks.

python benchmarks/layer_norm.py [DIRECTORY]

LunarLander needs SWIG and a C++ compiler, and then `pip install box2d-py pygame-ce`.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np

from sb3_dqn_lessons import Study, compare, run_study
from sb3_dqn_lessons.experiments.statistics import compute_mean_interval
from sb3_dqn_lessons.experiments.studies.records import RunRecord

VARIANTS = ["full", "no-target", "neither", "layer-norm", "no-target+layer-norm", "neither+layer-norm"]
# Episodes differ so much in length on these that a budget in steps is fairer.
HARD_TASK_SETTINGS: dict[str, Any] = {
    "total_timesteps": 50_000,
    "exploration_steps": 10_000,
    "eval_freq": 10**6,
    "n_final_episodes": 1,
}
STUDIES: dict[str, tuple[int, dict[str, Any]]] = {
    "cartpole": (100, {}),
    "acrobot": (10, {"env": "Acrobot-v1", **HARD_TASK_SETTINGS}),
    "lunar-lander": (10, {"env": "LunarLander-v3", **HARD_TASK_SETTINGS}),
}

PAIRS = [("no-target", "full"), ("neither", "full"), *((name, "full") for name in VARIANTS[3:])]
PAIRS += [("no-target+layer-norm", "no-target"), ("neither+layer-norm", "neither")]


def compute_late_return(run: RunRecord) -> float:
    """Return the mean return in the last fifth of the steps. The last 50 episodes can span over half of a bad run."""
    is_late = np.array(run.ends) > 0.8 * HARD_TASK_SETTINGS["total_timesteps"]
    return float(np.mean(np.array(run.returns)[is_late])) if run.status == "ok" else np.nan


def print_results(name: str, study: Study) -> None:
    runs = {variant: list(study.records(variant)) for variant in VARIANTS}
    scores = {
        v: study.scores(v) if name == "cartpole" else np.array([*map(compute_late_return, runs[v])]) for v in VARIANTS
    }
    print(f"\n{name}: {(study.runs.status != 'ok').sum()} runs failed")
    for variant in VARIANTS:
        mean, low, high = compute_mean_interval(scores[variant][~np.isnan(scores[variant])])
        value = np.median([max(run.start_q) for run in runs[variant] if run.start_q])
        print(f"{variant}: {mean:.0f} ({low:.0f} to {high:.0f}); median value of the start state {value:,.0f}")
    for variant, baseline in PAIRS:
        result = compare(scores[variant], scores[baseline], len(PAIRS))
        print(f"{variant} against {baseline}: {result.difference:+.0f}, {result.verdict}")


if __name__ == "__main__":
    directory = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/layer-norm")
    for name, (n_seeds, settings) in STUDIES.items():
        print_results(name, run_study("lesson1", VARIANTS, n_seeds, directory / name, **settings))
