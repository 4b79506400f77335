"""DQN's equations, as short functions of plain numbers and arrays.

The compiled engine is built from these functions. The torch engine uses :mod:`.torch_losses` for the losses, and a
test holds the two equal.
"""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

# Munchausen DQN's published constants, for rewards of about 1.
TEMPERATURE, BONUS_WEIGHT, MIN_LOG_POLICY = 0.03, 0.9, -1.0


def select_epsilon_greedy(q: np.ndarray, epsilon: float, uniforms: np.ndarray) -> np.ndarray:
    """Return an action for each row of ``q``: a random one with probability ``epsilon``, and otherwise the best.

    :param q: A row of values per environment, with minus infinity for an illegal action.
    :param uniforms: A uniform number from 0 to 1 for each row. The range below ``epsilon`` is shared evenly among the
        legal actions, and the rest belongs to the best one.
    """
    actions = np.empty(len(q), np.int64)
    for row in range(len(q)):
        if uniforms[row] < epsilon:
            legal = np.nonzero(q[row] != -np.inf)[0]
            actions[row] = legal[int(uniforms[row] / epsilon * len(legal))]
        else:
            actions[row] = q[row].argmax()
    return actions


def sample_uniform_indices(n_stored: int, uniforms: np.ndarray) -> np.ndarray:
    """Turn uniform numbers from 0 to 1 into indices, so that each stored transition is as likely as any other."""
    return (uniforms * n_stored).astype(np.int64)


def select_bootstrap_values(q: np.ndarray, selector_q_values: np.ndarray) -> np.ndarray:
    """Return each row's value in ``q`` of the action that is best in ``selector_q_values``.

    With the same array twice, that is the row's maximum. Double DQN selects with the online network, so that the noise
    which makes an action look best does not also inflate its bootstrap value.
    """
    values = np.empty(len(q), q.dtype)
    for row in range(len(q)):
        values[row] = q[row, selector_q_values[row].argmax()]
    return values


def td_target[Values: (float, np.ndarray, Tensor)](
    reward: float | Values, discount: float | Values, next_value: Values
) -> Values:
    """Return the temporal-difference target of a Q-value.

    :param discount: gamma, or 0 if the episode terminated. A time limit does not make it 0.
    """
    return reward + discount * next_value


def compute_log_policy(q: np.ndarray, temperature: float) -> np.ndarray:
    """Return ``temperature`` times the log-probabilities of each row's softmax policy."""
    return q - temperature * np.logaddexp.reduce(q / temperature, axis=1, keepdims=True)


def compute_munchausen_terms(
    q: np.ndarray, actions: np.ndarray, next_q: np.ndarray, selector_q_values: np.ndarray, scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return what Munchausen DQN adds to each reward, and each next state's soft value.

    The bonus is near 0 for the best action and negative for the others, which widens the gaps between their values.

    :param selector_q_values: They give the next state's policy, with minus infinity for an illegal action.
    :param scale: The size of a typical reward.
    """
    temperature = TEMPERATURE * scale
    log_policy = compute_log_policy(q, temperature)[np.arange(len(q)), actions]
    next_log_policy = compute_log_policy(selector_q_values, temperature)
    soft_q = np.subtract(next_q, next_log_policy, out=np.zeros_like(next_q), where=selector_q_values > -np.inf)
    next_values = (np.exp(next_log_policy / temperature) * soft_q).sum(axis=1)
    return BONUS_WEIGHT * np.maximum(log_policy, MIN_LOG_POLICY * scale), next_values


def anneal_geometrically(start: float, end: float, fraction: float) -> float:
    """Return the value that is ``fraction`` of the way from ``start`` to ``end`` on a logarithmic scale."""
    return start * (end / start) ** fraction if fraction < 1 else end


def compute_squared_loss(error: float) -> tuple[float, float]:
    """Return the square of ``error = estimate - target`` and its derivative with respect to ``error``."""
    return error**2, 2 * error


def compute_huber_loss(error: float) -> tuple[float, float]:
    """Return the Huber loss (delta=1) of ``error`` and its derivative with respect to ``error``."""
    if abs(error) < 1:
        return error**2 / 2, error
    return abs(error) - 0.5, np.sign(error)


def project_distribution(probabilities: np.ndarray, reward: float, discount: float, atoms: np.ndarray) -> np.ndarray:
    """Return C51's target: the distribution of ``reward + discount * next return``, on the same atoms.

    :param probabilities: The probability that the next return is each of the ``atoms``, which are evenly spaced.
    """
    last = len(atoms) - 1
    spacing, target = (atoms[last] - atoms[0]) / last, np.zeros_like(probabilities)
    for atom in range(len(atoms)):
        # A moved atom lands between two fixed ones, which share its probability so that the mean is kept.
        position = (td_target(reward, discount, atoms[atom]) - atoms[0]) / spacing
        position = min(position, last) if position > 0 else 0.0
        below = min(int(position), last - 1)
        upper_mass = probabilities[atom] * (position - below)
        target[below] += probabilities[atom] - upper_mass
        target[below + 1] += upper_mass
    return target


def compute_kl_divergence(target: np.ndarray, cross_entropy: float) -> float:
    """Return how far a predicted distribution is from ``target``, given their cross-entropy.

    A perfect fit has divergence 0, while its cross-entropy is the target's own entropy, which can be large.
    """
    entropy = 0.0
    for probability in target:
        if probability > 0:
            entropy -= probability * np.log(probability)
    return max(cross_entropy - entropy, 0.0)
