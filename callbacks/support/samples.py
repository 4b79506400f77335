"""Keep samples of the training data: transitions from the replay buffer, and recently visited states."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import PolicyPredictor
from stable_baselines3.common.vec_env import VecEnv

from .critics import is_recurrent, stack_lstm_states
from .masks import METHOD, VecMasks, stack_masks, uses_masks
from .rollouts import Observations, concatenate_batches, copy_rows

ENV_AXIS = 3  # Of a recurrent policy's stacked LSTM states.


class Transitions(NamedTuple):
    """One-step transitions as the buffer stores them, before any ``VecNormalize``."""

    observations: Observations
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: Observations
    terminated: np.ndarray
    next_masks: np.ndarray


def read_transitions(buffer: ReplayBuffer, ages: np.ndarray) -> Transitions:
    """Copy transitions by their age, which is 0 for the one stored last."""
    positions, env_indices = (buffer.pos - 1 - ages // buffer.n_envs) % buffer.buffer_size, ages % buffer.n_envs

    def gather_rows(array: np.ndarray, offset: int = 0) -> np.ndarray:
        rows = array[(positions + offset) % buffer.buffer_size, env_indices]
        return rows.numpy(force=True) if isinstance(rows, torch.Tensor) else rows  # A buffer may be on a GPU.

    def gather_observations(stored: Any, offset: int = 0) -> Any:
        # The buffer adds an axis to a discrete observation. Recursion would create a cycle that keeps the buffer alive.
        space: Any = buffer.observation_space
        if isinstance(stored, dict):
            return {key: gather_rows(part).reshape(len(ages), *space[key].shape) for key, part in stored.items()}
        return gather_rows(stored, offset).reshape(len(ages), *space.shape)

    masks, shares_memory = getattr(buffer, "next_masks", None), buffer.optimize_memory_usage
    return Transitions(
        gather_observations(buffer.observations),
        gather_rows(buffer.actions).ravel(),
        gather_rows(buffer.rewards),
        gather_observations(buffer.observations, 1) if shares_memory else gather_observations(buffer.next_observations),
        (gather_rows(buffer.dones) > 0) & (gather_rows(buffer.timeouts) == 0),
        np.ones((len(ages), 1), bool) if masks is None else gather_rows(masks).astype(bool),
    )


def concatenate_transitions(batches: list[Transitions]) -> Transitions:
    return Transitions._make(map(concatenate_batches, zip(*batches, strict=True)))


def count_transitions(buffer: ReplayBuffer) -> int:
    """Count the readable transitions. With ``optimize_memory_usage``, SB3 overwrites the oldest one's observation."""
    return (buffer.size() - (buffer.full and buffer.optimize_memory_usage)) * buffer.n_envs


class ReservoirSample:
    """A uniform sample of all the transitions added so far: each gets a random key, and the lowest keys are kept."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.transitions: Transitions | None = None
        self._keys = np.empty(0)
        self._rng = np.random.default_rng(0)

    def add(self, buffer: ReplayBuffer, new_count: int) -> None:
        """Add the ``new_count`` newest transitions of ``buffer``."""
        keys = np.append(self._keys, self._rng.random(new_count))
        kept = np.sort(np.argsort(keys)[: self.size])
        old, new = kept[kept < len(self._keys)], kept[kept >= len(self._keys)]
        batches = [read_transitions(buffer, new - len(self._keys))]
        if self.transitions is not None:
            batches.insert(0, Transitions._make(copy_rows(field, old) for field in self.transitions))
        self.transitions = concatenate_transitions(batches)
        self._keys = keys[kept]


class States(NamedTuple):
    """Observations as the model received them, with their action masks and a recurrent policy's LSTM states."""

    observations: Observations
    masks: np.ndarray | None
    hidden_states: torch.Tensor | None

    def predict_actions(self, model: PolicyPredictor) -> np.ndarray:
        extras: dict[str, Any] = {} if self.masks is None else {METHOD: self.masks}
        if self.hidden_states is not None:
            extras["state"] = tuple(self.hidden_states[0].cpu().numpy())
        return model.predict(self.observations, deterministic=True, **extras)[0]


class RecentStates:
    """The latest ``size`` states that were added."""

    def __init__(self, model: BaseAlgorithm, size: int) -> None:
        self._masked, self._recurrent = uses_masks(model), is_recurrent(model)
        self._states: deque[tuple[Observations, Any, Any]] = deque(maxlen=size)

    def attach_env(self, env: VecEnv) -> None:
        """Call this with the training environment when training starts."""
        self._masks = VecMasks(env) if self._masked else None

    def add(self, locals_: dict[str, Any], index: int) -> None:
        """Store the state that environment ``index`` has just reached, from a callback's ``locals``."""
        mask = self._masks.read_flat(locals_["infos"], locals_["dones"])[index] if self._masks else None
        hidden_states = None
        if self._recurrent:
            hidden_states = stack_lstm_states(locals_["lstm_states"]).narrow(ENV_AXIS, index, 1)
            if locals_["dones"][index]:
                hidden_states = torch.zeros_like(hidden_states)
        self._states.append((copy_rows(locals_["new_obs"], slice(index, index + 1)), mask, hidden_states))

    def get_batch(self) -> States | None:
        """Return the states as one batch; None if there are none yet."""
        if not self._states:
            return None
        observations, masks, hidden_states = zip(*self._states, strict=True)
        stacked = torch.cat(hidden_states, ENV_AXIS) if self._recurrent else None
        return States(concatenate_batches(observations), stack_masks(masks), stacked)
