"""The rules for return distributions (C51), applied to a whole batch.

A network's outputs are logits: a row per state, holding for each action in turn one logit per atom. The atoms are
evenly spaced returns, and together they are the support.
"""

import math

import numpy as np

from .. import rules
from ..interfaces import UNKNOWN_ACTION
from .jit import Cube, Indices, Matrix, Vector, compiled
from .simd import exp


@compiled
def _compute_softmax(logits: Matrix, n_atoms: int) -> Cube:
    rows = logits.reshape(logits.size // n_atoms, n_atoms)
    flat = np.empty(logits.size, np.float32)
    p = flat.reshape(rows.shape)
    for row in range(len(rows)):
        top = rows[row, 0]
        for atom in range(n_atoms):
            top = max(top, rows[row, atom])
        for atom in range(n_atoms):
            p[row, atom] = rows[row, atom] - top
    for i in range(len(flat)):
        flat[i] = exp(flat[i])
    for row in range(len(rows)):
        total = np.float32(0)
        for atom in range(n_atoms):
            total += p[row, atom]
        for atom in range(n_atoms):
            p[row, atom] *= np.float32(1) / total
    return flat.reshape(len(logits), logits.shape[1] // n_atoms, n_atoms)


@compiled
def _compute_means(p: Cube, atoms: Vector) -> Matrix:
    q = np.empty(p.shape[:2], np.float32)
    for i in range(p.shape[0]):
        for action in range(p.shape[1]):
            total = np.float32(0)
            for atom in range(len(atoms)):
                total += p[i, action, atom] * atoms[atom]
            q[i, action] = total
    return q


@compiled
def compute_expected_values(logits: Matrix, atoms: Vector) -> Matrix:
    """Return the Q-values: the mean of each distribution."""
    return _compute_means(_compute_softmax(logits, len(atoms)), atoms)


@compiled
def expand_support(atoms: Vector, rewards: Vector, discounts: Vector) -> bool:
    """Expand ``atoms`` in place until no target made from these transitions lies outside them; return if they moved.

    ``reward + discount * atom`` stays within the support exactly when ``reward / (1 - discount)`` does.
    """
    low, high = float(atoms[0]), float(atoms[-1])
    for i in range(len(rewards)):
        limit = rewards[i] / (1.0 - discounts[i])
        low, high = min(low, limit), max(high, limit)
    if high - low <= (atoms[-1] - atoms[0]) * 1.0001:  # no more than rounding
        return False
    for atom in range(len(atoms)):
        atoms[atom] = low + (high - low) * atom / (len(atoms) - 1)
    return True


@compiled
def _gather_actions(logits: Matrix, actions: Indices, n_atoms: int) -> Matrix:
    taken = np.empty((len(logits), n_atoms), np.float32)
    for i in range(len(logits)):
        if not 0 <= actions[i] < logits.shape[1] // n_atoms:
            raise ValueError(UNKNOWN_ACTION)
        action_logits = logits[i, actions[i] * n_atoms :]
        for atom in range(n_atoms):
            taken[i, atom] = action_logits[atom]
    return taken


@compiled
def compute_target_distributions(
    next_logits: Matrix, next_actions: Indices, rewards: Vector, discounts: Vector, atoms: Vector
) -> tuple[Matrix, float]:
    """Return the targets, and the furthest that one's mean lay outside the support, as a fraction of its width."""
    next_p = _compute_softmax(_gather_actions(next_logits, next_actions, len(atoms)), len(atoms))
    next_q, targets = _compute_means(next_p, atoms), np.empty((len(next_p), len(atoms)), np.float32)
    excess = 0.0
    for i in range(len(targets)):
        target = rules.project_distribution(next_p[i, 0], rewards[i], discounts[i], atoms)
        for atom in range(len(atoms)):
            targets[i, atom] = target[atom]
        mean = rules.td_target(rewards[i], discounts[i], next_q[i, 0])
        excess = max(excess, mean - atoms[-1], atoms[0] - mean)
    return targets, excess / (atoms[-1] - atoms[0])


@compiled
def compute_distribution_loss(
    logits: Matrix, actions: Indices, targets: Matrix, weights: Vector, atoms: Vector
) -> tuple[float, float, Matrix, Vector]:
    """Do what :func:`.batches.compute_value_loss` does. The loss is cross-entropy, and an error a KL divergence."""
    n, n_atoms = len(logits), len(atoms)
    taken = _gather_actions(logits, actions, n_atoms)
    p = _compute_softmax(taken, n_atoms)
    q, gradient, errors = _compute_means(p, atoms), np.zeros(logits.shape, np.float32), np.empty(n, np.float32)
    total_loss = total_q = 0.0
    for i in range(n):
        # log p is the logit less a constant, which the likeliest atom gives most exactly.
        likeliest = np.argmax(taken[i])
        loss = np.float32(-math.log(p[i, 0, likeliest]))
        row, factor = gradient[i, actions[i] * n_atoms :], weights[i] / np.float32(n)
        for atom in range(n_atoms):
            loss += targets[i, atom] * (taken[i, likeliest] - taken[i, atom])
            row[atom] = factor * (p[i, 0, atom] - targets[i, atom])
        errors[i] = rules.compute_kl_divergence(targets[i], float(loss))
        total_loss += weights[i] * loss
        total_q += q[i, 0]
    return total_loss / n, total_q / n, gradient, errors
