"""Handle an observation the same way whether it is one array or a dict of them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.dqn.policies import DQNPolicy

# An array with a row per environment or transition, or a dict of such arrays.
type Observations = np.ndarray | dict[str, np.ndarray]
# What users pass: one observation or several, as arrays, lists or numbers.
type ObservationsLike = ArrayLike | dict[str, ArrayLike] | Observations


def map_arrays(function: Callable[..., object], first: object, *others: Any) -> Any:
    """Apply ``function`` to the arrays, or key by key to dicts of arrays."""
    if isinstance(first, dict):
        return {key: function(value, *(other[key] for other in others)) for key, value in first.items()}
    return function(first, *others)


def is_finite(values: Observations) -> bool:
    """Return whether ``values`` is free of NaN and infinity."""
    if isinstance(values, dict):
        return all(map(is_finite, values.values()))
    if values.dtype.kind != "f":
        return True
    if values.size <= 8:  # quicker in Python
        return all(map(math.isfinite, values.ravel().tolist()))
    return 0 not in np.isfinite(values).tobytes()  # a fifth of the time that .all() takes on a small array


class SpaceInfo:
    """What the agent reads of its spaces at every step. SB3 assumes that discrete values count from 0."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Discrete) -> None:
        self.first_action, self.n_actions = int(action_space.start), int(action_space.n)
        self.is_discrete = isinstance(observation_space, spaces.Discrete)
        parts = dict(observation_space.spaces) if isinstance(observation_space, spaces.Dict) else observation_space
        self._starts = map_arrays(lambda part: getattr(part, "start", 0), parts)
        self.has_starts = any(map(np.any, self._starts.values() if isinstance(parts, dict) else [self._starts]))
        self._plain_shape = None if is_image_space(observation_space) else observation_space.shape

    def subtract_starts(self, observations: Observations) -> Observations:
        """Return ``observations`` with their discrete values counted from 0."""
        return map_arrays(np.subtract, observations, self._starts) if self.has_starts else observations

    def to_batch(self, observation: ObservationsLike, policy: DQNPolicy) -> tuple[Observations, bool]:
        """Return a row per observation, and whether ``observation`` was already a batch."""
        if type(observation) is np.ndarray and observation.shape == self._plain_shape:
            return observation[None], False
        if type(observation) is np.ndarray and observation.shape[1:] == self._plain_shape:
            return observation, True
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            raise ValueError("This is what reset() returns, (observation, info). Pass the observation alone.")
        tensors, is_batch = policy.obs_to_tensor(observation)  # type: ignore[arg-type]
        return map_arrays(lambda tensor: tensor.cpu().numpy(), tensors), is_batch
