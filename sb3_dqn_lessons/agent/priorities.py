"""Prioritized replay: sample transitions in proportion to their last error."""

import numpy as np
import torch as th

from .compiled import sum_tree
from .interfaces import Array
from .replay import IndexedReplay


class Priorities:
    """The priorities of a buffer's transitions. They are its attribute ``priority_tree``, so they are saved with it."""

    def __init__(self, replay: IndexedReplay) -> None:
        self._replay, self._tree, self._known_pos = replay, np.ones(2), -1
        self._slots = np.empty(0, np.int64)
        self._pending_errors: tuple[th.Tensor, float] | None = None

    def _get_tree(self) -> np.ndarray:
        """Return the sum tree, rebuilt if other code has added transitions to the buffer or removed some."""
        replay, attributes = self._replay, vars(self._replay.buffer)
        if self._pending_errors:
            (errors, alpha), self._pending_errors = self._pending_errors, None
            self.update_priorities(errors.cpu(), alpha)
        if replay.buffer.pos != self._known_pos or attributes.get("priority_tree") is not self._tree:
            old = attributes.get("priority_tree", np.ones(2))
            leaves = np.zeros(replay.capacity)
            known = old[len(old) // 2 :][: len(replay)]
            leaves[: len(replay)] = old[0]
            leaves[: len(known)] = np.where(known > 0, known, old[0])
            self._tree = attributes["priority_tree"] = sum_tree.build_tree(leaves, old[0])
            self._known_pos = replay.buffer.pos
        return self._tree

    def set_max_priority(self) -> None:
        """Give the step that is about to be stored the maximum priority so far, so that it is soon sampled."""
        buffer = self._replay.buffer
        row = buffer.pos % buffer.buffer_size
        sum_tree.set_max_priority(self._get_tree(), row * buffer.n_envs, buffer.n_envs)
        self._known_pos = (row + 1) % buffer.buffer_size

    def sample_indices(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Return ``size`` indices, one from each of ``size`` equal strata of the total priority."""
        slots = sum_tree.sample_slots(self._get_tree(), rng.random(size))
        return (slots - self._replay.oldest_slot) % self._replay.capacity

    def compute_weights(self, indices: np.ndarray, beta: float) -> np.ndarray:
        """Return the importance weights of ``indices``. ``beta=1`` fully corrects for the sampling probabilities."""
        tree = self._get_tree()
        self._slots = (indices + self._replay.oldest_slot) % self._replay.capacity
        return sum_tree.compute_importance_weights(tree, self._slots, beta)

    def update_priorities(self, errors: Array, alpha: float) -> None:
        """Set the priorities of the indices last given to :meth:`compute_weights` to ``errors ** alpha``.

        An accelerator's ``errors`` are read when the tree is next used, so that an update never waits for the device.
        """
        if isinstance(errors, th.Tensor):
            if not errors.is_cpu:
                self._pending_errors = errors, alpha
                return
            errors = errors.nan_to_num(0, 0).numpy()
        sum_tree.update_priorities(self._get_tree(), self._slots, errors, alpha)
