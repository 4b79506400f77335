"""Run one episode in each of several environments, with one call of the policy per step."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import unwrap_wrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from .episodes import is_monitored_episode_running
from .inspection import has_attribute, has_wrapper
from .masks import VecMasks, make_mask_reader, stack_masks

SEED_MODULUS = 2**32  # Many environments pass their seed to NumPy's legacy generator, which takes 32 bits.
type Observations = np.ndarray | dict[str, np.ndarray]
type SelectActions = Callable[[Any, np.ndarray | None], np.ndarray]  # From observations and masks to actions.


@dataclass
class Episode:
    """One evaluation episode.

    :param rewards: The reward of each step, as the outermost wrapper gave it.
    :param end: What ended it. ``"capped"`` is the evaluation's step limit, and not the environment's.
    :param success: ``is_success`` from its last ``info``, if present.
    :param monitor_return: The return that a ``Monitor`` recorded, if that is not the sum of ``rewards``.
    """

    rewards: list[float] = field(default_factory=list)
    end: Literal["terminated", "truncated", "capped"] = "capped"
    success: bool | None = None
    monitor_return: float | None = None

    @property
    def score(self) -> float:
        """The undiscounted return. As in SB3, a ``Monitor`` decides it."""
        return sum(self.rewards) if self.monitor_return is None else self.monitor_return

    def record_end(self, terminated: bool, info: dict[str, Any]) -> None:
        self.end = "terminated" if terminated else "truncated"
        self.success = None if info.get("is_success") is None else bool(info["is_success"])
        if isinstance(record := info.get("episode"), dict) and "r" in record:
            self.set_monitor_return(float(record["r"]))

    def set_monitor_return(self, value: float) -> None:
        # Monitor rounds to 6 decimals and VecMonitor sums in float32, so an equal sum of `rewards` is more exact.
        tolerance = 1e-6 + 1e-5 * sum(map(abs, self.rewards))
        self.monitor_return = None if math.isclose(value, sum(self.rewards), abs_tol=tolerance) else value


def step_envs(
    envs: Sequence[gym.Env], episodes: list[Episode], select: SelectActions, seed: int, max_steps: int, masked: bool
) -> Iterator[int]:
    """Fill ``episodes[i]`` from ``envs[i]`` and ``seed + i``. After each step, yield how many episodes are running.

    A ``DummyVecEnv`` would cost more per step than CartPole itself does.
    """
    space = envs[0].observation_space
    starts = [env.reset(seed=(seed + i) % SEED_MODULUS) for i, env in enumerate(envs)]
    observations = [observation for observation, _info in starts]
    readers = [make_mask_reader(env) for env in envs] if masked else []
    masks = [read(info) for read, (_observation, info) in zip(readers, starts, strict=False)]
    running = [(i, env.step, episodes[i].rewards.append) for i, env in enumerate(envs)]
    for _ in range(max_steps):
        # A finished episode keeps its last row, so that row i is episode i throughout.
        actions = select(_stack_observations(observations, space), stack_masks(masks) if masked else None)
        any_ended = False
        for i, step, append_reward in running:
            observation, reward, terminated, truncated, info = step(actions[i])
            append_reward(float(reward))
            if terminated or truncated:
                episodes[i].record_end(terminated, info)
                any_ended = True
            else:
                observations[i] = observation
                if masked:
                    masks[i] = readers[i](info)
        if any_ended:
            running = [entry for entry in running if episodes[entry[0]].end == "capped"]
        yield len(running)
        if not running:
            break
    for env, episode in zip(envs, episodes, strict=True):
        # A Monitor writes no record if the step limit, or a wrapper outside it, ends the episode.
        if isinstance(monitor := unwrap_wrapper(env, Monitor), Monitor) and not monitor.needs_reset:
            episode.set_monitor_return(sum(monitor.rewards))


def step_vec_env(
    env: VecEnv,
    episodes: list[Episode],
    select: SelectActions,
    seed: int,
    max_steps: int,
    masked: bool,
    stop_at_life_loss: bool,
) -> Iterator[int]:
    """Do as :func:`step_envs` with the first episode of each of the first ``len(episodes)`` sub-environments.

    :param stop_at_life_loss: End an episode at any ``done``, even if its ``Monitor``'s episode continues.
    """
    with suppress(NotImplementedError):
        env.seed(seed % SEED_MODULUS)
    if seed % SEED_MODULUS + env.num_envs > SEED_MODULUS:
        env.unwrapped._seeds = [(seed + i) % SEED_MODULUS for i in range(env.num_envs)]
    observations, dones = env.reset(), np.ones(env.num_envs, bool)
    infos: list[dict[str, Any]] = []
    masks = VecMasks(env) if masked else None
    running = list(range(len(episodes)))
    for _ in range(max_steps):
        actions = select(observations, stack_masks(masks.read_flat(infos, dones)) if masks else None)
        observations, rewards, dones, infos = env.step(actions)
        for i in running:
            episodes[i].rewards.append(float(rewards[i]))
            if dones[i] and (stop_at_life_loss or "episode" in infos[i] or not is_monitored_episode_running(env, i)):
                episodes[i].record_end(not infos[i].get("TimeLimit.truncated"), infos[i])
        running = [i for i in running if episodes[i].end == "capped"]
        yield len(running)
        if not running:
            return
    if has_wrapper(env, Monitor) and has_attribute(env, "rewards"):
        for i in running:
            episodes[i].set_monitor_return(sum(env.get_attr("rewards", i)[0]))


def concatenate_batches(batches: Sequence[Any]) -> Observations:
    """Concatenate batches that are arrays, or dicts of arrays."""
    if isinstance(batches[0], dict):
        return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
    return np.concatenate(batches)


def copy_rows(batch: Any, index: slice | np.ndarray) -> Observations:
    """Copy rows of a batch that is an array, or a dict of arrays."""
    if isinstance(batch, dict):
        return {key: part[index].copy() for key, part in batch.items()}
    return batch[index].copy()


def _stack_observations(observations: list[Any], space: spaces.Space) -> Observations:
    if space.dtype is None and isinstance(space, spaces.Dict):
        return {key: np.array([row[key] for row in observations], part.dtype) for key, part in space.spaces.items()}
    return np.array(observations, space.dtype)
