"""Train, save and restore the modules, parameters and optimisers that a subclass keeps as attributes."""

import copy
from collections.abc import Mapping
from typing import Any

import torch as th
from torch import nn
from torch.optim import Optimizer

type Auxiliary = nn.Module | nn.Parameter | Optimizer

_TYPES = nn.Module, nn.Parameter, Optimizer
_SB3_ATTRIBUTES = "policy", "q_net", "q_net_target", "policy_kwargs"


def find_auxiliaries(attributes: Mapping[str, object]) -> dict[str, Auxiliary]:
    """Return the torch objects among a model's ``attributes``, other than its policy, by a path such as ``heads.0``."""
    found: dict[str, Auxiliary] = {}
    for name, value in attributes.items():
        if name in _SB3_ATTRIBUTES:
            continue
        if issubclass(type(value), _TYPES):  # several times as fast as `isinstance`, which nn.Parameter overrides
            found[name] = value  # type: ignore[assignment]
        elif type(value) in (list, tuple, dict) and value:
            items = value.items() if isinstance(value, dict) else enumerate(value)  # type: ignore[arg-type]
            if isinstance(next(iter(value.values() if isinstance(value, dict) else value)), _TYPES):  # type: ignore[call-overload]
                found |= {f"{name}.{key}": item for key, item in items if isinstance(item, _TYPES)}
    return found


def get_attribute_name(path: str) -> str:
    """Return the model's attribute that ``path`` starts from."""
    return path.partition(".")[0]


def _find_parameters(objects: Mapping[str, Auxiliary]) -> dict[str, nn.Parameter]:
    parameters: dict[str, nn.Parameter] = {}
    for path, value in objects.items():
        if isinstance(value, nn.Module):
            parameters |= {f"{path}.{name}": parameter for name, parameter in value.named_parameters()}
        elif isinstance(value, nn.Parameter):
            parameters[path] = value
    return parameters


def _get_optimized(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def find_optimizers_to_step(attributes: Mapping[str, Any], losses: th.Tensor) -> list[Optimizer]:
    """Return the attribute optimisers that share no parameter with the policy's, which ``losses`` may train too.

    Raise ``ValueError`` if ``losses`` depends on a trainable parameter that no optimiser holds.
    """
    if not (objects := find_auxiliaries(attributes)):
        return []
    policy_optimizer = attributes["policy"].optimizer
    optimizers = list(dict.fromkeys(value for value in objects.values() if isinstance(value, Optimizer)))
    optimized = {parameter for item in (policy_optimizer, *optimizers) for parameter in _get_optimized(item)}
    unheld = {path: p for path, p in _find_parameters(objects).items() if p.requires_grad and p not in optimized}
    gradients = (
        th.autograd.grad(losses.sum(), [*unheld.values()], retain_graph=True, allow_unused=True) if unheld else ()
    )
    for path, gradient in zip(unheld, gradients, strict=True):
        if gradient is not None:
            raise ValueError(
                f"compute_loss depends on self.{get_attribute_name(path)}, but no optimiser holds its parameters, so "
                "it would never learn. Keep an optimiser for it as an attribute, or call its requires_grad_(False)."
            )
    policy_parameters = set(_get_optimized(policy_optimizer))
    return [optimizer for optimizer in optimizers if policy_parameters.isdisjoint(_get_optimized(optimizer))]


def get_stored_auxiliaries(attributes: Mapping[str, Any]) -> dict[str, object]:
    """Return what a model file holds for those objects: copies on the CPU, and each optimiser's parameters by name.

    SB3 pickles each attribute separately, which leaves an optimiser with copies of its parameters.
    """
    if not (objects := find_auxiliaries(attributes)):
        return {"_optimizer_parameters": {}}
    parameters = _find_parameters(objects | {"policy": attributes["policy"]})
    paths = {parameter: path for path, parameter in parameters.items()}
    optimizers = {path: value for path, value in objects.items() if isinstance(value, Optimizer)}
    links = {path: [paths.get(p) for p in _get_optimized(value)] for path, value in optimizers.items()}

    tensors = [buffer for value in objects.values() if isinstance(value, nn.Module) for buffer in value.buffers()]
    tensors += [t for item in optimizers.values() for state in item.state.values() for t in state.values()]
    on_cpu: dict[int, object] = {id(t): t.cpu() for t in tensors if isinstance(t, th.Tensor)}
    on_cpu |= {id(p): nn.Parameter(p.detach().cpu(), p.requires_grad) for p in paths}
    names = set(map(get_attribute_name, objects))
    return {"_optimizer_parameters": links} | {name: copy.deepcopy(attributes[name], on_cpu) for name in names}


def restore_auxiliaries(attributes: Mapping[str, Any], stored: Mapping[str, Any], device: th.device) -> None:
    """Give a loaded model's objects, which its ``_setup_model`` may have built again, their ``stored`` state."""
    objects = find_auxiliaries(attributes)
    pairs = {path: (objects[path], saved) for path, saved in find_auxiliaries(stored).items() if path in objects}
    for current, saved in pairs.values():
        if isinstance(current, nn.Module) and isinstance(saved, nn.Module):
            current.to(device).load_state_dict(saved.state_dict())
        elif isinstance(current, nn.Parameter) and isinstance(saved, nn.Parameter):
            current.data = saved.data.to(device)
    parameters = _find_parameters(objects | {"policy": attributes["policy"]})
    links = stored.get("_optimizer_parameters", {})
    for path, (current, saved) in pairs.items():
        if isinstance(current, Optimizer) and isinstance(saved, Optimizer):
            linked = iter(links.get(path, ()))
            for group in current.param_groups:
                group["params"] = [parameters.get(next(linked, None), old) for old in group["params"]]  # type: ignore[arg-type]
            current.load_state_dict(saved.state_dict())
