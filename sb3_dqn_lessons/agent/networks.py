"""Layers that the switches add to a policy's Q-network, and the initialisations.

They go into the network after SB3 has built it, so they work with any policy class and no model file names them.
"""

import math
from collections.abc import Callable

import torch as th
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from stable_baselines3.dqn.policies import QNetwork
from torch import nn

OUTPUT_INIT_SCALE = 0.01
INPUT_CLIP = 10.0  # An input that leaves its known range is clipped to this until the statistics are updated.


class ScaleInputs(nn.Module):
    """Standardise each input. The statistics are a buffer, so they are saved with the weights.

    :param is_running: The statistics are updated throughout the run. If false they are the warm-up's, with no clip.
    """

    scaling: th.Tensor
    fitted: th.Tensor

    def __init__(self, n_inputs: int, is_running: bool) -> None:
        super().__init__()
        self.clip, self.scales_one_hots = INPUT_CLIP if is_running else math.inf, not is_running
        self.register_buffer("scaling", th.stack([th.zeros(n_inputs), th.ones(n_inputs)]))
        self.register_buffer("fitted", th.tensor(False))

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return ((inputs - self.scaling[0]) / self.scaling[1]).clamp(-self.clip, self.clip)


class ScaleOutputs(nn.Module):
    """Turn the network's outputs, which are in units of a typical reward, into the environment's units."""

    unit: th.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("unit", th.ones(1))

    def forward(self, outputs: th.Tensor) -> th.Tensor:
        return outputs * self.unit


class Dueling(nn.Module):
    """Q = V + A - mean(A), atom by atom. The layer before gives each action's advantage, and last the state's value."""

    def __init__(self, n_atoms: int) -> None:
        super().__init__()
        self.n_atoms = n_atoms

    def forward(self, streams: th.Tensor) -> th.Tensor:
        streams = streams.unflatten(1, (-1, self.n_atoms))
        advantages, value = streams[:, :-1], streams[:, -1:]
        return (value + advantages - advantages.mean(dim=1, keepdim=True)).flatten(1)


class Expectation(nn.Module):
    """Turn the logits of each action's return distribution into its mean, the Q-value."""

    atoms: th.Tensor

    def __init__(self, n_atoms: int, low: float, high: float) -> None:
        super().__init__()
        self.register_buffer("atoms", th.linspace(low, high, n_atoms))

    def forward(self, logits: th.Tensor) -> th.Tensor:
        return logits.unflatten(1, (-1, len(self.atoms))).softmax(dim=2) @ self.atoms


def add_layers(
    network: QNetwork,
    *,
    scale_inputs: bool | str,
    layer_norm: bool,
    dueling: bool,
    n_atoms: int,
    support: tuple[float, float] | None,
    scale_rewards: bool,
    make_output_layer: Callable[[nn.Linear, int], nn.Module],
) -> None:
    """Add the chosen layers to ``network``.

    :param n_atoms: The size of each return distribution, or 1 for plain Q-values.
    :param support: The lowest and highest atom. ``None`` starts from almost nothing, to be widened by the rewards.
    :param make_output_layer: Returns a layer like the given one, with the given number of outputs.
    """
    *hidden, last = list(getattr(network, "q_net", [])) or [None]
    if not isinstance(last, nn.Linear):
        raise ValueError(
            "The switches that add layers need a Q-network whose `q_net` is a Sequential that ends in a Linear layer, "
            "as in SB3's policies. Put your own layers in a features extractor."
        )
    layers: list[nn.Module] = [ScaleInputs(network.features_dim, scale_inputs is True)] if scale_inputs else []
    for layer in hidden:
        layers.append(layer)
        if layer_norm and isinstance(layer, nn.Linear):
            layers.append(nn.LayerNorm(layer.out_features))
    if dueling or n_atoms > 1:
        last = make_output_layer(last, (last.out_features + dueling) * n_atoms)
    layers.append(last)
    if dueling:
        layers.append(Dueling(n_atoms))
    if n_atoms > 1:  # a distribution has no need of a unit, since its atoms are already the environment's returns
        layers.append(Expectation(n_atoms, *(support or (0.0, 1e-6))))
    elif scale_rewards:
        layers.append(ScaleOutputs())
    network.q_net = nn.Sequential(*layers).to(network.device)


def apply_he_init(network: QNetwork) -> None:
    """Sample the weights of SB3's layers from N(0, 2 / fan_in), and set their biases to 0.

    The user's features extractor, layer classes and frozen layers keep their values, which may be pretrained.
    """
    extractor = network.features_extractor
    skipped = set() if type(extractor) in (NatureCNN, CombinedExtractor) else set(extractor.modules())
    for layer in network.modules():
        is_stock = type(layer) in (nn.Linear, nn.Conv2d) and layer not in skipped
        if is_stock and isinstance(layer, nn.Linear | nn.Conv2d) and layer.weight.requires_grad:
            weight = layer.weight.data  # sampled on the CPU, so that the device does not change the values
            weight.copy_(th.empty_like(weight, device="cpu").normal_(std=math.sqrt(2 / weight[0].numel())))
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def shrink_output_layer(network: QNetwork) -> None:
    """Scale down the last linear layer. Its random differences between actions take many target updates to fade."""
    layer = find_layer(network, nn.Linear)
    if layer is None:
        raise ValueError(f"small_output_init=True needs a Q-network with a Linear output layer, got {network}.")
    for parameter in layer.parameters():
        parameter.data.mul_(OUTPUT_INIT_SCALE)


def unwrap_compiled[Module: nn.Module](module: Module) -> Module:
    """Return the module that ``torch.compile`` has wrapped, or else ``module``."""
    return getattr(module, "_orig_mod", module)


def find_layer[Module: nn.Module](network: nn.Module, kind: type[Module]) -> Module | None:
    """Return the last layer of that kind in ``network``."""
    return next((layer for layer in reversed(list(network.modules())) if isinstance(layer, kind)), None)


def overrides_method(instance: object, stock: type, *names: str) -> bool:
    """Return whether a subclass, or an assignment to ``instance``, has replaced one of these methods of ``stock``."""
    return any(getattr(getattr(instance, name), "__func__", None) is not getattr(stock, name) for name in names)
