"""The rules for plain Q-values, applied to a whole batch."""

import numpy as np

from .. import rules
from ..interfaces import UNKNOWN_ACTION
from .jit import Doubles, Indices, Matrix, Vector, compiled


@compiled
def select_epsilon_greedy(q: Matrix, epsilon: float, uniforms: Doubles) -> Indices:
    return rules.select_epsilon_greedy(q, epsilon, uniforms)


@compiled
def compute_td_targets(rewards: Vector, discounts: Vector, next_q: Matrix, selector_q_values: Matrix) -> Vector:
    targets = rules.select_bootstrap_values(next_q, selector_q_values)
    for i in range(len(targets)):
        targets[i] = rules.td_target(rewards[i], discounts[i], targets[i])
    return targets


@compiled
def compute_value_loss(
    q: Matrix, actions: Indices, targets: Vector, weights: Vector, huber: bool, scale: float
) -> tuple[float, float, Matrix, Vector]:
    """Compare the value of each action taken with its target, which counts as a constant.

    :param weights: How much each transition counts: 1, unless replay is prioritised.
    :param scale: Errors are divided by this. The returned loss is in the environment's units.
    :return: The loss, the mean estimate, the gradient of the loss with respect to ``q``, and each absolute error.
    """
    n, n_actions = q.shape
    gradient, errors = np.zeros((n, n_actions), np.float32), np.empty(n, np.float32)
    total_loss = total_q = 0.0
    for i in range(n):
        if not 0 <= actions[i] < n_actions:
            raise ValueError(UNKNOWN_ACTION)
        error = (q[i, actions[i]] - targets[i]) / scale
        loss, derivative = rules.compute_huber_loss(error) if huber else rules.compute_squared_loss(error)
        gradient[i, actions[i]] = weights[i] * derivative / (scale * n)
        errors[i] = abs(error)
        total_loss += weights[i] * loss
        total_q += q[i, actions[i]]
    return total_loss / n * scale**2, total_q / n, gradient, errors
