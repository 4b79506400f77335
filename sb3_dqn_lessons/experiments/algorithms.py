"""Find an algorithm by name, and read its settings from its constructor."""

import pkgutil
from importlib import import_module
from importlib.util import find_spec

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from ..agent import variants
from ..agent.checks import check_name
from ..agent.settings import get_constructor_defaults

type Algorithm = type[BaseAlgorithm]


def get_algorithms_by_name() -> dict[str, Algorithm]:
    """Return the classes of SB3, of sb3-contrib if it is installed, and of this package, by name."""
    modules = [import_module(name) for name in ("stable_baselines3", "sb3_contrib") if find_spec(name)]
    members = {name: value for module in (*modules, variants) for name, value in vars(module).items()}
    return {name: cls for name, cls in members.items() if isinstance(cls, type) and issubclass(cls, BaseAlgorithm)}


def import_object(name: str) -> object:
    """Import the object that ``module:name`` refers to."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"Cannot import {name!r}: {error}. Write it as module:name.") from error


def find_algorithm(algorithm: object) -> Algorithm:
    """Return the class for a class, for a name such as ``"PPO"`` in any case, or for ``"module:Class"``."""
    if isinstance(algorithm, str) and ":" in algorithm:
        algorithm = import_object(algorithm)
    elif isinstance(algorithm, str):
        known = get_algorithms_by_name()
        name = next((name for name in known if name.lower() == algorithm.lower().replace("-", "")), algorithm)
        check_name("algorithm", name, known)
        algorithm = known[name]
    if not isinstance(algorithm, type) or not issubclass(algorithm, BaseAlgorithm):
        raise ValueError(f"algorithm must be an SB3 class such as PPO, its name, or 'module:Class', got {algorithm!r}.")
    if not issubclass(algorithm, OnPolicyAlgorithm | OffPolicyAlgorithm):
        raise ValueError(
            f"algorithm={algorithm.__name__} does not pass its training episodes to callbacks, so a run cannot record "
            "them. Call its learn() with a BestModelCallback instead."
        )
    return algorithm


def get_default_settings(algorithm: Algorithm) -> dict[str, object]:
    """Return each setting that a recipe can give the class, with its default. The seed belongs to a run."""
    return {name: value for name, value in get_constructor_defaults(algorithm).items() if name != "seed"}


def is_same_family(first: Algorithm, second: Algorithm) -> bool:
    """Return whether both are on-policy, both DQNs or both actor-critics, so that settings carry over."""
    families = [
        (issubclass(cls, OnPolicyAlgorithm), "exploration_fraction" in get_default_settings(cls))
        for cls in (first, second)
    ]
    return families[0] == families[1]
