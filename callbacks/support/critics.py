"""Read the values that an algorithm of SB3 or sb3-contrib predicts, and bound them by the rewards.

Algorithms are identified by their attributes, so that sb3-contrib need not be installed and subclasses work.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from .isolation import set_inference_mode
from .rollouts import Observations

SUPPORTED = "DQN, QR-DQN, SAC, TQC, CrossQ, TD3, DDPG, and any policy with predict_values, such as PPO's and TRPO's"
# The fractions of a bound by which a value may exceed it. A healthy critic overshoots temporarily: on CartPole the
# steady recipe peaks at up to 1.6 times the bound, and ends near 1.2 times.
FINAL_MARGIN, TRAINING_MARGIN = 0.5, 1.0


class ValueBounds(NamedTuple):
    """No policy's value is outside ``low`` to ``high``. A final value may exceed them by ``margin``."""

    low: float
    high: float
    margin: float

    def get_excess(self, value: float) -> float:
        """Return how far ``value`` is outside the bounds; negative if it is inside."""
        return max(value - self.high, self.low - value)

    def is_divergent(self, value: float, is_final: bool) -> bool:
        return self.get_excess(value) > self.margin * (1 if is_final else TRAINING_MARGIN / FINAL_MARGIN)


def compute_value_bounds(min_reward: float, max_reward: float, gamma: float) -> ValueBounds:
    """Return the bounds for ``gamma < 1``: the same reward at every step has the value ``reward / (1 - gamma)``."""
    # All rewards after a termination are 0.
    low, high = min(min_reward, 0.0) / (1 - gamma), max(max_reward, 0.0) / (1 - gamma)
    # Before the first nonzero reward there is no scale, and a new network's outputs are of order 1 at any scale.
    return ValueBounds(low, high, max(FINAL_MARGIN * (max(high, -low) or 1 / (1 - gamma)), 1.0))


class Prediction(NamedTuple):
    """A critic's output for a batch of states.

    :param values: The predicted value of each state.
    :param bonuses: The entropy bonus that the critic counts on reaching it.
    :param hidden_states: For a recurrent policy, its LSTM states after these states.
    """

    values: np.ndarray
    bonuses: np.ndarray
    hidden_states: torch.Tensor | None


def has_q_network(model: BaseAlgorithm) -> bool:
    """Return whether the model acts by the highest of one network's values, as DQN and QR-DQN do."""
    return hasattr(model, "q_net") or hasattr(model, "quantile_net")


def has_readable_critic(model: BaseAlgorithm) -> bool:
    """Return whether :func:`predict_values` supports this algorithm."""
    return has_q_network(model) or _has_actor_and_critics(model) or hasattr(model.policy, "predict_values")


def is_soft(model: BaseAlgorithm) -> bool:
    """Return whether the critic counts an entropy bonus, as in SAC, TQC and CrossQ."""
    return hasattr(model, "log_ent_coef")


def is_recurrent(model: BaseAlgorithm) -> bool:
    return hasattr(model.policy, "lstm_actor")


def is_greedy_critic(model: BaseAlgorithm) -> bool:
    """Return whether the critic estimates the deterministic policy, and not the sampled one."""
    return has_q_network(model) or (_has_actor_and_critics(model) and not is_soft(model))


def stack_lstm_states(lstm_states: Any) -> torch.Tensor:
    """Stack RecurrentPPO's states into one tensor: actor or critic, hidden or cell, layer, environment, unit."""
    return torch.stack([torch.stack(tuple(pair)) for pair in lstm_states])


def compute_q_values(model: Any, observations: Observations, target: bool = False) -> torch.Tensor:
    """Return a row of Q-values per observation, from the online network or the target network."""
    name = ("q_net" if hasattr(model, "q_net") else "quantile_net") + ("_target" if target else "")
    with set_inference_mode(model.policy):
        outputs = getattr(model, name)(_to_tensor(model, observations))
    return outputs.mean(dim=1) if outputs.ndim == 3 else outputs  # The mean of QR-DQN's quantiles.


def predict_values(
    model: Any, observations: Observations, actions: np.ndarray, hidden_states: torch.Tensor | None = None
) -> Prediction:
    """Evaluate the critic. Computing an entropy bonus samples from torch's global generator.

    :param observations: A batch, normalized as the model receives it.
    :param actions: The actions that ``model.predict`` selected for them.
    :param hidden_states: For a recurrent policy, its LSTM states before these states; None after a reset.
    """
    bonuses = torch.zeros(len(actions))
    with set_inference_mode(model.policy):
        if has_q_network(model):
            # Not the maximum, which may belong to a masked action.
            first = model.action_space.start if isinstance(model.action_space, spaces.Discrete) else 0
            values = compute_q_values(model, observations).cpu()[np.arange(len(actions)), actions.ravel() - first]
        elif _has_actor_and_critics(model):
            states = _to_tensor(model, observations)
            scaled = torch.as_tensor(model.policy.scale_action(actions), dtype=torch.float32, device=model.device)
            outputs = model.critic(states, scaled.flatten(1))
            # Twin critics are trained towards the lower of the two. TQC's actor follows the mean of all quantiles.
            values = torch.cat(outputs, dim=1).amin(dim=1) if isinstance(outputs, tuple) else outputs.mean(dim=(1, 2))
            if is_soft(model):
                alpha = model.ent_coef_tensor if model.log_ent_coef is None else model.log_ent_coef.exp()
                bonuses = -alpha * model.actor.action_log_prob(states)[1]
        elif is_recurrent(model):
            values, hidden_states = _predict_recurrent_values(
                model, _to_tensor(model, observations), len(actions), hidden_states
            )
        else:
            values = model.policy.predict_values(_to_tensor(model, observations))
    return Prediction(values.flatten().cpu().numpy().astype(float), bonuses.cpu().numpy().astype(float), hidden_states)


def _predict_recurrent_values(
    model: Any, states: Any, batch_size: int, hidden_states: torch.Tensor | None
) -> tuple[torch.Tensor, Any]:
    if hidden_states is None:
        layers, _, units = model.policy.lstm_hidden_state_shape
        hidden_states = torch.zeros(2, 2, layers, batch_size, units, device=model.device)
    lstm_states = type(model._last_lstm_states)(*(tuple(pair) for pair in hidden_states))
    _, values, _, after = model.policy(
        states, lstm_states, torch.zeros(batch_size, device=model.device), deterministic=True
    )
    return values, stack_lstm_states(after)


def _has_actor_and_critics(model: BaseAlgorithm) -> bool:
    return hasattr(model, "actor") and hasattr(getattr(model, "critic", None), "q_networks")


def _to_tensor(model: Any, observations: Observations) -> Any:
    # LessonDQN's network counts discrete observations from 0, wherever their space starts.
    return model.policy.obs_to_tensor(getattr(model, "subtract_space_starts", lambda batch: batch)(observations))[0]
