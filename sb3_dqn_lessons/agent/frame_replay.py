"""FrameReplayBuffer: a replay buffer that stores each frame of a stacked observation once."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize, unwrap_vec_wrapper

type Array = np.ndarray | th.Tensor

ZERO_FRAME = 0  # The index of the frame that pads a stack at the start of an episode.
# An episode has one frame more than it has transitions, so this suffices for episodes of 25 steps or more.
FRAMES_PER_TRANSITION = 1.05
GROWTH_FACTOR = 1.25
PICKLE_CHUNK_BYTES = 2**27
MAX_DEVICE_MEMORY_FRACTION = 0.8  # Of the free memory. The remainder is for the network and its batches.


def find_stack_size(env: VecEnv) -> int | None:
    """Return the number of frames in an observation of ``env``, or ``None`` unless it is a stack of images."""
    space = env.observation_space
    if not isinstance(space, spaces.Box) or len(space.shape) < 3:
        return None
    if isinstance(wrapper := unwrap_vec_wrapper(env, VecFrameStack), VecFrameStack):
        size = wrapper.stacked_obs.n_stack
    else:  # the attribute of AtariVecEnv and of Gymnasium's FrameStackObservation
        size = env.get_attr("stack_size", 0)[0] if env.has_attr("stack_size") else 1
    return size if size > 1 and space.shape[0] % size == 0 else None


class FramePool:
    """An array of frames, whose entries are reused once no stored transition refers to them.

    :param capacity: The initial number of entries. The array grows if more are needed.
    """

    def __init__(self, capacity: int, frame_size: int, dtype: np.dtype, device: th.device) -> None:
        self.capacity, self.frame_size, self.dtype, self.device = capacity, frame_size, dtype, device
        self.last_use = np.zeros(1, np.int64)  # For each entry in use so far, the last step that referred to it.
        self._free_indices = np.zeros(0, np.int64)
        self._pending_chunks: list[Array] = []  # What `frames` starts with when it is next allocated.

    @cached_property
    def frames(self) -> Array:
        """The array, allocated on first use: on a CUDA ``device`` if it fits, and otherwise on the host."""
        shape = (self.capacity, self.frame_size)
        available = th.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else 0
        if math.prod(shape) * self.dtype.itemsize < MAX_DEVICE_MEMORY_FRACTION * available:
            frames: Array = th.zeros(shape, dtype=th.from_numpy(np.zeros(0, self.dtype)).dtype, device=self.device)
        else:
            frames = np.zeros(shape, self.dtype)
        start = 0
        while self._pending_chunks:  # The host commits memory as it is written, while each chunk releases its own.
            chunk = th.as_tensor(self._pending_chunks.pop(0))
            th.as_tensor(frames)[start : start + len(chunk)] = chunk
            start += len(chunk)
        return frames

    def store(self, frames: np.ndarray, step: int, oldest_step: int) -> np.ndarray:
        """Store ``frames`` in entries last used before ``oldest_step`` or in new ones, and return their indices."""
        count = len(frames)
        if len(self._free_indices) < count:
            self._find_free_indices(count + self.capacity // 200, oldest_step)  # with a surplus, so that scans are rare
        indices, self._free_indices = self._free_indices[:count], self._free_indices[count:]
        self.last_use[indices] = step
        self.frames[self._to_device(indices)] = self._to_device(frames)  # type: ignore[assignment]
        return indices

    def _find_free_indices(self, count: int, oldest_step: int) -> None:
        expired = 1 + np.flatnonzero(self.last_use[1:] < oldest_step)
        used_count = len(self.last_use)
        new_indices = np.arange(used_count, used_count + count - len(expired))
        if used_count + len(new_indices) > self.capacity:
            self._pending_chunks = [self.frames[:used_count]]
            self.capacity = math.ceil(GROWTH_FACTOR * (used_count + len(new_indices)))
            del self.frames
        self.last_use = np.concatenate([self.last_use, np.full(len(new_indices), -1)])
        self._free_indices = np.concatenate([expired, new_indices])

    def _to_device(self, array: np.ndarray) -> Array:
        """Return ``array`` on the device of the frames. A copy from pinned memory does not synchronise."""
        if isinstance(self.frames, np.ndarray):
            return array
        return th.from_numpy(array.copy()).pin_memory().to(self.frames.device, non_blocking=True)

    def gather(self, indices: np.ndarray) -> Array:
        """Return the frames at ``indices``."""
        return self.frames[self._to_device(indices)]

    def get_checkpoint_arrays(self) -> dict[str, Array]:
        """Return views of the entries in use."""
        return {"last_use": self.last_use, "frames": self.frames[: len(self.last_use)]}

    def load_checkpoint_arrays(self, read: Callable[..., Any]) -> None:
        """Fill an unused pool. ``read(name)`` returns a stored array, and ``read(name, out)`` copies it to ``out``."""
        self.last_use = read("last_use")
        self.capacity = max(self.capacity, len(self.last_use))
        read("frames", self.frames)

    def __getstate__(self) -> dict[str, Any]:
        frames = th.as_tensor(self.frames[: len(self.last_use)]).numpy(force=True)
        chunks = np.array_split(frames, 1 + frames.nbytes // PICKLE_CHUNK_BYTES)
        return {name: value for name, value in vars(self).items() if name != "frames"} | {"_pending_chunks": chunks}


@dataclass(frozen=True)
class StackView:
    """Reads like the ``observations`` array of SB3's buffers when indexed by row and environment."""

    pool: FramePool
    frame_indices: np.ndarray
    observation_shape: tuple[int, ...]

    def __getitem__(self, key: Any) -> Array:
        indices = self.frame_indices[key]
        return self.pool.gather(indices).reshape(*indices.shape[:-1], *self.observation_shape)


def _to_channels_last(images: Array) -> Array:
    """Return a batch of the same shape whose channels are adjacent in memory, which speeds up CPU convolutions."""
    if isinstance(images, th.Tensor) or images.ndim < 4 or not len(images):
        return images
    planes = images.reshape(len(images), -1, *images.shape[-2:])
    result = np.empty((len(images), *images.shape[-2:], planes.shape[1]), images.dtype).transpose(0, 3, 1, 2)
    for channel in range(planes.shape[1]):  # three times as fast as one transposing copy
        result[:, channel] = planes[:, channel]
    return result.reshape(images.shape)


class FrameReplayBuffer(ReplayBuffer):
    """A replay buffer for observations that stack frames along their first axis, as SB3's CNN policies receive them.

    It returns the same batches as SB3's buffers, and needs 7.5 kB for an Atari transition where they need 56 kB.
    A frame is shared only after comparing its bytes, so an observation that is not a shifted stack is stored whole.
    On a CUDA device, the frames are in its memory if they fit. The other arguments are those of ``ReplayBuffer``.

    :param stack_size: The number of frames in an observation.
    :param n_steps: The steps in a return for SB3 algorithms, as in ``NStepReplayBuffer``. ``LessonDQN`` ignores it.
    :param gamma: The discount factor of those returns.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        stack_size: int = 4,
        n_steps: int = 1,
        gamma: float | None = None,
    ) -> None:
        if not isinstance(observation_space, spaces.Box) or not observation_space.shape:
            raise ValueError(f"FrameReplayBuffer requires a Box of stacked frames, got {observation_space}.")
        if stack_size < 1 or observation_space.shape[0] % stack_size:
            raise ValueError(
                f"stack_size={stack_size} does not divide the first axis of observations of shape "
                f"{observation_space.shape}. Pass the number of frames as replay_buffer_kwargs={{'stack_size': ...}}."
            )
        if optimize_memory_usage:
            raise ValueError("optimize_memory_usage=True does not apply to FrameReplayBuffer. Set it to False.")
        if n_steps > 1 and gamma is None:
            raise ValueError(f"n_steps={n_steps} requires the model's gamma in replay_buffer_kwargs too.")
        row_count, frame_size = max(buffer_size // n_envs, 1), math.prod(observation_space.shape) // stack_size
        capacity = math.ceil(FRAMES_PER_TRANSITION * (row_count + 2 * stack_size) * n_envs)
        self.pool = FramePool(capacity, frame_size, np.dtype(observation_space.dtype), get_device(device))
        BaseBuffer.__init__(self, row_count, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage, self.handle_timeout_termination = False, handle_timeout_termination
        self.stack_size, self.n_steps, self.gamma = stack_size, n_steps, gamma
        shape = (self.buffer_size, n_envs)
        self.actions = np.zeros((*shape, self.action_dim), self._maybe_cast_dtype(action_space.dtype))
        self.rewards, self.dones, self.timeouts = (np.zeros(shape, np.float32) for _ in range(3))
        self.frame_indices, self.next_frame_indices = (np.zeros((*shape, stack_size), np.int32) for _ in range(2))
        self.step_count = 0
        # The previous step's next observations, which are this step's observations unless there was a reset.
        self._previous_stacks = np.zeros((n_envs, stack_size, frame_size), observation_space.dtype)
        self._previous_indices = np.full((n_envs, stack_size), ZERO_FRAME)

    @property
    def device(self) -> th.device:
        """The model's device. ``load_replay_buffer`` assigns it before the loaded frames are allocated."""
        return self.pool.device

    @device.setter
    def device(self, device: th.device) -> None:
        self.pool.device = device

    @property
    def observations(self) -> StackView:  # type: ignore[override]
        return StackView(self.pool, self.frame_indices, self.obs_shape)

    @property
    def next_observations(self) -> StackView:  # type: ignore[override]
        return StackView(self.pool, self.next_frame_indices, self.obs_shape)

    def add(
        self,
        obs: np.ndarray,
        next_obs: np.ndarray,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Store one transition of every environment."""
        stacks = np.asarray(obs, self.pool.dtype).reshape(self._previous_stacks.shape)
        next_stacks = np.array(next_obs, self.pool.dtype, order="C").reshape(stacks.shape)
        indices = self._previous_indices
        for env_index in np.flatnonzero((stacks != self._previous_stacks).any(axis=(1, 2))):
            indices[env_index] = self._store_stack(stacks[env_index])
        next_indices = np.column_stack([indices[:, 1:], self._store_frames(next_stacks[:, -1])])
        for env_index in np.flatnonzero((next_stacks[:, :-1] != stacks[:, 1:]).any(axis=(1, 2))):
            next_indices[env_index, :-1] = self._store_stack(next_stacks[env_index, :-1])
        self.pool.last_use[indices] = self.step_count
        self._previous_stacks, self._previous_indices = next_stacks, next_indices

        row = self.pos
        self.frame_indices[row], self.next_frame_indices[row] = indices, next_indices
        self.actions[row], self.rewards[row], self.dones[row] = np.reshape(action, (self.n_envs, -1)), reward, done
        if self.handle_timeout_termination:
            self.timeouts[row] = [info.get("TimeLimit.truncated", False) for info in infos]
        self.step_count += 1
        self.pos = (row + 1) % self.buffer_size
        self.full = self.full or self.pos == 0

    def _store_frames(self, frames: np.ndarray) -> np.ndarray:
        return self.pool.store(frames, self.step_count, oldest_step=max(self.step_count - self.buffer_size, 0))

    def _store_stack(self, stack: np.ndarray) -> np.ndarray:
        """Store the frames of one stack, except padding by zeros or by repetition, and return their indices."""
        is_new = (stack != np.concatenate([np.zeros_like(stack[:1]), stack[:-1]])).any(axis=1)
        return np.append(ZERO_FRAME, self._store_frames(stack[is_new]))[is_new.cumsum()]

    def get_observations(self, first_slots: np.ndarray, last_slots: np.ndarray) -> tuple[Array, Array]:
        """Return the observations at ``first_slots`` and the next observations at ``last_slots``.

        A slot is ``row * n_envs + env_index``. The results are CUDA tensors if the frames are on a GPU.
        """
        first, last = np.divmod(first_slots, self.n_envs), np.divmod(last_slots, self.n_envs)
        return _to_channels_last(self.observations[first]), _to_channels_last(self.next_observations[last])

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> ReplayBufferSamples:
        sampler: Any = NStepReplayBuffer if self.n_steps > 1 else ReplayBuffer
        return sampler._get_samples(self, batch_inds, env)

    @staticmethod
    def _normalize_obs(obs: Any, env: VecNormalize | None = None) -> Any:
        return obs if env is None else env.normalize_obs(th.as_tensor(obs).numpy(force=True))

    def to_torch(self, array: Array, copy: bool = False) -> th.Tensor:
        """Return ``array`` on the model's device. A sample is a copy already."""
        return th.asarray(array, device=self.device, copy=copy or None)
