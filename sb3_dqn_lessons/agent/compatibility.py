"""Decide whether the compiled engine can run a policy, and detect changes that could alter the answer."""

from operator import attrgetter, call

import torch as th
from stable_baselines3.dqn.policies import DQNPolicy
from torch.nn.modules import module as torch_modules
from torch.optim import optimizer as torch_optimizers
from torch.utils.hooks import RemovableHandle

from .compiled import jit
from .network_spec import UnsupportedNetworkError, overrides_action_selection, read_network

_get_policy_attributes = attrgetter("optimizer", "__class__.predict", "__class__._predict")
_get_network_attributes = attrgetter("__class__.forward", "normalize_images")
_get_requires_grad = attrgetter("requires_grad")


def find_unsupported_feature(policy: DQNPolicy) -> str | None:
    """Return why the compiled engine would not compute what torch does for ``policy``, or ``None``."""
    if jit.DISABLED:
        return "NUMBA_DISABLE_JIT is set"
    if policy.device.type != "cpu":
        return f"the model is on {policy.device}, not the CPU"
    if overrides_action_selection(policy):
        return f"{type(policy).__name__} overrides action selection"
    try:
        read_network(policy.q_net), read_network(policy.q_net_target)
    except UnsupportedNetworkError as reason:
        return str(reason)
    online, target = (list(network.parameters()) for network in (policy.q_net, policy.q_net_target))
    if str(policy.q_net) != str(policy.q_net_target) or [p.shape for p in online] != [p.shape for p in target]:
        return "the target network has other layers than the online one"
    if not set(online).isdisjoint(target):
        return "the target network shares parameters with the online one"
    if any(p.dtype != th.float32 or p.is_shared() for p in online + target):
        return "parameters are not float32, or are in shared memory"
    if any(get_hook_tables(policy)):
        return "the network or the optimiser has hooks"
    return _find_unsupported_optimizer_feature(policy.optimizer, online)


def _find_unsupported_optimizer_feature(optimizer: th.optim.Optimizer, parameters: list[th.nn.Parameter]) -> str | None:
    if type(optimizer) not in (th.optim.Adam, th.optim.AdamW) or "step" in vars(optimizer):
        return f"the optimiser is {type(optimizer).__name__}, or has been wrapped, and is not plain Adam or AdamW"
    group = optimizer.param_groups[0]
    if len(optimizer.param_groups) > 1 or list(map(id, group["params"])) != list(map(id, parameters)):
        return "the optimiser does not hold exactly the network's parameters, in one group"
    if options := [name for name in ("amsgrad", "maximize", "capturable", "differentiable") if group[name]]:
        return f"Adam uses {', '.join(options)}"
    if group["weight_decay"] and not group["decoupled_weight_decay"]:
        return "Adam uses a weight_decay that is not AdamW's"
    if group["eps"] < 1e-12:
        return "Adam's eps is below 1e-12"
    counts = {float(optimizer.state.get(p, {}).get("step", 0)) for p in parameters}
    if not all(p.requires_grad for p in parameters) or len(counts) > 1:
        return "some parameters are frozen, or have been"
    return None


def get_hook_tables(policy: DQNPolicy) -> list[dict]:
    """Return the dicts in which torch registers hooks on modules, parameters and optimisers."""
    names = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    return [
        *(getattr(module, name) for module in policy.modules() for name in names),
        *(table or {} for p in policy.parameters() for table in (p._backward_hooks, p._post_accumulate_grad_hooks)),
        *(getattr(torch_modules, f"_global{name}") for name in names),
        *get_optimizer_hook_tables(policy.optimizer),
    ]


def get_optimizer_hook_tables(optimizer: th.optim.Optimizer) -> list[dict]:
    """Return the dicts in which torch registers hooks on ``optimizer.step``."""
    tables: list[dict] = [torch_optimizers._global_optimizer_pre_hooks, torch_optimizers._global_optimizer_post_hooks]
    return tables + [
        getattr(optimizer, name, {}) for name in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
    ]


class ModelSignature:
    """A record of a policy's structure. In-place changes of tensor values are not part of it, and need no new engine.

    :param tracks_optimizer_state: The engine holds the optimiser's state tensors, so replacing one is a change.
    """

    def __init__(self, policy: DQNPolicy, tracks_optimizer_state: bool) -> None:
        optimizer, modules = policy.optimizer, list(policy.modules())
        self.policy, self._online, self._target, self._optimizer = policy, policy.q_net, policy.q_net_target, optimizer
        self._trained = list(policy.q_net.parameters())
        self._address_getters = [tensor.data_ptr for tensor in (*policy.parameters(), *policy.buffers())]
        # Replacing a method on an instance, or removing a hook, changes the length of one of these.
        self._sized = [*map(vars, modules), vars(optimizer), optimizer.param_groups]
        self._sized += filter(None, get_hook_tables(policy))
        self._tables: list[dict] = [
            table for module in modules for table in (module._modules, module._parameters, module._buffers) if table
        ]
        self._tables += [vars(module) for module in modules if isinstance(module, th.nn.LeakyReLU | th.nn.LayerNorm)]
        if tracks_optimizer_state:
            self._tables += [optimizer.state, *optimizer.state.values()]
        self._tables.append(optimizer.param_groups[0])
        self._table_copies = [dict(table) for table in self._tables]
        self._values = self._read_values()

    def _read_values(self) -> tuple[object, ...]:
        return (
            RemovableHandle.next_id,  # counts the hooks of every kind that have been registered
            _get_policy_attributes(self.policy),
            _get_network_attributes(self._online),
            _get_network_attributes(self._target),
            id(self._optimizer.state),
            id(self._optimizer.param_groups[0]),
            tuple(map(len, self._sized)),
            tuple(map(call, self._address_getters)),
            tuple(map(_get_requires_grad, self._trained)),
        )

    def matches_policy(self) -> bool:
        """Return whether nothing in the policy has been replaced, frozen or hooked."""
        self._table_copies[-1]["lr"] = self._tables[-1].get("lr")
        try:
            return self._read_values() == self._values and self._tables == self._table_copies
        except RuntimeError:  # a replaced tensor was compared with the old one element by element
            return False
