"""Evaluate a model's greedy policy on seeded episodes."""

import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar

import numpy as np
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import PolicyPredictor

from .support.checks import check_integer
from .support.eval_envs import EnvSource, EvalEnvs
from .support.inspection import has_attribute, has_wrapper
from .support.isolation import fork_rng, hash_rng_state
from .support.rollouts import Episode

DEFAULT_STEP_CAP = 10_000
ATARI_FRAME_LIMIT = 108_000  # The emulator enforces this itself, with no TimeLimit wrapper.
type ProgressHook = Callable[[int, int, int], None]
_progress_hook: ContextVar[ProgressHook | None] = ContextVar("progress_hook", default=None)


def evaluate(
    model: PolicyPredictor,
    env: EnvSource,
    n_episodes: int = 100,
    seed: int = 0,
    *,
    max_episode_steps: int | None = None,
    max_envs: int | None = None,
) -> np.ndarray:
    """Return the undiscounted return of each of ``n_episodes`` greedy episodes.

    If the environment has a ``Monitor``, that decides the returns, as in SB3. A model that trains under
    ``VecNormalize`` or ``NormalizeObservation`` receives observations normalized with those statistics, frozen; the
    returns are never normalized. A model that takes action masks receives them. The global random generators are
    restored afterwards.

    :param model: An SB3 model, or anything with its ``predict``.
    :param env: An id, a factory, an environment or a ``VecEnv``.
    :param n_episodes: The number of episodes.
    :param seed: Episode i is reset with ``seed + i``, modulo 2**32.
    :param max_episode_steps: Longer episodes are truncated here, with a warning. By default 10,000, or the
        environment's time limit if that is longer.
    :param max_envs: The number of instances to build from an id or a factory, and step as one batch. By default 1,
        except for Gymnasium's and ALE's ids, whose instances are known to be independent.
    """
    n_episodes, seed = check_integer("n_episodes", n_episodes), check_integer("seed", seed, 0)
    with closing(EvalEnvs(env, max_envs)) as envs:
        step_cap = get_step_cap(envs, max_episode_steps)
        if isinstance(model, BaseAlgorithm):
            is_training_env = envs.is_training_env(model)
            envs.check_model(model, is_training=is_training_env and _is_inside_learn(model))
            if is_training_env:
                model._last_obs = None  # The next `learn` resets, and so stores no transition from a stale state.
        return np.array([episode.score for episode in collect_greedy_episodes(model, envs, n_episodes, seed, step_cap)])


def get_step_cap(envs: EvalEnvs, max_episode_steps: int | None) -> int:
    """Check that ``envs`` can run complete episodes, and return the step at which to truncate an endless one."""
    if has_wrapper(envs.first, EpisodicLifeEnv):
        raise ValueError(
            f"The evaluation environment {envs.first} has EpisodicLifeEnv, which ends an episode at each lost life and "
            "ignores seeded resets. Build it with wrapper_kwargs={'terminal_on_life_loss': False}."
        )
    if max_episode_steps is not None:
        return check_integer("max_episode_steps", max_episode_steps)
    return max(ATARI_FRAME_LIMIT if has_attribute(envs.first, "ale") else DEFAULT_STEP_CAP, envs.get_time_limit() or 0)


def collect_greedy_episodes(
    model: PolicyPredictor, envs: EvalEnvs, episode_count: int, seed: int, step_cap: int
) -> list[Episode]:
    """Run the episodes of :func:`evaluate` on environments that are already built."""
    on_progress = make_progress_counter(episode_count)
    episodes: list[Episode] = []
    if isinstance(model, BaseAlgorithm) and envs.is_deterministic():
        # A noisy network is random even when it is greedy, and then advances a global generator.
        rng_states: set[int] = set()

        def record_rng_state(*_: object) -> None:
            rng_states.add(hash_rng_state(model.device))

        with fork_rng(seed, model.device):
            record_rng_state()
        episodes = envs.run_episodes(model, range(seed, seed + 1), step_cap, on_progress, on_step=record_rng_state)
        if len(rng_states) == 1:
            episodes *= episode_count
            on_progress(0, episode_count - 1)
    if remaining_count := episode_count - len(episodes):
        for seeds in envs.split_seeds(remaining_count, seed + len(episodes)):
            episodes += envs.run_episodes(model, seeds, step_cap, on_progress)
    if capped_count := sum(episode.end == "capped" for episode in episodes):
        warnings.warn(
            f"{capped_count} of {episode_count} evaluation episodes were capped at {step_cap:,} steps, so their "
            "returns are partial. Give the environment a time limit, or raise max_episode_steps.",
            stacklevel=3,
        )
    return episodes


@contextmanager
def track_progress(hook: ProgressHook) -> Iterator[None]:
    """Call ``hook(step_count, finished_episode_count, episode_count)`` after each evaluation step in the block.

    The counts are those of the current evaluation, whose last call has ``finished_episode_count == episode_count``.
    """
    with _progress_hook.set(hook):
        yield


def make_progress_counter(episode_count: int) -> Callable[[int, int], None]:
    """Return the ``on_progress`` of one evaluation, which passes its totals to the hook of :func:`track_progress`."""
    hook, total_step_count, total_finished_count = _progress_hook.get(), 0, 0

    def add_counts(step_count: int, finished_count: int) -> None:
        nonlocal total_step_count, total_finished_count
        total_step_count += step_count
        total_finished_count += finished_count
        if hook:
            hook(total_step_count, total_finished_count, episode_count)

    return add_counts


def _is_inside_learn(model: BaseAlgorithm) -> bool:
    """SB3 keeps no flag for this, and its step counts are the same after an early stop."""
    frames = (frame for frame, _line in traceback.walk_stack(None))
    return any(frame.f_code.co_name == "learn" and frame.f_locals.get("self") is model for frame in frames)
