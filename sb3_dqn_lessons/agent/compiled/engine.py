"""The engine for MLPs with Adam on the CPU. It computes in the very memory that torch's tensors point to."""

import math

import numpy as np
import torch as th
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from ..action_masks import apply_masks
from ..interfaces import Array, Batch, LossFunction, Scalar, Settings, UpdateResult
from ..network_spec import MLPSpec
from ..networks import Expectation, find_layer
from ..observations import Observations
from ..replay import to_numpy
from . import adam, batches, fused, mlp
from .jit import skip_type_check

_FLOAT32 = np.dtype(np.float32)
_forward, _backward, _step = (
    skip_type_check(mlp.forward),
    skip_type_check(mlp.backward),
    skip_type_check(adam.apply_step),
)
_compute_td_targets = skip_type_check(batches.compute_td_targets)
_predict_outputs, _fit_targets = skip_type_check(fused.predict_outputs), skip_type_check(fused.fit_targets)


def _allocate_zeros(*shape: int) -> np.ndarray:
    return th.zeros(shape, dtype=th.float32, device="cpu").numpy()  # torch aligns memory to cache lines


def _split_into_views(flat: np.ndarray, like: list[nn.Parameter]) -> list[th.Tensor]:
    pieces = np.split(flat, np.cumsum([parameter.numel() for parameter in like]))
    return [th.from_numpy(piece).view(parameter.shape) for piece, parameter in zip(pieces, like, strict=False)]


def _build_net(spec: MLPSpec) -> tuple[mlp.Net, int]:
    """Return the network as the kernels take it, and how many rows of activations a block needs."""
    n_inputs = spec.layers[0].linear.weight.shape[1]
    layout, row, position = [[n_inputs, 0, 0, 0]], n_inputs, 0
    for linear, norm in spec.layers:
        units = len(linear.weight)
        layout.append([units, row, position, 0 if norm is None else row + units])
        row += units if norm is None else 2 * units + 1
        position += linear.weight.numel() + (units if norm is None else 3 * units)

    classes = np.concatenate([part.classes for part in spec.inputs])
    widths = np.maximum(classes, 1)
    first_units = widths.cumsum() - widths
    scaler = spec.scale_inputs
    all_dense = scaler is not None and scaler.scales_one_hots
    return mlp.Net(
        layout=np.array(layout, np.int64),
        columns=np.stack([first_units, classes], axis=1),
        dense=np.arange(n_inputs) if all_dense else first_units[classes == 0],
        scaling=scaler.scaling.numpy() if scaler else np.array([[0], [1]], np.float32).repeat(n_inputs, axis=1),
        output_scale=spec.scale_outputs.unit.numpy() if spec.scale_outputs else np.ones(1, np.float32),
        clip=np.float32(scaler.clip if scaler else np.inf),
        tanh=spec.activation == "tanh",
        negative_slope=np.float32(spec.negative_slope),
        norm_eps=np.float32(spec.norm_eps),
        dueling_atoms=spec.dueling.n_atoms if spec.dueling else 0,
    ), row


def _share_memory(policy: DQNPolicy) -> tuple[np.ndarray, np.ndarray]:
    """Move the weights, gradients and Adam's state into flat arrays, and point torch's tensors at those."""
    online, target = list(policy.q_net.parameters()), list(policy.q_net_target.parameters())
    state, counts = (
        _allocate_zeros(5, math.ceil(sum(parameter.numel() for parameter in online) / 16) * 16),
        _allocate_zeros(len(online)),
    )
    weights, gradients, first, second, target_weights = (_split_into_views(row, online) for row in state)
    for parameter, view in zip(online + target, weights + target_weights, strict=True):
        parameter.data = view.copy_(parameter.data)
    for i, parameter in enumerate(online):
        parameter.grad = gradients[i] if parameter.grad is None else gradients[i].copy_(parameter.grad)
        moments = policy.optimizer.state[parameter]
        count = th.from_numpy(counts[i : i + 1]).view(())
        for key, view in ("step", count), ("exp_avg", first[i]), ("exp_avg_sq", second[i]):
            moments[key] = view.copy_(th.as_tensor(moments.get(key, 0)))
    return state, counts


class CompiledEngine:
    """An :class:`..interfaces.Engine` for a policy in which ``find_unsupported_feature`` finds nothing.

    A kernel holds the interpreter's lock from start to end, so other threads cannot disturb it.
    """

    name = "compiled"
    support_excess: Scalar = 0.0

    def __init__(self, policy: DQNPolicy, spec: MLPSpec) -> None:
        self._inputs, self.group = spec.inputs, policy.optimizer.param_groups[0]
        self._atoms: np.ndarray | None = None
        if spec.expectation and (target_layer := find_layer(policy.q_net_target, Expectation)):
            from . import categorical  # compiled only for those who use it

            self._categorical = categorical
            self._atoms, self._target_atoms = spec.expectation.atoms.numpy(), target_layer.atoms.numpy()
        self.net, n_rows = _build_net(spec)
        units = self.net.layout[1:, mlp.UNITS]
        self.n_outputs = int(units[-1]) - self.net.dueling_atoms
        blocks = (_allocate_zeros(1, n_rows, size) for size in (mlp.BLOCK, mlp.BLOCK, 1))
        self._work = mlp.Workspace._make(
            [*_share_memory(policy), *blocks, _allocate_zeros(3, max(*units, mlp.BLOCK), mlp.BLOCK)]
        )
        self._bundle = fused.make_network_bundle(self.net, self._work)
        self._online, self._target = self._work.state[adam.PARAMETERS], self._work.state[adam.TARGET]
        # Rows with these strides are ready for the network as they are.
        self.reads_buffer_rows = self._inputs[0].key is None and not self._inputs[0].is_image
        self.supports_fusion = self.reads_buffer_rows and self._atoms is None
        self._strides = (4 * len(self.net.columns), 4) if self.reads_buffer_rows else None

    def _to_rows(self, observations: Observations) -> np.ndarray:
        is_float32 = type(observations) is np.ndarray and observations.dtype is _FLOAT32
        if is_float32 and observations.strides == self._strides:  # type: ignore[union-attr]
            return observations  # type: ignore[return-value]
        if self.reads_buffer_rows:
            return observations.astype(_FLOAT32, order="C").reshape(len(observations), len(self.net.columns))  # type: ignore[union-attr]
        return np.concatenate([part.get_rows(observations) for part in self._inputs], axis=1)

    def _forward(self, observations: Observations, target: bool) -> np.ndarray:
        rows = self._to_rows(observations)
        outputs = np.empty((len(rows), self.n_outputs), _FLOAT32)
        _predict_outputs(self._bundle, outputs, rows, adam.TARGET if target else adam.PARAMETERS)
        return outputs

    def reserve_workspace(self, batch_size: int) -> fused.NetworkBundle:
        """Return the network and its arrays, with space for the activations of such a batch."""
        kept = self._work.kept
        if batch_size > len(kept) * mlp.BLOCK:
            self._work = self._work._replace(kept=_allocate_zeros(math.ceil(batch_size / mlp.BLOCK), *kept.shape[1:]))
            self._bundle = fused.make_network_bundle(self.net, self._work)
        return self._bundle

    def get_adam_settings(self, max_grad_norm: float | None) -> adam.Adam:
        """Return the optimiser's current settings, in a plain tuple, which is quicker to make."""
        group = self.group
        beta1, beta2 = group["betas"]
        limit = math.inf if max_grad_norm is None else max_grad_norm
        return beta1, beta2, group["eps"], group["weight_decay"], limit  # type: ignore[return-value]

    def predict_q_values(self, observations: Observations, target: bool = False) -> np.ndarray:
        outputs = self._forward(observations, target)
        return outputs if self._atoms is None else self._categorical.compute_expected_values(outputs, self._atoms)

    def convert_batch(self, batch: Batch) -> Batch:
        return to_numpy(batch)

    def compute_targets(self, batch: Batch, settings: Settings) -> np.ndarray:
        atoms, rewards, discounts = self._atoms, batch.rewards, batch.discounts
        outputs = self._forward(batch.next_observations, settings.target_network)
        selector = self._forward(batch.next_observations, False) if settings.double else outputs
        if atoms is None:
            return _compute_td_targets(rewards, discounts, outputs, apply_masks(selector, batch.next_masks))

        kernels = self._categorical
        if settings.support is None and kernels.expand_support(atoms, rewards, discounts):
            np.copyto(self._target_atoms, atoms)
        next_actions = apply_masks(kernels.compute_expected_values(selector, atoms), batch.next_masks).argmax(axis=1)
        targets, excess = kernels.compute_target_distributions(outputs, next_actions, rewards, discounts, atoms)
        self.support_excess = max(self.support_excess, excess)
        return targets

    def apply_update(
        self, batch: Batch, targets: Array, weights: np.ndarray, settings: Settings, compute_loss: LossFunction
    ) -> UpdateResult:
        assert isinstance(targets, np.ndarray)
        bundle, rows = self.reserve_workspace(len(weights)), self._to_rows(batch.observations)
        step_settings = self.group["lr"], self.get_adam_settings(settings.max_grad_norm)
        if self._atoms is None:
            errors, is_huber = np.empty(len(weights), _FLOAT32), settings.loss == "huber"
            loss, mean_q = _fit_targets(bundle, rows, batch.actions, targets, weights, errors, is_huber, *step_settings)
            return loss, mean_q, errors
        work, outputs = self._work, np.empty((len(rows), self.n_outputs), _FLOAT32)
        _forward(outputs, rows, self._online, work.kept, self.net)
        loss, mean_q, gradient, errors = self._categorical.compute_distribution_loss(
            outputs, batch.actions, targets, weights, self._atoms
        )
        norm = _backward(gradient, self._online, work.state[adam.GRADIENT], work.kept, work.scratch, self.net)
        is_applied = math.isfinite(loss) and _step(work.state, work.counts, norm, *step_settings)
        return loss if is_applied else math.nan, mean_q, errors

    def update_target_network(self, tau: float) -> None:
        if tau == 1:
            self._target[:] = self._online
        else:
            self._target += np.float32(tau) * (self._online - self._target)
