"""Read transitions from the flat arrays of SB3's replay buffer. A slot is ``row * n_envs + environment``."""

from typing import NamedTuple

import numpy as np

from .jit import Indices, Masks, Matrix, Table, Vector, compiled


class TransitionArrays(NamedTuple):
    """The buffer's arrays, of one length, with an entry per slot."""

    actions: Indices
    rewards: Vector
    dones: Vector
    timeouts: Vector
    n_envs: int


class ObservationArrays(NamedTuple):
    """The buffer's observations, with a row per slot. Without masks, ``next_masks`` has no columns."""

    observations: Matrix
    next_observations: Matrix
    next_masks: Masks


class ReturnSettings(NamedTuple):
    """Which slots are filled, and how to sum their rewards. The last two fields are ``VecNormalize``'s."""

    oldest: int
    n_stored: int
    n_steps: int
    gamma: float
    reward_scale: float
    reward_clip: float


def allocate_return_arrays(size: int) -> tuple[Table, Matrix, Masks]:
    """Return the arrays that :func:`compute_n_step_returns` fills for ``size`` transitions."""
    return np.empty((3, size), np.int64), np.empty((2, size), np.float32), np.empty((2, size), bool)


@compiled
def compute_n_step_returns(
    integers: Table, floats: Matrix, flags: Masks, indices: Indices, stored: TransitionArrays, settings: ReturnSettings
) -> None:
    """Sum each transition's rewards for up to ``n_steps``, but never past an episode's end or the newest step.

    :param integers: Receives rows of the first slots, the last slots and the actions.
    :param floats: Receives rows of the summed rewards and the discounts.
    :param flags: Receives rows of which terminated and which were truncated.
    :param indices: Counted from the oldest stored transition.
    """
    n, capacity, n_envs, clip = len(indices), len(stored.rewards), stored.n_envs, settings.reward_clip
    if not (0 <= settings.oldest < capacity and settings.n_stored <= capacity and n_envs > 0 and settings.n_steps > 0):
        raise ValueError("The replay buffer's position lies outside it. The buffer is corrupt; load another.")
    first_slots, last_slots, actions = integers[0], integers[1], integers[2]
    returns, discounts, terminated, truncated = floats[0], floats[1], flags[0], flags[1]
    for i in range(n):
        if not 0 <= indices[i] < settings.n_stored:
            raise ValueError("An index lies outside the stored transitions.")
        slot, total, discount = 0, 0.0, 1.0
        for step in range(settings.n_steps):
            index = indices[i] + step * n_envs
            slot = settings.oldest + index - (capacity if settings.oldest + index >= capacity else 0)
            if step == 0:
                first_slots[i], actions[i] = slot, stored.actions[slot]
            total += discount * min(max(stored.rewards[slot] * settings.reward_scale, -clip), clip)
            discount *= settings.gamma
            if stored.dones[slot] or index + n_envs >= settings.n_stored:
                break
        # A time limit ends the episode, but the future still counts.
        truncated[i] = stored.timeouts[slot] != 0
        terminated[i] = stored.dones[slot] != 0 and not truncated[i]
        last_slots[i], returns[i], discounts[i] = slot, total, 0.0 if terminated[i] else discount
