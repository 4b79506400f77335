"""A sum tree: sampling in proportion to priority, and changes to a priority, in logarithmic time.

The second half of ``tree`` holds a priority per slot of the buffer, node ``i`` is the sum of nodes ``2i`` and
``2i + 1``, and the unused node 0 keeps the maximum priority so far.
"""

import numpy as np

from .jit import Doubles, Indices, Vector, compiled


def build_tree(priorities: np.ndarray, max_priority: float) -> np.ndarray:
    """Return the tree over ``priorities``, one per slot."""
    half = 1 << max(len(priorities) - 1, 1).bit_length()
    tree = np.zeros(2 * half)
    tree[0] = max_priority
    tree[half : half + len(priorities)] = priorities
    while half := half // 2:
        tree[half : 2 * half] = tree[2 * half : 4 * half].reshape(-1, 2).sum(axis=1)
    return tree


@compiled
def _set_priority(tree: Doubles, slot: int, priority: float) -> None:
    node = np.uint64(len(tree) // 2 + slot)
    tree[node] = total = priority
    while node > 1:  # each sum is recomputed, so rounding errors cannot accumulate
        total += tree[node ^ np.uint64(1)]
        node >>= np.uint64(1)
        tree[node] = total


@compiled
def set_max_priority(tree: Doubles, first_slot: int, count: int) -> None:
    """Give new transitions the maximum priority so far, so that they are soon replayed."""
    for slot in range(first_slot, first_slot + count):
        _set_priority(tree, slot, tree[0])


@compiled
def update_priorities(tree: Doubles, slots: Indices, errors: Vector, alpha: float) -> None:
    """Set each slot's priority to ``error ** alpha``, kept above 0 so that it can still be sampled."""
    for i in range(len(slots)):
        priority = (errors[i] + 1e-6) ** alpha
        tree[0] = max(tree[0], priority)
        _set_priority(tree, slots[i], priority)


@compiled
def sample_slots(tree: Doubles, uniforms: Doubles) -> Indices:
    """Sample a slot from each of ``len(uniforms)`` equal strata of the total priority."""
    n, half = len(uniforms), len(tree) // 2
    nodes, mass = np.empty(n, np.int64), np.empty(n)
    for i in range(n):
        nodes[i], mass[i] = 1, (i + uniforms[i]) / n * tree[1]
    while nodes[0] < half:  # a level at a time for all the samples, so that their memory reads overlap
        for i in range(n):
            left = np.uint64(2 * nodes[i])
            right = (mass[i] >= tree[left]) & (tree[left + np.uint64(1)] > 0)  # rounding must not reach an empty slot
            mass[i] -= tree[left] * right
            nodes[i] = 2 * nodes[i] + right
    for i in range(n):
        nodes[i] -= half
    return nodes


@compiled
def compute_importance_weights(tree: Doubles, slots: Indices, beta: float) -> Vector:
    """Return ``probability ** -beta`` for each slot, scaled so that the largest is 1."""
    leaves, minimum = tree[len(tree) // 2 :], np.inf
    for slot in slots:
        minimum = min(minimum, leaves[slot])
    weights = np.empty(len(slots), np.float32)
    for i in range(len(slots)):
        weights[i] = np.float32(minimum / leaves[slots[i]]) ** np.float32(beta)
    return weights
