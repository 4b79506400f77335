"""The targets and losses in torch. :mod:`.rules` has the same equations for the compiled engine.

Nothing here reads a value on the host, so the host never waits for an accelerator.
"""

import torch as th
from torch.nn import functional

from . import rules


def select_actions(values: th.Tensor, actions: th.Tensor) -> th.Tensor:
    """Return each row's entry for its action: a Q-value, or the logits of a distribution."""
    indices = actions.view(-1, 1) if values.ndim == 2 else actions.view(-1, 1, 1).expand(-1, 1, values.shape[2])
    return values.gather(1, indices).squeeze(1)


def apply_masks(q_values: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
    """Return ``q_values`` with minus infinity for each illegal action."""
    return q_values if masks is None else q_values.where(masks, -th.inf)


def compute_munchausen_terms(
    q: th.Tensor, actions: th.Tensor, next_q: th.Tensor, selector_q_values: th.Tensor, scale: th.Tensor | float
) -> tuple[th.Tensor, th.Tensor]:
    """Return the results of :func:`.rules.compute_munchausen_terms`."""
    temperature = rules.TEMPERATURE * scale
    log_policy = temperature * select_actions((q / temperature).log_softmax(dim=1), actions)
    next_log_policy = (selector_q_values / temperature).log_softmax(dim=1)
    soft_q = (next_q - temperature * next_log_policy).where(selector_q_values > -th.inf, 0)
    next_values = (next_log_policy.exp() * soft_q).sum(dim=1)
    return rules.BONUS_WEIGHT * log_policy.clamp(min=rules.MIN_LOG_POLICY * scale), next_values


def compute_value_loss(estimates: th.Tensor, targets: th.Tensor, loss: str, scale: th.Tensor | None) -> th.Tensor:
    """Return the ``"huber"`` or ``"mse"`` loss of each estimate, in the environment's units.

    :param scale: The error at which the Huber loss becomes linear, if that is not 1.
    """
    if loss == "mse":
        return functional.mse_loss(estimates, targets, reduction="none")
    if scale is None:
        return functional.huber_loss(estimates, targets, reduction="none")
    return functional.huber_loss(estimates / scale, targets / scale, reduction="none") * scale**2


def expand_support(atoms: th.Tensor, rewards: th.Tensor, discounts: th.Tensor) -> th.Tensor:
    """Return evenly spaced atoms that contain every target of these transitions, or ``atoms`` if they already do."""
    low, high = (rewards / (1 - discounts)).aminmax()
    low, high = low.minimum(atoms[0]), high.maximum(atoms[-1])
    expanded = low + (high - low) * th.linspace(0, 1, len(atoms), device=atoms.device)
    return expanded.where(high - low > (atoms[-1] - atoms[0]) * 1.0001, atoms)  # by more than rounding


def project_distributions(
    probabilities: th.Tensor, rewards: th.Tensor, discounts: th.Tensor, atoms: th.Tensor
) -> th.Tensor:
    """Return C51's targets: :func:`.rules.project_distribution` for each row."""
    last = len(atoms) - 1
    moved = rules.td_target(rewards[:, None], discounts[:, None], atoms)
    positions = ((moved - atoms[0]) / ((atoms[last] - atoms[0]) / last)).nan_to_num(0).clamp(0, last)
    below = positions.long().clamp(max=last - 1)
    upper_mass = probabilities * (positions - below)
    targets = th.zeros_like(probabilities).scatter_add_(1, below, probabilities - upper_mass)
    return targets.scatter_add_(1, below + 1, upper_mass)


def compute_distribution_loss(logits: th.Tensor, targets: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """Return each row's cross-entropy with its target distribution, and its KL divergence from it."""
    cross_entropy = -(targets * logits.log_softmax(dim=1)).sum(dim=1)
    return cross_entropy, (cross_entropy.detach() + th.xlogy(targets, targets).sum(dim=1)).clamp(min=0)
