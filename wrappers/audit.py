"""Run episodes to check whether an environment reports its time limit correctly."""

import pickle
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from .finite_horizon import FiniteHorizon
from .limits import check_count, iter_wrappers, list_declared_limits, list_reached_limits, step_env
from .truncation import TRUNCATED_KEY, TruncationAsTermination

MIN_EPISODE_COUNT = 5  # This many episodes that end on the same last step indicate a limit.
MAX_RECORDED_STEPS = 500
MAX_FEATURES = 1_000  # Of each array. A clock drawn into an image occupies a bar or a whole channel.


@dataclass(frozen=True)
class TimeLimitAudit:
    """What :func:`audit_time_limit` found; ``str()`` formats it as text.

    :param problems: Each fault, with its fix.
    :param doubt: Why the episodes could not show how a timeout is reported; None if they did.
    :param summary: The number and lengths of the episodes.
    """

    problems: list[str]
    doubt: str | None
    summary: str

    @property
    def ok(self) -> bool:
        """No problem was found. See ``conclusive`` for whether one could have been."""
        return not self.problems

    @property
    def conclusive(self) -> bool:
        """The episodes showed how a timeout is reported."""
        return self.doubt is None

    def __str__(self) -> str:
        lines = [self.summary, *(f"Problem: {problem}" for problem in self.problems)]
        if self.doubt:
            lines.append(f"Could not tell: {self.doubt}")
        return "\n".join(lines if len(lines) > 1 else [*lines, "The time limit is reported correctly."])


class _EpisodeEnd(NamedTuple):
    length: int
    terminated: bool
    truncated: bool
    truncated_key: bool
    reached_limits: list[gym.Wrapper]
    trajectory_id: int  # Equal for two episodes in which a policy took the same actions.
    observations: np.ndarray  # A row for each of the first observations that were acted on.

    @property
    def ended(self) -> bool:
        return self.terminated or self.truncated or self.truncated_key


def audit_time_limit(
    env: Any, n_episodes: int = 30, *, policy: Any = None, max_steps: int = 10_000, seed: int = 0
) -> TimeLimitAudit:
    """Detect a timeout reported as ``terminated``, an outer limit that has no effect, and a missing limit.

    :param env: An id, a factory, an environment or a ``DummyVecEnv``. It is reset and stepped, so do not pass one that
        is in the middle of training.
    :param n_episodes: Episodes with random actions; ``policy`` runs as many again.
    :param policy: An SB3 model, or a function from observation to action, for limits that random actions cannot reach.
    :param max_steps: An episode is abandoned after this many steps.
    :param seed: Episode i is reset with ``seed + i``.
    """
    n_episodes, max_steps = check_count("n_episodes", n_episodes), check_count("max_steps", max_steps)
    with ExitStack() as stack:
        if isinstance(env, str) or callable(env):
            env = gym.make(env, disable_env_checker=True) if isinstance(env, str) else env()
            stack.callback(getattr(env, "close", lambda: None))
        env = getattr(env, "envs", [env])[0]
        if not isinstance(env, gym.Env):
            raise TypeError(f"env must be one gymnasium.Env, its id or its factory, got a {type(env).__name__}.")
        endings = _run_episodes(env, None, n_episodes, max_steps, seed)
        if policy is not None:
            act = (lambda obs: policy.predict(obs, deterministic=True)[0]) if hasattr(policy, "predict") else policy
            endings += _run_episodes(env, act, n_episodes, max_steps, seed)
        problems, doubt = _find_problems(env, endings, max_steps)
        lengths = [ending.length for ending in endings]
        summary = f"Ran {len(endings)} episodes, of {min(lengths):,} to {max(lengths):,} steps."
        return TimeLimitAudit(problems, doubt, summary)


def _run_episodes(
    env: gym.Env, act: Callable[[Any], Any] | None, n_episodes: int, max_steps: int, seed: int
) -> list[_EpisodeEnd]:
    space = deepcopy(env.action_space)
    space.seed(seed)
    endings: list[_EpisodeEnd] = []
    for episode in range(n_episodes):
        observation, _ = env.reset(seed=(seed + episode) % 2**32)
        actions, rows = [], []
        for step in range(max_steps):
            if step < MAX_RECORDED_STEPS:
                rows.append(_flatten_observation(observation))
            action = space.sample() if act is None else act(observation)
            # FrozenLake cannot take the 0-d array that `predict` returns.
            actions.append(int(action) if isinstance(space, gym.spaces.Discrete) else action)
            observation, _, terminated, truncated, info = step_env(env, actions[-1])
            if terminated or truncated or info.get(TRUNCATED_KEY):
                break
        trajectory_id = episode if act is None else hash(pickle.dumps(actions))
        flags = bool(terminated), bool(truncated), bool(info.get(TRUNCATED_KEY))
        observations = np.array(rows) if len({len(row) for row in rows}) == 1 else np.empty((1, 0))
        endings.append(_EpisodeEnd(len(actions), *flags, list_reached_limits(env), trajectory_id, observations))
        if len(endings) >= MIN_EPISODE_COUNT and not any(ending.ended for ending in endings):
            break
    return endings


def _find_problems(env: gym.Env, endings: list[_EpisodeEnd], max_steps: int) -> tuple[list[str], str | None]:
    """Return the problems, and the reason for doubt."""
    limits = list_declared_limits(env)
    timeouts = [ending for ending in endings if ending.reached_limits]
    undeclared = _find_undeclared_limit(endings)
    problems = []
    if limits and (undeclared or limits[0] > min(limits)):
        inner_limit, setting = min(limits), f"gymnasium.make(..., max_episode_steps={limits[0]})"
        if undeclared:
            inner_limit, setting = undeclared[0].length, "the environment's own settings"
        problems.append(
            f"The outer limit of {limits[0]} steps has no effect, because an inner one ends episodes after "
            f"{inner_limit}. Raise the inner limit, through {setting}, or remove the outer TimeLimit."
        )

    last = timeouts or undeclared
    is_terminated = bool(last) and all(ending.terminated for ending in last)
    if any(isinstance(layer, FiniteHorizon) for ending in timeouts for layer in ending.reached_limits):
        return problems, None
    if is_terminated and _has_clock([ending.observations for ending in endings], env.observation_space):
        return problems, None  # A true deadline: the agent observes the remaining time.
    if is_terminated and any(isinstance(layer, TruncationAsTermination) for layer in iter_wrappers(env)):
        fix = "Remove TruncationAsTermination, or undo it with TimeLimitAsTruncation."
        return [*problems, f"The timeout at step {last[0].length} is reported as terminated. {fix}"], None
    if any(ending.truncated_key and (ending.terminated or not ending.truncated) for ending in endings):
        fix = "Wrap the environment in TimeLimitAsTruncation(env)."
        return [*problems, f"Only info[{TRUNCATED_KEY!r}] marks a timeout, and SB3 ignores it. {fix}"], None
    # A limit always sets `truncated`, so a missing one is proof. Both flags may mean termination on the last step.
    if is_terminated and (_count_distinct(last) >= MIN_EPISODE_COUNT or not last[0].truncated):
        step = last[0].length
        problems.append(
            f"Every episode that reached step {step} ended there as terminated ({len(last)} did), so a timeout is "
            f"reported as a termination. Wrap the environment in TimeLimitAsTruncation(env, {step}), or in "
            f"FiniteHorizon(env, {step}) if the deadline is part of the task: the observation does not show the time."
        )
        return problems, None
    if any(ending.truncated and not ending.terminated for ending in endings):
        return problems, None

    advice = "Pass a policy that lasts longer, or raise n_episodes or max_steps."
    if limits:
        reached = "too few episodes" if timeouts else "no episode"
        return problems, f"{reached} reached the limit of {min(limits)} steps. {advice}"
    fix = "Wrap it in gymnasium.wrappers.TimeLimit(env, max_episode_steps)."
    if not any(ending.ended for ending in endings):
        return [f"The environment has no time limit: no episode ended within {max_steps:,} steps. {fix}"], None
    registered = gym.registry.get(env.spec.id) if env.spec else None
    if registered and (limit := registered.max_episode_steps):
        return [f"The environment has no time limit, though {registered.id} is registered with {limit}. {fix}"], None
    return [], (
        "no time limit is declared, and no episode reached one. That is fine if every episode must end, as a card game "
        f"does. If a policy could continue indefinitely, the environment needs one. {fix}"
    )


def _find_undeclared_limit(endings: list[_EpisodeEnd]) -> list[_EpisodeEnd]:
    """Return the longest episodes if many end on one step, as they do at a limit that no wrapper declares."""
    longest = max(ending.length for ending in endings)
    longest_endings = [ending for ending in endings if ending.length == longest]
    if longest == 1 or any(ending.reached_limits or not ending.ended for ending in longest_endings):
        return []
    # Where episodes end by chance, about as many end one step sooner.
    sooner = sum(ending.length == longest - 1 for ending in endings)
    return longest_endings if _count_distinct(longest_endings) >= max(MIN_EPISODE_COUNT, 3 * sooner) else []


def _count_distinct(endings: list[_EpisodeEnd]) -> int:
    """Count the distinct trajectories. A policy that repeats one route to the goal is no evidence of a limit."""
    return len({ending.trajectory_id for ending in endings})


def _flatten_observation(observation: Any) -> np.ndarray:
    """Copy an observation of any structure into a flat row."""
    if isinstance(observation, dict | tuple):
        parts = observation.values() if isinstance(observation, dict) else observation
        return np.concatenate([np.empty(0), *map(_flatten_observation, parts)])
    flat = np.ravel(observation)
    if flat.dtype.kind not in "biuf":
        return np.empty(0)
    return flat[np.linspace(0, flat.size - 1, min(flat.size, MAX_FEATURES), dtype=int)].astype(float)


def _has_clock(episodes: list[np.ndarray], space: gym.spaces.Space) -> bool:
    """Return whether the step can be read from the observation, as remaining or elapsed time, or one-hot.

    :param episodes: For each episode, a row from :func:`_flatten_observation` per step.
    """
    *others, longest = sorted(episodes, key=len)
    if not others or any(episode.shape[1] != longest.shape[1] for episode in others):
        return False
    if isinstance(space, gym.spaces.Discrete):
        # One number for position and time together: states recur, but each only ever at one step.
        visits = [(row[0], step) for episode in episodes for step, row in enumerate(episode)]
        return len({state for state, _ in visits}) == len(set(visits)) <= len(visits) / 2
    # A clock has the same value at the same step of every episode, whatever the agent did.
    is_shared = np.all([np.isclose(episode, longest[: len(episode)]).all(axis=0) for episode in others], axis=0)
    # So does a replayed series of prices, but that is neither monotonic nor binary.
    changes = np.diff(longest, axis=0)
    is_counter = (changes >= 0).all(axis=0) | (changes <= 0).all(axis=0) | np.isin(longest, (0, 1)).all(axis=0)
    clock = longest[:, is_shared & is_counter]
    return clock.size > 0 and len(np.unique(clock, axis=0)) == len(clock)
