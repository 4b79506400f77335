"""Summarize a single run as text. It imports nothing of a study's, so that ``train`` need not load SciPy."""

import math
from collections.abc import Mapping
from itertools import compress
from typing import Any

from ..experiments.runs.training import Run
from ..experiments.shell_commands import format_command


def format_number(value: float, signed: bool = False) -> str:
    """Format a score with 1 to 4 decimals, depending on its magnitude."""
    if math.isnan(value):
        return "-"
    digits = 1 if abs(value) >= 10 or not value else 2 if abs(value) >= 0.1 else 4
    return f"{value:{'+' if signed else ''},.{digits}f}"


def describe_score(settings: Mapping[str, Any]) -> str:
    """Describe how a run with these ``settings`` is scored."""
    if settings["score_greedy"] or settings.get("eval_env") is not None:
        return f"the last network's mean return over {settings['score_episodes']} greedy episodes"
    return f"the mean return of the last {settings['score_episodes']} training episodes"


def summarize_run(run: Run) -> list[str]:
    """Return the lines that summarize a run. The diagnosis is among them only where it found a problem."""
    problems = []
    if diagnosis := run.diagnosis:
        problems = list(compress(str(diagnosis).splitlines(), [diagnosis.runs_away, diagnosis.forgets]))
    engine = f"{run.model.active_engine} engine" if hasattr(run.model, "active_engine") else type(run.model).__name__
    best, last = format_number(run.best_score), format_number(run.last_score)
    untrained = "It made no update, so this is an untrained network. Raise the budget."
    return [
        f"{run.model.num_timesteps:,} steps, {len(run.returns):,} episodes, {engine}.",
        f"Score {format_number(run.score)}: {describe_score(vars(run.recipe))}.",
        f"Wobble: {run.wobble}",
        *problems,
        f"On {run.recipe.n_final_episodes} fresh episodes: best network {best}, last {last}.",
        *([] if run.model._n_updates else [untrained]),
    ]


def show_run(run: Run) -> None:
    """Print a run's scores, and where its files are."""
    print(*summarize_run(run), sep="\n")
    if run.out is not None:
        print(f"Curves: {format_command('tensorboard', '--logdir', run.out)}")
