"""Track training episodes from inside a callback."""

import math
from typing import Any, NamedTuple

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from .inspection import has_attribute, has_wrapper


class EpisodeSummary(NamedTuple):
    """A finished episode's undiscounted return, before any normalization, and its step count."""

    reward: float
    length: int


class EpisodeTracker:
    """Convert a callback's ``locals`` into finished episodes, for any algorithm and number of environments.

    A ``Monitor``'s records are used where there are any. Otherwise the rewards are summed here.
    """

    def __init__(self) -> None:
        self._timesteps = -1
        self._observations: tuple[Any, Any] = (None, None)

    def start(self, model: BaseAlgorithm) -> None:
        """Call this in ``_on_training_start``."""
        self._model = model
        self._normalizer = model.get_vec_normalize_env()
        is_contiguous = model.num_timesteps == self._timesteps
        # A reset creates a new observation array. SB3 keeps the previous one if a callback stopped training.
        if is_contiguous and any(model._last_obs is observation for observation in self._observations):
            return
        starts = [is_contiguous or model.num_timesteps == 0] * model.n_envs
        if isinstance(model, OnPolicyAlgorithm) and model._last_episode_starts is not None:
            starts = model._last_episode_starts.tolist()
        # An episode whose start was not observed has an unknown length, and is omitted.
        self._lengths = [0 if start else -math.inf for start in starts]
        self._returns = [0.0] * model.n_envs

    def step(self, locals_: dict[str, Any]) -> list[EpisodeSummary]:
        """Call this in every ``_on_step``, with ``self.locals``. Return the episodes that ended at this step."""
        model, returns, lengths = self._model, self._returns, self._lengths
        self._timesteps, self._observations = model.num_timesteps, (model._last_obs, locals_["new_obs"])
        rewards = locals_["rewards"] if self._normalizer is None else self._normalizer.old_reward
        for i, reward in enumerate(rewards.tolist()):
            returns[i] += reward
            lengths[i] += 1
        dones = locals_["dones"].tolist()
        if True not in dones:
            return []
        finished = []
        for i in (i for i, done in enumerate(dones) if done):
            if record := locals_["infos"][i].get("episode"):
                finished.append(EpisodeSummary(float(record["r"]), int(record["l"])))
            elif model.env is not None and is_monitored_episode_running(model.env, i):
                continue
            elif lengths[i] > 0:
                finished.append(EpisodeSummary(returns[i], int(lengths[i])))
            returns[i], lengths[i] = 0.0, 0
        return finished


def is_monitored_episode_running(env: VecEnv, index: int) -> bool:
    """After a ``done`` with no episode record, return whether the ``Monitor``'s episode continues, as in Atari.

    The other cause of such a ``done`` is a wrapper outside the ``Monitor``, whose reset has cleared its rewards.
    """
    if not has_wrapper(env, Monitor, index):
        return False
    return not has_attribute(env, "rewards") or bool(env.get_attr("rewards", index)[0])
