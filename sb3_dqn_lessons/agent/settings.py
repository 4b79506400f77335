"""Each setting once: the values that it can take, and whether it shapes the network."""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from inspect import Parameter
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3 import DQN
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

from ..callbacks.support.checks import check_integer
from ..callbacks.support.inspection import get_parameters
from .checks import check_name, check_number


class Number(NamedTuple):
    """A range of numbers. The upper limits lie far above real use."""

    minimum: float
    maximum: float = math.inf
    optional: bool = False


class Count(NamedTuple):
    """A range of integers."""

    minimum: float
    maximum: float = math.inf


class Setting(NamedTuple):
    """The values that a setting can take. One that shapes the network is fixed when the model is made."""

    values: Number | Count | tuple[bool | str, ...] | None
    shapes_network: bool = False


_BOOLEAN = True, False
_NOT_SETTINGS = {"self", "policy", "env", "_init_setup_model"}
SETTINGS = {
    "replay": Setting(_BOOLEAN),
    "target_network": Setting(_BOOLEAN),
    "double": Setting(_BOOLEAN),
    "munchausen": Setting(_BOOLEAN),
    "loss": Setting(("huber", "mse")),
    "exploration_steps": Setting(Number(1, optional=True)),
    "exploration_episodes": Setting(Number(1, optional=True)),
    "count_based": Setting(_BOOLEAN),
    "persistent": Setting(_BOOLEAN),
    "masked": Setting(_BOOLEAN),
    "he_init": Setting(_BOOLEAN, shapes_network=True),
    "small_output_init": Setting(_BOOLEAN, shapes_network=True),
    "layer_norm": Setting(_BOOLEAN, shapes_network=True),
    "scale_inputs": Setting((*_BOOLEAN, "warm-up"), shapes_network=True),
    "scale_rewards": Setting(_BOOLEAN, shapes_network=True),
    "dueling": Setting(_BOOLEAN, shapes_network=True),
    "prioritized": Setting(_BOOLEAN),
    "priority_alpha": Setting(Number(0, 1)),
    "priority_beta": Setting(Number(0, 1)),
    "distributional": Setting(_BOOLEAN, shapes_network=True),
    "n_atoms": Setting(Count(2, 10**4), shapes_network=True),
    "support": Setting(None, shapes_network=True),
    "initial_n_steps": Setting(Number(1, 10**4, optional=True)),
    "initial_gamma": Setting(Number(0, 1, optional=True)),
    "engine": Setting(("auto", "compiled", "torch")),
    # SB3's own.
    "buffer_size": Setting(Count(1, 10**9)),
    "batch_size": Setting(Count(1, 10**6)),
    "learning_starts": Setting(Number(-math.inf)),
    "gradient_steps": Setting(Count(-math.inf)),
    "target_update_interval": Setting(Number(0)),
    "n_steps": Setting(Count(1, 10**4)),
    "gamma": Setting(Number(0, 1)),
    "tau": Setting(Number(0, 1)),
    "exploration_fraction": Setting(Number(0)),
    "exploration_initial_eps": Setting(Number(0)),
    "exploration_final_eps": Setting(Number(0, 1)),
    "max_grad_norm": Setting(Number(0, optional=True)),
}


@lru_cache(64)
def _get_init_parameters(function: Callable[..., None]) -> list[Parameter]:
    return list(get_parameters(function).values())


def get_constructor_defaults(cls: type) -> dict[str, object]:
    """Return each argument of ``cls`` with its default, those that it passes on through ``**kwargs`` included."""
    defaults: dict[str, object] = {}
    for parent in cls.__mro__:
        if "__init__" in vars(parent):
            accepted = _get_init_parameters(parent.__init__)  # type: ignore[misc]
            named = [p for p in accepted if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
            defaults = {p.name: None if p.default is p.empty else p.default for p in named} | defaults
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted):
                break
    return {name: value for name, value in defaults.items() if name not in _NOT_SETTINGS}


def get_setting_names(cls: type[DQN]) -> set[str]:
    """Return the names of the settings that a model of ``cls`` has, whether or not its own constructor takes them."""
    return {name for parent in cls.__mro__ if issubclass(parent, DQN) for name in get_constructor_defaults(parent)}


def to_builtin(value: object) -> object:
    """Return ``value`` with Python's numbers in place of NumPy's, which SB3 and torch cannot always save and load."""
    if isinstance(value, np.generic | np.ndarray) and not value.ndim:
        return value.item()
    if type(value) is dict:
        return {key: to_builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and type(value) in (list, tuple):
        return type(value)(map(to_builtin, value))
    return value


def normalize_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``settings`` in the types that SB3 takes, with new dicts and lists, since SB3 writes into them."""
    result: dict[str, Any] = {name: to_builtin(value) for name, value in settings.items()}
    for name, (values, _) in SETTINGS.items():
        value = result[name]
        if isinstance(values, Count):
            result[name] = check_integer(name, value, values.minimum, values.maximum)
        elif not isinstance(values, Number | None) and isinstance(value, int) and value in values:
            result[name] = bool(value)
    for name in "policy_kwargs", "replay_buffer_kwargs":
        result[name] = dict(result[name])
    for parent, name in (result, "support"), (result["policy_kwargs"], "net_arch"):
        if isinstance(parent.get(name), np.ndarray):
            parent[name] = parent[name].tolist()
    if isinstance(result["train_freq"], list):  # as YAML and JSON give it
        result["train_freq"] = tuple(result["train_freq"])
    return result


def check_settings(settings: Mapping[str, Any], n_envs: int) -> None:
    """Reject values out of range, and switches that contradict each other."""
    for name, (values, _) in SETTINGS.items():
        value = settings[name]
        if values is None or isinstance(values, Count):  # `normalize_settings` has checked the counts
            continue
        if isinstance(values, Number):
            if value is not None or not values.optional:
                check_number(name, value, values.minimum, values.maximum)
        elif True not in values:
            check_name(name, value, list(map(str, values)))
        elif value not in values:
            raise ValueError(f"{name} must be {' or '.join(map(repr, values))}, got {value!r}.")
    if not callable(settings["learning_rate"]):
        check_number("learning_rate", settings["learning_rate"], 0, 10**6)

    frequency: TrainFreq = settings["train_freq"]
    check_integer("train_freq", frequency.frequency)
    if frequency.unit is TrainFrequencyUnit.EPISODE and n_envs > 1:
        raise ValueError(f"train_freq in episodes needs a single environment, got n_envs={n_envs}. Give it in steps.")
    if not settings["replay"]:
        _check_no_replay(settings, n_envs)
    if settings["double"] and not settings["target_network"]:
        raise ValueError(
            "double=True needs a target network: with one network, selecting and evaluating the action is plain "
            "Q-learning. Set double=False or target_network=True."
        )
    if settings["munchausen"] and settings["distributional"]:
        raise ValueError(
            "munchausen=True changes a target of one number, and distributional=True has a distribution as its target. "
            "Set one of them to False."
        )
    if None not in (schedules := (settings["exploration_steps"], settings["exploration_episodes"])):
        raise ValueError(
            "Give exploration_steps={} or exploration_episodes={}, not both. Set the other to None.".format(*schedules)
        )
    if settings["initial_gamma"] is not None and 1 in (settings["initial_gamma"], settings["gamma"]):
        raise ValueError(
            f"initial_gamma anneals 1 - gamma geometrically, so both must be below 1, got "
            f"initial_gamma={settings['initial_gamma']} and gamma={settings['gamma']}."
        )
    if (bounds := settings["support"]) is not None:
        if not (isinstance(bounds, tuple | list) and len(bounds) == 2 and -math.inf < bounds[0] < bounds[1] < math.inf):
            raise ValueError(f"support must be (lowest return, highest return), got {bounds!r}.")
    elif settings["distributional"] and settings["gamma"] == 1:
        raise ValueError("With gamma=1 the rewards do not bound the returns. Give support=(lowest, highest).")


def _check_no_replay(settings: Mapping[str, Any], n_envs: int) -> None:
    if settings["prioritized"]:
        raise ValueError("prioritized=True chooses what to replay, so it needs replay=True, got replay=False.")
    frequency, batch_size, gradient_steps = settings["train_freq"], settings["batch_size"], settings["gradient_steps"]
    is_in_steps = frequency.unit is TrainFrequencyUnit.STEP
    new_count = frequency.frequency * n_envs if is_in_steps else batch_size
    if gradient_steps >= 0 and not (is_in_steps and new_count <= batch_size * gradient_steps):
        raise ValueError(
            "With replay=False, some transitions would never be used: train_freq * n_envs must not exceed "
            f"batch_size * gradient_steps = {batch_size * gradient_steps}. Lower train_freq, raise batch_size, or set "
            "gradient_steps=-1."
        )
    if settings["buffer_size"] // n_envs * n_envs < max(new_count, batch_size):
        raise ValueError(
            f"With replay=False, buffer_size={settings['buffer_size']} cannot hold the newest transitions. "
            f"Raise it to {max(new_count, batch_size) + n_envs - 1} or more."
        )
