"""Store transitions in the model's SB3 replay buffer, and read batches from it."""

from functools import cache
from operator import attrgetter, is_
from typing import Any, cast

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.random.mtrand import get_bit_generator, set_bit_generator
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from .compiled.jit import skip_type_check
from .compiled.transitions import (
    ObservationArrays,
    ReturnSettings,
    TransitionArrays,
    allocate_return_arrays,
    compute_n_step_returns,
)
from .frame_replay import FrameReplayBuffer
from .interfaces import Batch
from .observations import Observations, map_arrays

STOCK_BUFFERS = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)
_BUFFER_METHODS = "add", "sample", "_get_samples"
_compute_n_step_returns = skip_type_check(compute_n_step_returns)


@cache
def get_equal_weights(size: int) -> np.ndarray:
    """Return the importance weights of a uniform sample."""
    return np.ones(size, np.float32)


def _to_host(values: object) -> Any:
    return map_arrays(lambda array: array.cpu().numpy() if isinstance(array, th.Tensor) else array, values)


def to_numpy(batch: Batch) -> Batch:
    """Return ``batch`` with NumPy arrays in place of tensors."""
    if type(batch.actions) is np.ndarray and type(batch.observations) is not th.Tensor:
        return batch
    return Batch._make(map(_to_host, batch))


class RewardNormalizer:
    """Acts as ``normalizer`` for rewards only, in a buffer that stores observations as the agent saw them."""

    norm_obs = False

    def __init__(self, normalizer: VecNormalize) -> None:
        self.normalizer = normalizer

    def __getattr__(self, name: str) -> object:
        return getattr(self.normalizer, name)

    def normalize_obs(self, observations: Observations) -> Observations:
        return observations


class Replay:
    """Any replay buffer, used only through its ``add`` and ``sample``.

    :param normalizer: Normalises each batch with the statistics of that moment.
    """

    def __init__(self, buffer: ReplayBuffer, normalizer: VecNormalize | None) -> None:
        self.buffer, self.normalizer = buffer, normalizer

    def __len__(self) -> int:
        buffer = self.buffer
        return (buffer.buffer_size if buffer.full else buffer.pos) * buffer.n_envs

    @property
    def capacity(self) -> int:
        return self.buffer.buffer_size * self.buffer.n_envs

    def matches_buffer(self) -> bool:
        """Return whether the buffer still has the arrays and methods that this object was built for."""
        return True

    def add_step(
        self,
        observations: Observations,
        next_observations: Observations,
        actions: np.ndarray,
        rewards: np.ndarray,
        dones: np.ndarray,
        infos: list[dict],
    ) -> None:
        """Store one transition of every environment."""
        self.buffer.add(observations, next_observations, actions, rewards, dones, infos)  # type: ignore[arg-type]

    def truncate_episodes(self) -> None:
        """Mark the newest transitions as truncated, because their environments are about to be reset."""
        buffer = self.buffer
        if not len(self):
            return
        running = buffer.dones[buffer.pos - 1] == 0
        if buffer.optimize_memory_usage:  # their next observations will be overwritten, so they cannot bootstrap
            buffer.dones[buffer.pos - 1] = 1
        elif buffer.handle_timeout_termination or isinstance(self, IndexedReplay):
            buffer.dones[buffer.pos - 1, running] = buffer.timeouts[buffer.pos - 1, running] = 1

    def sample_batch(self, size: int, gamma: float, rng: np.random.Generator) -> Batch:
        """Let the buffer sample tensors from the model's generator. It does not report which were truncated."""
        global_generator = get_bit_generator()
        set_bit_generator(rng.bit_generator)
        try:
            data = self.buffer.sample(size, env=self.normalizer)
        finally:
            set_bit_generator(global_generator)
        discounts = (1 - data.dones) * (gamma if data.discounts is None else data.discounts)
        actions, rewards, discounts, terminated = (
            tensor.flatten().contiguous()
            for tensor in (data.actions.long(), data.rewards.float(), discounts.float(), data.dones.bool())
        )
        before, after = data.observations, data.next_observations
        states = [*before.values(), *after.values()] if isinstance(before, dict) else [before, after]
        if len(lengths := set(map(len, [actions, rewards, discounts, *states]))) > 1:  # the kernels rely on this
            raise ValueError(
                "The replay buffer's sample() must return one observation, action, reward and done per transition, "
                f"got arrays of lengths {sorted(lengths)}."
            )
        return Batch(before, actions, rewards, after, discounts, terminated, th.zeros_like(terminated))


class IndexedReplay(Replay):
    """A buffer whose transitions can be read by index, for n-step returns, priorities, masks and ``replay_indices``.

    Index 0 is the oldest transition. A slot is ``row * n_envs + environment``.

    :param masked: Store action masks too. They are the buffer's ``masks`` and ``next_masks``, and are saved with it.
    """

    _get_arrays: attrgetter  # the four arrays of `TransitionArrays`, and then those that describe the observations

    def __init__(self, buffer: ReplayBuffer, normalizer: VecNormalize | None, masked: bool) -> None:
        super().__init__(buffer, normalizer)
        buffer.actions = np.ascontiguousarray(buffer.actions, np.int64)  # the dtypes that the kernels take
        for name in "rewards", "dones", "timeouts":
            setattr(buffer, name, np.ascontiguousarray(getattr(buffer, name), np.float32))
        self._allocate_masks(masked)
        self._arrays, self._attribute_names = self._get_arrays(buffer), vars(buffer).keys()
        flat = [self._flatten_rows(array).reshape(self.capacity) for array in self._arrays[:4]]
        self.transitions = TransitionArrays._make([*flat, buffer.n_envs])
        self._masks = [self._flatten_rows(vars(buffer)[name]) for name in ("masks", "next_masks") if masked]

    def _flatten_rows(self, array: np.ndarray) -> np.ndarray:
        expected = self.buffer.buffer_size, self.buffer.n_envs
        if array.shape[:2] != expected or not array.flags.c_contiguous:
            raise ValueError(
                f"The replay buffer is corrupt: expected contiguous arrays of shape {expected}, got {array.shape[:2]}."
            )
        return array.reshape(self.capacity, *array.shape[2:])

    def _allocate_masks(self, masked: bool) -> None:
        attributes, space = vars(self.buffer), self.buffer.action_space
        assert isinstance(space, spaces.Discrete)
        for name in "masks", "next_masks":
            if not masked:
                attributes.pop(name, None)
            elif name not in attributes and len(self):
                raise ValueError("masked=True cannot use this replay buffer, which was filled without action masks.")
            elif name not in attributes:
                attributes[name] = np.zeros((self.buffer.buffer_size, self.buffer.n_envs, int(space.n)), bool)

    def matches_buffer(self) -> bool:
        has_same_arrays = all(map(is_, self._get_arrays(self.buffer), self._arrays))  # noqa: B912
        return has_same_arrays and self._attribute_names.isdisjoint(_BUFFER_METHODS)

    @property
    def oldest_slot(self) -> int:
        return self.buffer.pos * self.buffer.n_envs if self.buffer.full else 0

    def add_masks(self, masks: np.ndarray, next_masks: np.ndarray) -> None:
        """Store the newest step's masks. A last state with no legal action counts as terminal."""
        row, arrays = self.buffer.pos - 1, vars(self.buffer)
        has_no_action = next_masks.sum(axis=1) == 0
        arrays["masks"][row], arrays["next_masks"][row] = masks, next_masks | has_no_action[:, None]
        self.buffer.timeouts[row, has_no_action] = 0

    def drop_last_transition(self, env_index: int) -> bool:
        """Overwrite an environment's newest transition with the previous one, which then truncates the episode.

        :return: False if the episode had no earlier transition.
        """
        buffer = self.buffer
        newest, previous = (buffer.pos - 1, env_index), (buffer.pos - 2, env_index)
        if len(self) < 2 * buffer.n_envs or buffer.dones[previous]:
            return False
        buffer.dones[previous] = buffer.timeouts[previous] = 1
        for arrays in *self._arrays, *(masks.reshape(*buffer.dones.shape, -1) for masks in self._masks):
            map_arrays(lambda array: array.__setitem__(newest, array[previous]), arrays)
        return True

    def get_batch(self, indices: np.ndarray, n_steps: int, gamma: float) -> Batch:
        """Return the transitions at ``indices``, each extended to up to ``n_steps`` steps."""
        normalizer, scale, clip = self.normalizer, 1.0, np.inf
        if normalizer is not None and normalizer.norm_reward:
            scale, clip = float(normalizer.ret_rms.var + normalizer.epsilon) ** -0.5, normalizer.clip_reward
        indices = np.ascontiguousarray(indices, np.int64).ravel()
        settings = self.oldest_slot, len(self), n_steps, gamma, scale, clip
        integers, floats, flags = allocate_return_arrays(len(indices))
        _compute_n_step_returns(integers, floats, flags, indices, self.transitions, ReturnSettings._make(settings))
        first_slots, last_slots = integers[0], integers[1]
        before, after = self._get_observations(first_slots, last_slots)
        if normalizer is not None and normalizer.norm_obs:
            before, after = (normalizer.normalize_obs(_to_host(part)) for part in (before, after))
        masks = (self._masks[1].take(last_slots, 0), self._masks[0].take(first_slots, 0)) if self._masks else ()
        return Batch(before, integers[2], floats[0], after, floats[1], flags[0], flags[1], *masks)

    def _get_observations(self, first_slots: np.ndarray, last_slots: np.ndarray) -> tuple[Observations, Observations]:
        raise NotImplementedError


class FrameReplay(IndexedReplay):
    """A :class:`.frame_replay.FrameReplayBuffer`. Its batches' observations are on the device of its frames."""

    buffer: FrameReplayBuffer
    _get_arrays = attrgetter("actions", "rewards", "dones", "timeouts", "frame_indices", "next_frame_indices")

    def _get_observations(self, first_slots: np.ndarray, last_slots: np.ndarray) -> tuple[Observations, Observations]:
        return self.buffer.get_observations(first_slots, last_slots)  # type: ignore[return-value]


class ArrayReplay(IndexedReplay):
    """One of SB3's own buffers, which is written and read through its arrays.

    :ivar observation_rows: For the fused kernels, if the observations are float32 arrays.
    """

    _get_arrays = attrgetter("actions", "rewards", "dones", "timeouts", "observations", "next_observations")

    def __init__(self, buffer: ReplayBuffer, normalizer: VecNormalize | None, masked: bool) -> None:
        super().__init__(buffer, normalizer, masked)
        self._observations, self._next_observations = (
            map_arrays(self._reshape_to_space, arrays, buffer.observation_space) for arrays in self._arrays[4:]
        )
        self._cells = [array.data for array in self.transitions[:4]]  # a memoryview takes single numbers faster

        self.observation_rows = None
        shape = (*buffer.dones.shape, *(buffer.observation_space.shape or ()))
        if all(isinstance(a, np.ndarray) and (a.dtype, a.shape) == (np.float32, shape) for a in self._arrays[4:]):
            rows = [array.reshape(self.capacity, -1) for array in self._arrays[4:]]
            next_masks = self._masks[1] if masked else np.ones((0, 0), bool)
            self.observation_rows = ObservationArrays._make([*rows, next_masks])

    def _reshape_to_space(self, array: np.ndarray, space: spaces.Space) -> np.ndarray:
        """SB3 stores a discrete observation as a vector of one number."""
        return self._flatten_rows(array).reshape(self.capacity, *space.shape or ())

    def add_step(
        self,
        observations: Observations,
        next_observations: Observations,
        actions: np.ndarray,
        rewards: np.ndarray,
        dones: np.ndarray,
        infos: list[dict],
    ) -> None:
        buffer = self.buffer
        slot = buffer.pos * buffer.n_envs
        slots = slice(slot, slot + buffer.n_envs)
        if isinstance(observations, dict):
            for key, part in observations.items():
                self._observations[key][slots], self._next_observations[key][slots] = part, next_observations[key]
        else:
            self._observations[slots], self._next_observations[slots] = observations, next_observations
        stored_actions, stored_rewards, stored_dones, timeouts = self._cells
        for action, reward, done, info in zip(actions.tolist(), rewards.tolist(), dones.tolist(), infos):  # noqa: B905
            stored_actions[slot], stored_rewards[slot], stored_dones[slot] = action, reward, done
            timeouts[slot] = 1 if done and buffer.handle_timeout_termination and info.get("TimeLimit.truncated") else 0
            slot += 1
        self.advance_position()

    def advance_position(self) -> None:
        """Move past the row that has just been written."""
        buffer = self.buffer
        buffer.pos += 1
        if buffer.pos == buffer.buffer_size:
            buffer.pos, buffer.full = 0, True

    def _get_observations(self, first_slots: np.ndarray, last_slots: np.ndarray) -> tuple[Observations, Observations]:
        before, after = self._observations, self._next_observations
        if isinstance(before, dict):
            return (
                {key: array.take(first_slots, 0) for key, array in before.items()},
                {key: array.take(last_slots, 0) for key, array in after.items()},
            )
        return before.take(first_slots, 0), after.take(last_slots, 0)


def can_index(buffer: ReplayBuffer) -> bool:
    """Return whether reading ``buffer`` through its arrays bypasses none of the user's code."""
    is_known = type(buffer) in (*STOCK_BUFFERS, FrameReplayBuffer)
    return is_known and not buffer.optimize_memory_usage and vars(buffer).keys().isdisjoint(_BUFFER_METHODS)


def build_replay(buffer: ReplayBuffer, normalizer: VecNormalize | None, env: VecEnv | None, masked: bool) -> Replay:
    """Return the most direct access to ``buffer``."""
    if normalizer and env and not (normalizer.norm_obs and normalizer.observation_space == env.observation_space):
        # A wrapper above it may reshape observations, as VecFrameStack does, so its raw ones cannot be stored.
        normalizer = cast(VecNormalize, RewardNormalizer(normalizer))
    if not can_index(buffer):
        return Replay(buffer, normalizer)
    return (FrameReplay if isinstance(buffer, FrameReplayBuffer) else ArrayReplay)(buffer, normalizer, masked)
