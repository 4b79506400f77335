"""Read action masks from an environment."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.type_aliases import PolicyPredictor
from stable_baselines3.common.vec_env import VecEnv

from .inspection import get_parameters, has_attribute

METHOD, KEY = "action_masks", "action_mask"  # sb3-contrib's method, and Gymnasium's info key.
type Info = dict[str, Any]


def uses_masks(model: PolicyPredictor) -> bool:
    """Return whether ``predict`` takes masks. A ``LessonDQN`` takes them only if it trained with them."""
    return METHOD in get_parameters(model.predict) and bool(getattr(model, "masked", True))


def make_mask_reader(env: gym.Env) -> Callable[[Info], np.ndarray | None]:
    """Return a function from the latest ``info`` to the current state's mask, or to None if there is none."""
    method = env.get_wrapper_attr(METHOD) if env.has_wrapper_attr(METHOD) else None

    def read_mask(info: Info) -> np.ndarray | None:
        return _flatten_mask(method() if callable(method) else info.get(KEY))

    return read_mask


class VecMasks:
    """Read the masks of a ``VecEnv``'s current states: through ``env_method`` as MaskablePPO does, or from infos."""

    def __init__(self, env: VecEnv) -> None:
        self._env, self.has_method = env, has_attribute(env, METHOD)

    def read_raw(self, infos: Sequence[Info], dones: Sequence[bool] | np.ndarray) -> list[Any]:
        """Return the masks after a step with these results. Where an episode ended, that is the mask after reset."""
        if self.has_method:
            return self._env.env_method(METHOD)
        return [(self._env.unwrapped.reset_infos[i] if done else infos[i]).get(KEY) for i, done in enumerate(dones)]

    def read_flat(self, infos: Sequence[Info], dones: Sequence[bool] | np.ndarray) -> list[np.ndarray | None]:
        """Return :meth:`read_raw` as flat boolean arrays."""
        return [_flatten_mask(mask) for mask in self.read_raw(infos, dones)]


def stack_masks(masks: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """Return the masks as one batch, in which a state without a mask allows every action; None if all are None."""
    example = next((mask for mask in masks if mask is not None), None)
    return None if example is None else np.array([np.ones_like(example) if mask is None else mask for mask in masks])


def _flatten_mask(mask: Any) -> np.ndarray | None:
    """Copy a mask. For ``MultiDiscrete``, Gymnasium has one per dimension and sb3-contrib their concatenation."""
    if mask is None:
        return None
    return np.concatenate(mask).astype(bool) if isinstance(mask, tuple) and np.ndim(mask[0]) else np.array(mask, bool)
