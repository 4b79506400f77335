"""Clipping and a step of Adam or AdamW."""

import math
from typing import NamedTuple

import numpy as np

from .jit import Matrix, Single, Vector, compiled

PARAMETERS, GRADIENT, FIRST, SECOND, TARGET = range(5)


class Adam(NamedTuple):
    """The optimiser's settings, under torch's names. The weight decay is AdamW's."""

    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    max_grad_norm: float


@compiled
def _flush_to_zero(x: Single, minimum: Single) -> Single:
    return np.float32(0) if abs(x) < minimum else x


@compiled
def apply_step(state: Matrix, counts: Vector, norm: float, rate: float, adam: Adam) -> bool:
    """Take a step, unless the gradient's ``norm`` is not finite. Return whether it was taken.

    :param state: Rows of the ``PARAMETERS``, their ``GRADIENT``, and its ``FIRST`` and ``SECOND`` moments.
    :param counts: Torch's count of steps, which it keeps once per tensor.
    """
    if not math.isfinite(norm):
        return False
    for i in range(len(counts)):
        counts[i] += 1
    f, count, beta1, beta2 = np.float32, float(counts[0]), adam.beta1, adam.beta2
    clip, shrink = f(min(1.0, adam.max_grad_norm / (norm + 1e-6))), f(1 - rate * adam.weight_decay)
    step_size, correction, eps = f(rate / (1 - beta1**count)), f((1 - beta2**count) ** -0.5), f(adam.eps)
    parameters, gradient, first, second = state[PARAMETERS], state[GRADIENT], state[FIRST], state[SECOND]
    for i in range(len(parameters)):
        # A dead unit's moments decay into denormal numbers, on which many CPUs are far slower. Values this small
        # are nothing beside eps.
        g = gradient[i] = _flush_to_zero(gradient[i] * clip, f(1e-17))
        m = first[i] = _flush_to_zero(f(beta1) * first[i] + f(1 - beta1) * g, f(1e-25))
        v = second[i] = _flush_to_zero(f(beta2) * second[i] + f(1 - beta2) * g * g, f(1e-35))
        parameters[i] = shrink * parameters[i] - step_size * m / (np.sqrt(v) * correction + eps)
    return True
