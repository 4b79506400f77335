"""Describe a Q-network as a list of operations, for the choice of engine, the compiled engine and the export."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from torch import nn

from .networks import Dueling, Expectation, ScaleInputs, ScaleOutputs, overrides_method
from .observations import Observations

type Activation = Literal["relu", "leaky_relu", "tanh"]
ACTIVATIONS: dict[type, Activation] = {nn.ReLU: "relu", nn.LeakyReLU: "leaky_relu", nn.Tanh: "tanh"}


class UnsupportedNetworkError(ValueError):
    """The network is more than a plain MLP. The message says how."""


@dataclass(frozen=True)
class InputSpec:
    """An observation, or one entry of a dict of them.

    :param classes: For each of its numbers, how many classes it is one-hot encoded into; 0 for a plain number.
    :param is_image: Its numbers are divided by 255.
    """

    key: str | None
    space: spaces.Space
    classes: np.ndarray
    is_image: bool

    def get_part(self, observations: Observations) -> np.ndarray:
        """Return this input's part of a batch."""
        return observations[self.key] if isinstance(observations, dict) else observations  # type: ignore[index]

    def get_rows(self, observations: Observations) -> np.ndarray:
        """Return that part as float32, with a row per observation."""
        part = self.get_part(observations)
        rows = part.astype(np.float32, order="C").reshape(len(part), len(self.classes))
        return rows / np.float32(255) if self.is_image else rows


class Layer(NamedTuple):
    """A linear layer, and the LayerNorm between it and its activation."""

    linear: nn.Linear
    norm: nn.LayerNorm | None


@dataclass(frozen=True)
class MLPSpec:
    """A network's operations, in the order that they apply. The activation follows every layer but the last."""

    inputs: list[InputSpec]
    scale_inputs: ScaleInputs | None
    layers: list[Layer]
    norm_eps: float
    activation: Activation
    negative_slope: float
    dueling: Dueling | None
    expectation: Expectation | None
    scale_outputs: ScaleOutputs | None


def overrides_action_selection(policy: DQNPolicy) -> bool:
    """Return whether the policy's greedy action may be something other than that of the highest Q-value."""
    return overrides_method(policy, DQNPolicy, "predict", "_predict", "obs_to_tensor") or overrides_method(
        policy.q_net, QNetwork, "_predict"
    )


def read_network(network: QNetwork) -> MLPSpec:
    """Return the operations of ``network``, or raise :class:`UnsupportedNetworkError`."""
    if overrides_method(network, QNetwork, "forward", "extract_features") or type(network.q_net) is not nn.Sequential:
        raise UnsupportedNetworkError(f"the Q-network ({type(network).__name__}) overrides forward")
    for module in network.modules():
        if "forward" in vars(module):
            raise UnsupportedNetworkError(f"the forward pass of a {type(module).__name__} has been replaced")
        if module._forward_hooks or module._forward_pre_hooks:
            raise UnsupportedNetworkError("the network has hooks")
    inputs, remaining = _read_inputs(network), list(network.q_net)

    def pop_layer[Module: nn.Module](kind: type[Module]) -> Module | None:
        return remaining.pop(0) if remaining and type(remaining[0]) is kind else None  # type: ignore[return-value]

    scale_inputs, layers, activations = pop_layer(ScaleInputs), [], set()
    while linear := pop_layer(nn.Linear):
        layers.append(Layer(linear, pop_layer(nn.LayerNorm)))
        if not remaining or type(remaining[0]) not in ACTIVATIONS:
            break
        activations.add((ACTIVATIONS[type(remaining[0])], float(getattr(remaining.pop(0), "negative_slope", 0))))
    dueling, expectation, scale_outputs = pop_layer(Dueling), pop_layer(Expectation), pop_layer(ScaleOutputs)
    if remaining:
        raise UnsupportedNetworkError(
            f"the network has a {type(remaining[0]).__name__}, where only Linear, LayerNorm and then ReLU, LeakyReLU "
            "or Tanh can follow each other"
        )
    if linear is None or layers[-1].norm or (expectation and scale_outputs):
        raise UnsupportedNetworkError("the network does not end in a Linear layer")
    epsilons = {norm.eps for _, norm in layers if norm}
    if len(activations) > 1 or len(epsilons) > 1 or any(negative_slope < 0 for _, negative_slope in activations):
        raise UnsupportedNetworkError(
            "the layers differ in their activation or LayerNorm, or the activation is not increasing"
        )
    activation, negative_slope = activations.pop() if activations else ("relu", 0.0)
    eps = max(epsilons, default=0.0)
    spec = MLPSpec(inputs, scale_inputs, layers, eps, activation, negative_slope, dueling, expectation, scale_outputs)
    _check_shapes(spec, network)
    return spec


def find_one_hot_units(network: QNetwork) -> list[int]:
    """Return the inputs of the network's MLP that one-hot encode a discrete observation, where that is known."""
    try:
        classes = np.concatenate([part.classes for part in _read_inputs(network)])
    except UnsupportedNetworkError:
        return []
    return np.flatnonzero(classes.repeat(np.maximum(classes, 1))).tolist()


def _read_inputs(network: QNetwork) -> list[InputSpec]:
    space, extractor = network.observation_space, network.features_extractor
    parts: list[tuple[str | None, spaces.Space, nn.Module]]
    if type(extractor) is CombinedExtractor and isinstance(space, spaces.Dict):
        parts = [(key, space[key], module) for key, module in extractor.extractors.items()]
    else:
        parts = [(None, space, extractor.flatten if type(extractor) is FlattenExtractor else extractor)]
    inputs = []
    for key, part, module in parts:
        if type(module) is not nn.Flatten:
            raise UnsupportedNetworkError(
                f"the features extractor is a {type(module).__name__}, which does more than flatten"
            )
        if isinstance(part, spaces.Box | spaces.MultiBinary):
            classes = np.zeros(math.prod(part.shape), np.int64)
        elif isinstance(part, spaces.Discrete | spaces.MultiDiscrete):
            classes = np.ravel(part.n if isinstance(part, spaces.Discrete) else part.nvec).astype(np.int64)
        else:
            raise UnsupportedNetworkError(f"the observation space has a {type(part).__name__}")
        inputs.append(InputSpec(key, part, classes, network.normalize_images and is_image_space(part)))
    return inputs


def _check_shapes(spec: MLPSpec, network: QNetwork) -> None:
    """The compiled engine trusts these shapes, and would otherwise read beyond its arrays."""
    width = sum(int(np.maximum(part.classes, 1).sum()) for part in spec.inputs)
    has_valid_shapes = spec.scale_inputs is None or spec.scale_inputs.scaling.shape == (2, width)
    tensors: list[object] = []
    for linear, norm in spec.layers:
        vectors = [linear.bias] if norm is None else [linear.bias, norm.weight, norm.bias]
        has_valid_shapes &= linear.weight.shape[1:] == (width,)
        width = len(linear.weight)
        if any(vector is None for vector in vectors):
            raise UnsupportedNetworkError("a layer has no bias")
        has_valid_shapes &= all(vector.shape == (width,) for vector in vectors)
        tensors += [linear.weight, *vectors]
    n_atoms = len(spec.expectation.atoms) if spec.expectation else 1
    has_valid_shapes &= spec.dueling is None or spec.dueling.n_atoms == n_atoms
    if not has_valid_shapes or width != (int(network.action_space.n) + (spec.dueling is not None)) * n_atoms:
        raise UnsupportedNetworkError("the layers' sizes do not fit each other, the observations or the actions")
    if list(map(id, tensors)) != list(map(id, network.parameters())):
        raise UnsupportedNetworkError("layers share parameters, or the network has extra ones")
