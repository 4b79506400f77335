"""Find which of a model's methods the user has overridden, and check that they can work and what they return."""

import ast
import difflib
import hashlib
import inspect
import textwrap
from abc import ABC
from collections.abc import Callable, Iterator, Mapping
from types import CodeType
from typing import NamedTuple

import numpy as np
import torch as th
from numpy.typing import ArrayLike

from .compiled import jit
from .observations import is_finite

# Each hook's number of parameters, `self` included.
HOOKS = {"td_targets": 2, "choose_actions": 3, "replay_indices": 4, "compute_loss": 4}
# The digests of the methods as the compiled code follows them. An in-place edit of one then counts as an override.
COMPILED_DIGESTS = {
    "choose_actions": "d2a514c1c316",
    "replay_indices": "3226bd64c881",
    "td_targets": "dfd1ac888cd7",
    "compute_loss": "d60730b80cf8",
    "_run_update": "56175c903b58",
}
_DEFAULT_METHODS: set[object] = set()
# These run before or after training, so overriding one cannot change the model between two steps.
_SETUP_METHODS = {
    *("learn", "_setup_learn", "_setup_model", "set_env", "set_random_seed", "get_parameters", "set_parameters"),
    *("save", "load", "_excluded_save_params", "_get_torch_save_params", "save_replay_buffer", "load_replay_buffer"),
}


class NonFiniteResultError(FloatingPointError, ValueError):
    """A hook's result is not finite, which may be a mistake in it or a run that has diverged."""


class Overrides(NamedTuple):
    """What the user's class, an assignment to the model or an edit of dqn.py has changed.

    :param hooks: The overridden hooks.
    :param called_hooks: Those that must run as Python: the same, or all of them while Numba is disabled for debugging.
    :param methods: The other overridden methods that run during training.
    :param policy_selects_actions: The policy's greedy action may not be the one with the highest Q-value.
    """

    hooks: frozenset[str]
    called_hooks: frozenset[str]
    methods: frozenset[str]
    policy_selects_actions: bool

    @property
    def replaces_action_selection(self) -> bool:
        """Whether the user's code, and not the default epsilon-greedy rule, selects the actions in training."""
        return self.policy_selects_actions or "choose_actions" in self.hooks or "predict" in self.methods


def compute_digest(function: Callable[..., object]) -> str:
    """Return a digest of a function's statements, which ignores its docstring, comments and layout."""
    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    assert isinstance(definition, ast.FunctionDef)
    statements = definition.body[1:] if ast.get_docstring(definition) else definition.body
    return hashlib.sha256("\n".join(map(ast.unparse, statements)).encode()).hexdigest()[:12]


def has_compiled_equivalent[Method: Callable[..., object]](method: Method) -> Method:
    """Mark a method that compiled code replaces, for as long as it is neither overridden nor edited."""
    if COMPILED_DIGESTS[method.__name__] == compute_digest(method):
        _DEFAULT_METHODS.add(method)
    return method


def is_library_class(cls: type) -> bool:
    """Return whether ``cls`` is one of this package's agents or of their base classes."""
    return cls.__module__.startswith((f"{__package__}.", "stable_baselines3.")) or cls in (ABC, object)


def find_user_methods(model: object) -> list[tuple[str, object]]:
    """Return the names and functions that the user's classes define, or that were assigned to ``model``."""
    namespaces = [vars(model), *(vars(cls) for cls in type(model).__mro__ if not is_library_class(cls))]
    return [(name, value) for namespace in namespaces for name, value in namespace.items() if callable(value)]


def find_overrides(model: object, policy_selects_actions: bool) -> Overrides:
    """Return the overrides of ``model``."""
    edited = {
        name for name in COMPILED_DIGESTS if getattr(getattr(model, name), "__func__", None) not in _DEFAULT_METHODS
    }
    library_classes = list(filter(is_library_class, type(model).__mro__))
    methods = edited | {
        name
        for name, _ in find_user_methods(model)
        if not name.startswith("__") and any(inspect.isfunction(vars(cls).get(name)) for cls in library_classes)
    }
    hooks = frozenset(edited & HOOKS.keys())
    called_hooks = frozenset(HOOKS.keys() - {"compute_loss"}) | hooks if jit.DISABLED else hooks
    return Overrides(hooks, called_hooks, frozenset(methods - hooks - _SETUP_METHODS), policy_selects_actions)


def find_referenced_names(methods: list[tuple[str, object]]) -> set[str]:
    """Return the attribute names that appear in ``methods``, such as ``double`` in ``self.double``."""

    def iter_names(code: object) -> Iterator[str]:
        if isinstance(code, CodeType):
            yield from code.co_names
            for constant in code.co_consts:
                yield from iter_names(constant)

    functions = (inspect.unwrap(method) for _, method in methods if inspect.isroutine(method))
    return {name for function in functions for name in iter_names(getattr(function, "__code__", None))}


def check_hook_names(methods: list[tuple[str, object]], overrides: Overrides) -> None:
    """Reject a method that has a hook's parameters and nearly its name, and that no other method calls."""
    for name, method in methods:
        for hook in difflib.get_close_matches(name.lower(), HOOKS.keys() - overrides.hooks, n=1, cutoff=0.8):
            has_hook_parameters = inspect.isfunction(method) and method.__code__.co_argcount == HOOKS[hook]
            if has_hook_parameters and name not in find_referenced_names(methods):
                raise ValueError(
                    f"Nothing calls the method {name}, so training would ignore it. Rename it to {hook} to override "
                    "that hook, or give it a name that is unlike any hook's."
                )


def check_overrides(
    methods: list[tuple[str, object]], overrides: Overrides, switches: Mapping[str, object], is_indexed: bool
) -> None:
    """Reject an override together with something that it would silently disable, or that would disable it.

    :param is_indexed: The replay buffer can be read by index.
    """
    check_hook_names(methods, overrides)
    for hook in overrides.hooks & {"td_targets", "compute_loss"} if switches["distributional"] else ():
        raise ValueError(
            f"{hook} works on a number per transition, but distributional=True needs a whole distribution. "
            f"Set distributional=False, or do not override {hook}."
        )
    if "compute_loss" in overrides.hooks and switches["engine"] == "compiled":
        raise ValueError("compute_loss needs autograd, which engine='compiled' lacks. Use engine='auto' or 'torch'.")
    if overrides.policy_selects_actions and ("choose_actions" in overrides.hooks or switches["masked"]):
        other = "masked=True" if switches["masked"] else "choose_actions"
        raise ValueError(f"The policy overrides action selection, which ignores {other}. Keep only one of the two.")
    if "replay_indices" not in overrides.hooks:
        return
    if not is_indexed:
        raise ValueError(
            "A custom replay buffer, or optimize_memory_usage, samples its own batches, so replay_indices would have "
            "no effect. Drop one or the other."
        )
    replacements = [(name, method) for name, method in methods if name == "replay_indices"]  # none if edited in place
    replaces_default = replacements and "replay_indices" not in find_referenced_names(replacements[:1])
    if replaces_default and (switches["prioritized"] or not switches["replay"]):
        switch = "prioritized=True" if switches["prioritized"] else "replay=False"
        raise ValueError(
            f"Your replay_indices chooses what to replay, so {switch} would have no effect. Drop that switch, or start "
            "from super().replay_indices(...)."
        )


def check_replaced_train(
    methods: list[tuple[str, object]], overrides: Overrides, switches: Mapping[str, object]
) -> None:
    """Reject the switches and hooks that a ``train`` which makes its own updates does not read."""
    active = {name: f"{name}=False" for name in ("replay", "target_network") if not switches[name]}
    for name in "double", "munchausen", "prioritized", "distributional", "scale_inputs", "scale_rewards", "masked":
        active |= {name: f"{name}={switches[name]!r}"} if switches[name] else {}
    active |= {name: name for name in ("initial_n_steps", "initial_gamma") if switches[name] is not None}
    active |= {name: name for name in sorted(overrides.hooks - {"choose_actions"})}
    referenced = find_referenced_names(methods)
    if ignored := [text for name, text in active.items() if name not in referenced]:
        raise ValueError(
            f"Your train updates the network without calling super().train, so {', '.join(ignored)} would have no "
            "effect. Override compute_loss or td_targets in place of train, read that attribute in your own code, or "
            "turn it off."
        )


def validate_targets(result: ArrayLike, size: int, step: int) -> np.ndarray:
    """Return the result of the user's ``td_targets`` as float32."""
    targets = _validate_array("td_targets", result, size, "fiu", "a number per transition").astype(np.float32)
    if not is_finite(targets):
        raise NonFiniteResultError(
            f"td_targets returned NaN or infinity at step {step}, and that update was not applied. Look for a log of "
            "0, an overflow in exp, or 0 times an illegal action's minus infinity. If the values have diverged, lower "
            "learning_rate."
        )
    return targets


def validate_losses(result: object, size: int, step: int) -> th.Tensor:
    """Return the result of the user's ``compute_loss``."""
    if not isinstance(result, th.Tensor) or result.shape != (size,):
        found = f"shape {tuple(result.shape)}" if isinstance(result, th.Tensor) else type(result).__name__
        raise ValueError(
            f"compute_loss must return a loss per transition, as a tensor of shape ({size},), got {found}. Leave out "
            "the mean over the batch, which is taken afterwards with the importance weights."
        )
    if not result.requires_grad:
        raise ValueError("compute_loss returned a tensor with no gradient. Compute it from q_values, without detach.")
    if result.is_cpu and not is_finite(result.detach().float().numpy()):
        raise NonFiniteResultError(
            f"compute_loss returned NaN or infinity at step {step}, and that update was not applied. With masked=True, "
            "an illegal action's Q-value is minus infinity. If the values have diverged, lower learning_rate."
        )
    return result


def validate_actions(
    source: str, result: ArrayLike, n_envs: int, n_actions: int, masks: np.ndarray | None
) -> np.ndarray:
    """Return the actions that the user's code, named ``source``, has chosen."""
    actions = _validate_indices(source, result, n_envs, n_actions, "an action's index for each environment")
    if masks is not None and not masks[np.arange(n_envs), actions].all():
        raise ValueError(f"{source} returned an illegal action in {actions}. Choose one whose value is above -inf.")
    return actions


def validate_replay_indices(result: ArrayLike, size: int, n_stored: int) -> np.ndarray:
    """Return the result of the user's ``replay_indices``."""
    return _validate_indices("replay_indices", result, size, n_stored, "`size` indices of stored transitions")


def _validate_array(hook: str, result: ArrayLike, length: int, dtype_kinds: str, expected: str) -> np.ndarray:
    try:
        array = np.asarray(result)
    except (ValueError, RuntimeError, TypeError) as error:
        raise ValueError(f"{hook} must return {expected}, as a NumPy array ({error}).") from error
    if array.shape != (length,) or array.dtype.kind not in dtype_kinds:
        found = "None" if result is None else f"{array.dtype} of shape {array.shape}"
        numbers = "numbers" if "f" in dtype_kinds else "integers"
        raise ValueError(f"{hook} must return {expected}: {numbers} of shape ({length},). It returned {found}.")
    return array


def _validate_indices(hook: str, result: ArrayLike, length: int, stop: int, expected: str) -> np.ndarray:
    indices = _validate_array(hook, result, length, "iu", expected).astype(np.int64)
    if (outside := (indices < 0) | (indices >= stop)).any():
        raise ValueError(f"{hook} returned {indices[outside][0]}, but must return {expected}, from 0 to {stop - 1}.")
    return indices
