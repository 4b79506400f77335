"""The Python side of :mod:`.fused`, for float32 observations in one of SB3's buffers."""

import numpy as np

from ..interfaces import Batch, Settings, UpdateResult
from ..replay import ArrayReplay
from . import fused
from .engine import CompiledEngine
from .jit import skip_type_check
from .transitions import allocate_return_arrays

_select_actions, _store_step = skip_type_check(fused.select_actions), skip_type_check(fused.store_step)
_sample_batch, _run_update = skip_type_check(fused.sample_batch), skip_type_check(fused.run_update)


class CompiledUpdate:
    """A :class:`..interfaces.FusedUpdate` that binds the fused kernels to an engine, a buffer and a generator."""

    def __init__(self, engine: CompiledEngine, replay: ArrayReplay, rng: np.random.Generator) -> None:
        self._engine, self._replay, self._buffer, self._rng = engine, replay, replay.buffer, rng
        self._capacity = self._first_number = replay.capacity
        values = np.zeros((fused.CACHE_SIZE, engine.n_outputs), np.float32)
        self._cache = fused.TargetCache(np.full(fused.CACHE_SIZE, -1), values)
        self._settings: Settings | None = None
        self._bind_arrays(1)

    def _bind_arrays(self, batch_size: int) -> None:
        engine, replay = self._engine, self._replay
        assert replay.observation_rows is not None
        self._indices, self._weights = np.empty(batch_size, np.int64), np.ones(batch_size, np.float32)
        self._errors = np.empty(batch_size, np.float32)
        network = engine.reserve_workspace(batch_size)
        batch = np.empty(batch_size), self._indices, self._weights, self._errors
        arrays = fused.Arrays(network, replay.transitions, replay.observation_rows, self._cache, self._rng, *batch)
        self._bundle = fused.make_bundle(arrays)

    def _bind_settings(self, settings: Settings) -> None:
        if settings.batch_size != len(self._indices):
            self._bind_arrays(settings.batch_size)
        adam = self._engine.get_adam_settings(settings.max_grad_norm)
        switches = settings.target_network, settings.double, settings.loss == "huber"
        self._settings, self._kernel_settings = settings, (settings.n_steps, settings.gamma, adam, *switches)

    def select_actions(self, observations: np.ndarray, epsilon: float) -> np.ndarray:
        """Return epsilon-greedy actions for contiguous rows of float32."""
        actions = np.empty(len(observations), np.int64)
        _select_actions(self._bundle, actions, observations, epsilon)
        return actions

    def store_step(self, before: np.ndarray, after: np.ndarray, actions: np.ndarray, rewards: np.ndarray) -> bool:
        """Store a step on which no episode ended. If it is not finite, store nothing and return False."""
        is_stored = _store_step(self._bundle, self._buffer.pos, before, after, actions, rewards)
        if is_stored:
            self._replay.advance_position()
        return is_stored

    def sample_batch(self, size: int, n_steps: int, gamma: float) -> Batch:
        """Return a uniform sample of vector observations, without masks."""
        buffer = self._buffer
        rows = np.empty((2, size, *buffer.obs_shape), np.float32)
        integers, floats, flags = arrays = allocate_return_arrays(size)
        _sample_batch(self._bundle, buffer.pos, buffer.full, n_steps, gamma, rows, *arrays)
        return Batch(rows[0], integers[2], floats[0], rows[1], floats[1], flags[0], flags[1])

    def run_update(
        self, settings: Settings, step_count: int, indices: np.ndarray | None, weights: np.ndarray | None
    ) -> UpdateResult:
        if settings is not self._settings:
            self._bind_settings(settings)
        if indices is not None:
            self._indices[:], self._weights[:] = indices, weights
        buffer, number, rate = self._buffer, self._first_number + step_count, self._engine.group["lr"]
        loss, mean_q = _run_update(
            self._bundle,
            indices is None,
            buffer.pos,
            buffer.full,
            number,
            rate,
            self._kernel_settings,  # type: ignore[arg-type]
        )
        return loss, mean_q, self._errors

    def clear_target_cache(self) -> None:
        self._first_number += self._capacity  # the cache knows transitions by number, so renumbering empties it
