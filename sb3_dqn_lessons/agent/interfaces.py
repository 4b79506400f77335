"""The values that the parts of the agent exchange, and the protocols that those parts implement."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch as th

from .observations import Observations

UNKNOWN_ACTION = "The replay buffer holds an action that is not in the model's action space."
type Array = np.ndarray | th.Tensor
type Scalar = float | th.Tensor  # An accelerator's results stay tensors, because reading one waits for the device.


class Batch[Values](NamedTuple):
    """Transitions, with a row for each. With ``n_steps`` above 1, a row spans up to that many steps.

    ``td_targets`` receives NumPy arrays, and ``compute_loss`` receives tensors on the model's device.

    :param observations: As ``q_values`` takes them, and so are the ``next_observations``. A dict for a Dict space.
    :param actions: The index of the action taken, from 0.
    :param rewards: In the units of ``q_values``, and summed with discounting over the steps spanned.
    :param discounts: gamma to the power of the steps spanned, or 0 if the episode terminated.
    :param terminated: The episode ended in a terminal state.
    :param truncated: The episode was truncated, as by a time limit, so its last state still has a value.
    :param next_masks: The legal actions in the next state, or ``None`` unless ``masked``. After termination, all are.
    :param masks: The legal actions in the first state, likewise.
    """

    observations: Values
    actions: Values
    rewards: Values
    next_observations: Values
    discounts: Values
    terminated: Values
    truncated: Values
    next_masks: Values | None = None
    masks: Values | None = None


class Settings(NamedTuple):
    """The model's attributes that an execution plan depends on."""

    engine: str
    batch_size: int
    gamma: float
    n_steps: int
    initial_n_steps: int | None
    replay: bool
    prioritized: bool
    masked: bool
    target_network: bool
    double: bool
    munchausen: bool
    loss: str
    max_grad_norm: float | None
    support: tuple[float, float] | None


# The loss, the mean Q-value of the actions taken, and each transition's absolute error, which is its new priority.
# A loss that is not finite means that the gradient was not applied.
type UpdateResult = tuple[Scalar, Scalar, Array]
# Takes the arguments of `compute_loss`. Returns its result, and the optimisers to step besides the policy's.
type LossFunction = Callable[[th.Tensor, th.Tensor, Batch[th.Tensor]], tuple[th.Tensor, list[th.optim.Optimizer]]]


class Engine(Protocol):
    """Runs a policy's networks. Discrete observations count from 0.

    :ivar support_excess: The furthest that a C51 target has been outside a fixed support, as a fraction of its width.
    """

    name: str
    support_excess: Scalar

    def predict_q_values(self, observations: Observations, target: bool = False) -> np.ndarray:
        """Return the Q-values of the online or the target network, with no dropout and no gradient."""

    def convert_batch(self, batch: Batch) -> Batch:
        """Return ``batch`` in the arrays that the next two methods take."""

    def compute_targets(self, batch: Batch, settings: Settings) -> Array:
        """Return what the default ``td_targets`` does, or for C51 a target distribution per transition."""

    def apply_update(
        self, batch: Batch, targets: Array, weights: np.ndarray, settings: Settings, compute_loss: LossFunction
    ) -> UpdateResult:
        """Take one gradient step. Only the torch engine calls ``compute_loss``; the other has the default built in."""

    def update_target_network(self, tau: float) -> None:
        """Move the target network ``tau`` of the way to the online network."""


class FusedUpdate(Protocol):
    """A whole update with the default targets and loss, as one call."""

    def run_update(
        self, settings: Settings, step_count: int, indices: np.ndarray | None, weights: np.ndarray | None
    ) -> UpdateResult:
        """Update on the transitions at ``indices``, or on a uniform sample if that is ``None``.

        :param step_count: How many transitions have ever been stored.
        """

    def clear_target_cache(self) -> None:
        """Discard any cached values of the target network, which may have changed."""
