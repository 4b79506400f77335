"""Let ``policy.save`` and ``q_net.save`` write files that SB3's own ``load`` opens, despite the added layers.

SB3 rebuilds a saved policy from its constructor's arguments, which cannot describe those layers. So the file holds a
policy whose features extractor is the whole network, followed by a layer that changes nothing.
"""

from copy import deepcopy
from functools import partial
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from ..callbacks.support.isolation import fork_rng
from .serialization import File, open_destination


class WholeNetwork(BaseFeaturesExtractor):
    """A features extractor whose features are the Q-values."""

    def __init__(self, observation_space: spaces.Space, layers: nn.Module, n_actions: int) -> None:
        super().__init__(observation_space, n_actions)
        self.layers = deepcopy(layers)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.layers(observations)


def make_loadable(policy: DQNPolicy) -> None:
    """Give ``policy`` and its two networks a ``save`` of that kind."""
    for name in "", "q_net", "q_net_target":
        vars(policy.get_submodule(name))["save"] = partial(_save_network, policy, name)


def _save_network(policy: DQNPolicy, name: str, path: File) -> None:
    def get_layers(network_name: str) -> nn.Module:
        network = getattr(policy, network_name)
        return nn.Sequential(network.features_extractor, *network.q_net)

    n_actions = int(policy.action_space.n)  # type: ignore[attr-defined]
    arguments: dict[str, Any] = policy._get_constructor_parameters() | {
        "net_arch": [],
        "lr_schedule": DQNPolicy._dummy_schedule,
        "features_extractor_class": WholeNetwork,
        "features_extractor_kwargs": {"layers": get_layers("q_net"), "n_actions": n_actions},
    }
    with fork_rng(0):
        plain = type(policy)(**arguments)
    for network_name in "q_net", "q_net_target":
        network = getattr(plain, network_name)
        network.features_extractor.layers.load_state_dict(get_layers(network_name).state_dict())
        nn.init.eye_(network.q_net[0].weight)
        nn.init.zeros_(network.q_net[0].bias)
    with open_destination(path, "") as file:
        plain.get_submodule(name).save(file)  # type: ignore[operator]
