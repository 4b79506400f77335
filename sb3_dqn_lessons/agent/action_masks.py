"""Read which actions are legal, from an environment's ``action_masks()`` or else its ``info["action_mask"]``."""

import numpy as np
from numpy.typing import ArrayLike
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from ..callbacks.support.inspection import iter_layers
from ..callbacks.support.masks import KEY, VecMasks

FINAL_MASK = "terminal_action_mask"  # In the last info of an episode: the mask of the state before the reset.


def validate_masks(masks: ArrayLike, n_rows: int, n_actions: int, may_be_empty: bool = False) -> np.ndarray:
    """Return ``masks`` as a row of booleans per observation, or raise an error that says what is wrong with them."""
    array = np.asarray(masks)
    if array.size != n_rows * n_actions or array.shape[-1:] not in ((n_actions,), (array.size,)):
        raise ValueError(
            f"An action mask needs one entry for each of the {n_actions} actions, so {n_rows} of them make the shape "
            f"({n_rows}, {n_actions}), and not {array.shape}."
        )
    legal = array.astype(bool).reshape(n_rows, n_actions)
    if array.dtype != bool and (legal != array.reshape(legal.shape)).any():
        raise ValueError(f"An action mask holds True or 1 for a legal action and False or 0 otherwise, not {array}.")
    if not may_be_empty and not all(map(any, legal.tolist())):
        raise ValueError(
            "An action mask allows no action, although the episode has not ended. Make the environment terminate in "
            "such a state, or give it an action that passes."
        )
    return legal


def apply_masks(q: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
    """Return ``q`` with minus infinity for each illegal action."""
    return q if masks is None else np.where(masks, q, np.float32(-np.inf))


class MaskTracker:
    """Tracks the masks of a ``VecEnv``.

    :ivar current: Those of the environments' current states; ``None`` until the first reset.
    :ivar lost_indices: The environments whose last reset hid the mask of a truncated episode's last state.
    """

    def __init__(self, env: VecEnv) -> None:
        self._env, self._n_actions = env, int(env.action_space.n)  # type: ignore[attr-defined]
        self._source = VecMasks(env)
        # A VecEnv wrapper that answers `env_method` may compute other masks than the environments inside it.
        wrappers = [layer for layer in iter_layers(env) if isinstance(layer, VecEnvWrapper)]
        is_forwarded = all(type(wrapper).env_method is VecEnvWrapper.env_method for wrapper in wrappers)
        self.reads_inner_method = self._source.has_method and is_forwarded
        self.current: np.ndarray | None = None
        self.lost_indices: list[int] = []

    def read_masks(self, infos: list[dict], dones: list[bool]) -> np.ndarray:
        """Read the masks of the current states, given the results of the step that led to them."""
        masks = self._source.read_raw(infos, dones)
        if any(mask is None for mask in masks):
            raise ValueError(
                f"masked=True needs an environment with an action_masks() method, or with info[{KEY!r}] from "
                "both reset() and step()."
            )
        self.current = validate_masks(masks, len(dones), self._n_actions)
        return self.current

    def read_step_masks(self, dones: list[bool], infos: list[dict]) -> np.ndarray:
        """Return the masks of the states that a step led to."""
        if True not in dones:
            return self.read_masks(infos, dones)
        reset_infos = self._env.unwrapped.reset_infos
        next_masks, self.lost_indices = self.read_masks(infos, dones).copy(), []
        for i in np.flatnonzero(dones).tolist():
            final = infos[i].get(FINAL_MASK, infos[i].get(KEY))
            if not infos[i].get("TimeLimit.truncated"):
                next_masks[i] = True  # nothing is bootstrapped here, and 0 times minus infinity would be NaN
            elif final is None or final is reset_infos[i].get(KEY):  # one array, which the reset has overwritten
                self.lost_indices.append(i)
            else:
                next_masks[i] = validate_masks(final, 1, self._n_actions, may_be_empty=True)
        return next_masks
