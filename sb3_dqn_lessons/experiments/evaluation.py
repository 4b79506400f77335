"""Load a stored agent with its environment, and score it on seeded episodes."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.progress import track
from stable_baselines3.common.base_class import BaseAlgorithm

from ..callbacks import evaluate
from ..callbacks.support.checks import check_integer
from ..callbacks.support.inspection import AnyEnv
from ..callbacks.support.isolation import override_attributes
from .algorithms import find_algorithm
from .model_files import FilePath, find_model_file, find_run_directory, load_model, load_statistics
from .recipe_json import to_json_types
from .runs.eval_env import load_run_algorithm, make_eval_env
from .statistics import compute_mean_interval

JSON_VERSION = 1
MAX_EPISODES = 1_000_000
# Receives the batch of observations that the network saw, its action masks if any, and the chosen actions.
type StepObserver = Callable[[Any, np.ndarray | None, np.ndarray], None]


class EpisodeResult(NamedTuple):
    seed: int
    episode_return: float
    length: int


@dataclass(frozen=True)
class AgentScore:
    """The results of greedy episodes; ``str()`` summarizes them."""

    episodes: list[EpisodeResult]

    @property
    def returns(self) -> np.ndarray:
        return np.array([episode.episode_return for episode in self.episodes])

    def __str__(self) -> str:
        returns, (mean, low, high) = self.returns, compute_mean_interval(self.returns)
        if len(returns) > 1 and np.ptp(returns) == 0:
            interval = "the same in every episode"
        elif math.isnan(low):
            interval = "too few episodes for an interval"
        else:
            interval = f"95% interval {low:,.5g} to {high:,.5g}"
        return (
            f"Mean return {mean:,.5g} ({interval}).\n"
            f"Episodes: {len(returns):,}, from seed {self.episodes[0].seed}. Returns: {returns.min():,.5g} to "
            f"{returns.max():,.5g}. Mean length: {np.mean([episode.length for episode in self.episodes]):,.1f}."
        )

    def to_json(self) -> str:
        """Return the mean, its interval and every episode. A number that is missing or not finite is null."""
        mean, low, high = compute_mean_interval(self.returns)
        episodes = [{"seed": seed, "return": value, "length": length} for seed, value, length in self.episodes]
        content = {"version": JSON_VERSION, "mean": mean, "low": low, "high": high, "episodes": episodes}
        return json.dumps(to_json_types(content, not_finite=lambda _: None), indent=2)


@contextmanager
def open_agent(
    path: FilePath,
    env: str | None = None,
    *,
    last: bool = False,
    recipe: str | None = None,
    algorithm: str | None = None,
    vec_normalize: FilePath | None = None,
    render_mode: str | None = None,
    **overrides: Any,
) -> Iterator[tuple[BaseAlgorithm, AnyEnv]]:
    """Yield a stored model and its evaluation environment, which is closed afterwards.

    :param path: A run's directory, or a model's file.
    :param env: An id or ``module:factory``. For a run, it replaces the task that scored the run.
    :param last: Take the run's last model instead of its best.
    :param recipe: The recipe whose wrappers to apply, instead of the run's.
    :param algorithm: The model's class, as a name or ``module:Class``.
    :param overrides: Changes to the recipe, such as ``max_episode_steps``.
    """
    model_file = find_model_file(path, last)
    run_directory = find_run_directory(model_file)
    if not (run_directory or env or recipe):
        raise ValueError(f"{model_file} is not a run's model, so it does not record its environment. Pass --env.")
    if run_directory and not algorithm and load_run_algorithm(run_directory) is None:
        raise ValueError(
            f"The class that trained the run in {run_directory} cannot be imported, and may override predict. Pass "
            "--algorithm module:Class, or the name of its base class."
        )
    model = load_model(model_file, find_algorithm(algorithm) if algorithm else None)
    # `evaluate` normalises observations with the model's VecNormalize, wherever the environment has one.
    model._vec_normalize_env = load_statistics(model, model_file, vec_normalize, strict=False)
    model._last_original_obs = None  # Or `evaluate` would look for signs of normalisation again.
    overrides |= {"render_mode": render_mode, "model": "last" if model_file.name == "last_model.zip" else "best"}
    with closing(make_eval_env(recipe or run_directory or "plain", env, **overrides)) as built:
        yield model, built


def score_agent(model: BaseAlgorithm, env: AnyEnv, n_episodes: int, seed: int, progress: bool = False) -> AgentScore:
    """Run ``n_episodes`` greedy episodes, of which number i is reset with ``seed + i``."""
    seeds = range(seed, seed + check_integer("n_episodes", n_episodes, 1, MAX_EPISODES))
    console = Console(stderr=True)
    is_shown = progress and console.is_terminal
    tracked = track(seeds, "Evaluating", console=console, transient=True, disable=not is_shown)
    return AgentScore([run_episode(model, env, episode_seed) for episode_seed in tracked])


def run_episode(
    model: BaseAlgorithm, env: AnyEnv, seed: int, max_steps: int | None = None, observer: StepObserver | None = None
) -> EpisodeResult:
    """Run one episode with :func:`evaluate`, and call ``observer`` before each step."""
    length, predict = 0, model.predict

    @wraps(predict)
    def predict_and_notify(observations: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal length
        length += 1
        actions, state = predict(observations, *args, **kwargs)
        if observer:
            observer(observations, kwargs.get("action_masks"), actions)
        return actions, state

    with override_attributes(model, predict=predict_and_notify):
        (episode_return,) = evaluate(model, env, 1, seed, max_episode_steps=max_steps)
    return EpisodeResult(seed, float(episode_return), length)
