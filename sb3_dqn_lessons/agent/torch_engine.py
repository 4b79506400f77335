"""The engine for any policy, optimiser, loss and device."""

import math
import threading

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from torch import nn
from torch.optim.adam import adam

from . import rules, torch_losses
from .compatibility import get_optimizer_hook_tables
from .interfaces import UNKNOWN_ACTION, Array, Batch, LossFunction, Scalar, Settings, UpdateResult
from .networks import Expectation, ScaleOutputs, find_layer, overrides_method, unwrap_compiled
from .observations import Observations, map_arrays
from .replay import get_equal_weights

_ADAM_OPTIONS = "lr", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize"


def to_device(array: Array, device: th.device) -> th.Tensor:
    """Return ``array`` on ``device``, without waiting for a CUDA device to finish its queue."""
    if isinstance(array, np.ndarray):  # torch shares memory only with a writable array that has no negative stride
        array = th.from_numpy(array if array.flags.writeable and min(array.strides) >= 0 else array.copy())
    if array.device == device:
        return array
    if array.is_cpu and device.type == "cuda":
        return array.pin_memory().to(device, non_blocking=True)
    if array.dtype == th.float64 and device.type == "mps":
        array = array.float()
    return array.to(device)


class TorchEngine:
    """An :class:`.interfaces.Engine` that runs the policy's own modules and optimiser.

    :ivar lock: Keeps other threads out while dropout and batch normalisation are switched on for an update.
    :ivar scale: The reward scale, in whose units the gradient is taken.
    """

    name = "torch"

    def __init__(self, policy: DQNPolicy) -> None:
        self.policy, self.device, self.lock = policy, policy.device, threading.RLock()
        self.support_excess: Scalar = th.zeros((), device=self.device)
        self.scale = layer.unit if (layer := find_layer(policy.q_net, ScaleOutputs)) else None
        self._n_actions = int(policy.action_space.n)  # type: ignore[attr-defined]
        self._supports = [module.atoms for module in policy.modules() if isinstance(module, Expectation)]
        self._online, self._target = policy.q_net, policy.q_net_target
        # Setting `training` directly takes a thirtieth of the time, and is the same unless a module has its own logic.
        self._mode_attributes: list[dict] | None = None
        has_mode_logic = any(overrides_method(module, nn.Module, "train") for module in policy.modules())
        has_mode_logic |= overrides_method(self._online, QNetwork, "set_training_mode")
        if not (has_mode_logic or overrides_method(policy, DQNPolicy, "set_training_mode")):
            self._mode_attributes = [vars(policy), *map(vars, self._online.modules())]
        if self._supports and overrides_method(unwrap_compiled(self._online), QNetwork, "forward"):
            raise ValueError(
                "distributional=True trains the distributions, which a Q-network's own forward() does not return. "
                "Put your own code in a features extractor, or set distributional=False."
            )

    def _forward(self, network: QNetwork, observations: PyTorchObs) -> th.Tensor:
        q_values = network(observations)
        row_count = len(next(iter(observations.values())) if isinstance(observations, dict) else observations)
        if q_values.shape != (row_count, self._n_actions):
            raise ValueError(
                f"The Q-network must return a row per observation and a column per action, so the shape "
                f"({row_count}, {self._n_actions}) here, and not {tuple(q_values.shape)}."
            )
        return q_values.float()

    def _forward_logits(self, network: QNetwork, observations: PyTorchObs) -> th.Tensor:
        outputs = network.extract_features(observations, network.features_extractor)
        for layer in list(network.q_net)[:-1]:  # the last layer would reduce the distributions to their means
            outputs = layer(outputs)
        return outputs.float().unflatten(1, (self._n_actions, -1))

    def _set_training_mode(self, is_training: bool) -> None:
        if self.policy.training == is_training:
            return
        if self._mode_attributes is None:
            self.policy.set_training_mode(is_training)
        else:
            for attributes in self._mode_attributes:
                attributes["training"] = is_training

    def convert_observations(self, observations: Observations) -> PyTorchObs:
        """Return ``observations`` as tensors on the device."""
        return map_arrays(lambda array: to_device(array, self.device), observations)

    def predict_q_values(self, observations: Observations, target: bool = False) -> np.ndarray:
        tensors = map_arrays(th.clone, self.convert_observations(observations))  # a layer may work in place
        with self.lock, th.no_grad():
            self._set_training_mode(False)
            return self._forward(self._target if target else self._online, tensors).contiguous().cpu().numpy()

    def convert_batch(self, batch: Batch) -> Batch:
        actions = batch.actions
        if isinstance(actions, np.ndarray) or actions.is_cpu:  # on an accelerator, reading them would wait
            actions = np.asarray(actions)
            if actions.min() < 0 or actions.max() >= self._n_actions:
                raise ValueError(UNKNOWN_ACTION)
        return Batch._make(None if field is None else self.convert_observations(field) for field in batch)

    def compute_targets(self, batch: Batch, settings: Settings) -> th.Tensor:
        with self.lock, th.no_grad():
            self._set_training_mode(False)
            network = self._target if settings.target_network else self._online
            if self._supports:
                return self._compute_target_distributions(network, batch, settings)
            next_q = self._forward(network, batch.next_observations)
            if not (settings.double or settings.munchausen) and batch.next_masks is None:
                return rules.td_target(batch.rewards, batch.discounts, next_q.amax(dim=1))
            selector_q_values = self._forward(self._online, batch.next_observations) if settings.double else next_q
            selector_q_values = torch_losses.apply_masks(selector_q_values, batch.next_masks)
            if not settings.munchausen:
                next_values = torch_losses.select_actions(next_q, selector_q_values.argmax(dim=1))
                return rules.td_target(batch.rewards, batch.discounts, next_values)
            q = torch_losses.apply_masks(self._forward(network, batch.observations), batch.masks)
            scale = 1.0 if self.scale is None else self.scale
            bonuses, next_values = torch_losses.compute_munchausen_terms(
                q, batch.actions, next_q, selector_q_values, scale
            )
            return rules.td_target(batch.rewards + bonuses, batch.discounts, next_values)

    def _compute_target_distributions(self, network: QNetwork, batch: Batch, settings: Settings) -> th.Tensor:
        atoms = self._supports[0]
        if settings.support is None:
            expanded = torch_losses.expand_support(atoms, batch.rewards, batch.discounts)
            for support in self._supports:
                support.copy_(expanded)
        probabilities = self._forward_logits(network, batch.next_observations).softmax(dim=2)
        next_q = probabilities @ atoms
        selector_q_values = self._forward(self._online, batch.next_observations) if settings.double else next_q
        next_actions = torch_losses.apply_masks(selector_q_values, batch.next_masks).argmax(dim=1)
        if settings.support is not None:
            means = rules.td_target(batch.rewards, batch.discounts, torch_losses.select_actions(next_q, next_actions))
            excess = (means - means.clamp(atoms[0], atoms[-1])).abs().max() / (atoms[-1] - atoms[0])
            self.support_excess.clamp_(min=excess)  # type: ignore[union-attr]
        next_probabilities = torch_losses.select_actions(probabilities, next_actions)
        return torch_losses.project_distributions(next_probabilities, batch.rewards, batch.discounts, atoms)

    def apply_update(
        self, batch: Batch, targets: Array, weights: Array, settings: Settings, compute_loss: LossFunction
    ) -> UpdateResult:
        targets, optimizers = to_device(targets, self.device), [self.policy.optimizer]
        with self.lock, th.enable_grad():
            self._set_training_mode(True)
            try:
                if self._supports:
                    logits = self._forward_logits(self._online, batch.observations)
                    logits = torch_losses.select_actions(logits, batch.actions)
                    losses, errors = torch_losses.compute_distribution_loss(logits, targets)
                    estimates = logits.detach().softmax(dim=1) @ self._supports[0]
                else:
                    q_values = torch_losses.apply_masks(self._forward(self._online, batch.observations), batch.masks)
                    estimates = torch_losses.select_actions(q_values.detach(), batch.actions)
                    errors = (
                        (estimates - targets).abs() if self.scale is None else (estimates - targets).abs() / self.scale
                    )
                    losses, auxiliary_optimizers = compute_loss(q_values, targets, batch)
                    optimizers += auxiliary_optimizers
                is_uniform = weights is get_equal_weights(len(losses))
                loss = (losses if is_uniform else losses * to_device(weights, self.device)).mean()
                parameters = [
                    p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]
                ]
                for parameter in parameters:
                    parameter.grad = None
                (loss if self.scale is None else loss / self.scale[0] ** 2).backward()
                loss = self._apply_gradients(optimizers, parameters, loss.detach(), settings.max_grad_norm)
            finally:
                self._set_training_mode(False)
        if self.device.type == "cpu":
            return loss.item(), estimates.mean().item(), errors
        return loss, estimates.mean(), errors

    def _apply_gradients(
        self,
        optimizers: list[th.optim.Optimizer],
        parameters: list[nn.Parameter],
        loss: th.Tensor,
        max_grad_norm: float | None,
    ) -> th.Tensor:
        """Clip the gradients and step the optimisers. Return ``loss``, or NaN if it or a gradient is not finite."""
        gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
        norm = th.linalg.vector_norm(th.stack(th._foreach_norm(gradients)))
        if self.device.type == "cpu":
            if not (math.isfinite(loss) and math.isfinite(norm)):
                return th.tensor(math.nan)
            if max_grad_norm is not None and float(norm) > max_grad_norm:
                nn.utils.clip_grads_with_norm_(parameters, max_grad_norm, norm)
        else:  # Branching on the norm would wait for the device, so a gradient that is not finite becomes 0.
            is_invalid = ~(loss + norm).isfinite()
            if max_grad_norm is not None:
                nn.utils.clip_grads_with_norm_(parameters, max_grad_norm, norm)
            for gradient in gradients:
                gradient.masked_fill_(is_invalid, 0)
            loss = loss.masked_fill(is_invalid, math.nan)
        for optimizer in optimizers:
            if self.device.type in ("cpu", "cuda") and is_plain_adam(optimizer):
                step_fused_adam(optimizer)
            else:
                optimizer.step()
        return loss

    @th.no_grad()
    def update_target_network(self, tau: float) -> None:
        for old, new in zip(self._target.parameters(), self._online.parameters(), strict=True):
            old.copy_(new if tau == 1 else old.lerp(new, tau))
        for target_buffer, online_buffer in zip(self._target.buffers(), self._online.buffers(), strict=True):
            target_buffer.copy_(online_buffer)


def is_plain_adam(optimizer: th.optim.Optimizer) -> bool:
    """Return whether ``optimizer.step`` would run Adam or AdamW, with no hook and no chosen implementation."""
    if type(optimizer) not in (th.optim.Adam, th.optim.AdamW) or "step" in vars(optimizer):
        return False
    return not any(get_optimizer_hook_tables(optimizer)) and all(
        group["fused"] is group["foreach"] is None and not (group["amsgrad"] or group["differentiable"])
        for group in optimizer.param_groups
    )


@th.no_grad()
def step_fused_adam(optimizer: th.optim.Optimizer) -> None:
    """Do what ``optimizer.step`` does in one pass. On a small network, its wrappers take longer than the step."""
    for group in optimizer.param_groups:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        states = [optimizer.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            # The fused step walks each tensor's memory in order, so all must have the parameter's layout and device.
            if not state or state["exp_avg"].stride() != parameter.stride() or state["step"].device != parameter.device:
                state["step"] = th.as_tensor(state.get("step", 0), dtype=th.float32, device=parameter.device)
                for key in "exp_avg", "exp_avg_sq":
                    state[key] = th.empty_like(parameter).copy_(state.get(key, 0))
        first, second, steps = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step"))
        options = {name: group[name] for name in _ADAM_OPTIONS} | dict(
            zip(("beta1", "beta2"), group["betas"], strict=True)
        )
        adam(parameters, [parameter.grad for parameter in parameters], first, second, [], steps, fused=True, **options)
