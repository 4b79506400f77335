"""Run a model without changing the state of its training run."""

import pickle
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch


class ScopedPatch:
    """Replace attributes of a library for the threads that are inside ``with patch.activate():``, and for no others.

    :param replacements: For each ``(owner, name)``, a function that takes the original and then its arguments.
    """

    def __init__(self, replacements: dict[tuple[object, str], Callable[..., Any]]) -> None:
        self._replacements = replacements
        self._is_active = ContextVar("is_active", default=False)
        self._lock, self._block_count, self._restore = threading.Lock(), 0, ExitStack()

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Apply the replacements in the block. Blocks may nest, and may overlap in several threads."""
        with self._lock:
            if self._block_count == 0:
                for (owner, name), replacement in self._replacements.items():
                    self._install_replacement(owner, name, replacement)
            self._block_count += 1
        try:
            with self._is_active.set(True):
                yield
        finally:
            with self._lock:
                self._block_count -= 1
                if self._block_count == 0:
                    self._restore.close()

    def _install_replacement(self, owner: object, name: str, replacement: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        def dispatch_call(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs) if self._is_active.get() else original(*args, **kwargs)

        setattr(owner, name, dispatch_call)
        self._restore.callback(setattr, owner, name, original)


# SB3's `load` and many environment factories call torch.manual_seed, which reseeds every accelerator through these.
# Saving and restoring those generators instead would initialize each accelerator.
_SEEDERS = (torch.cuda, "manual_seed_all"), (torch.xpu, "manual_seed_all"), (torch.mps, "manual_seed")
_SKIP_ACCELERATOR_SEEDING = ScopedPatch(dict.fromkeys(_SEEDERS, lambda _original, _seed: None))


@contextmanager
def fork_rng(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators for the block, then restore them: SB3 explores and samples with them.

    :param seed: The seed of Python's, NumPy's and torch's generators in the block.
    :param device: The model's device. If it is an accelerator, its generator is forked too; no other is touched.
    """
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.enter_context(_SKIP_ACCELERATOR_SEEDING.activate())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if device is not None and device.type not in ("cpu", "meta"):
            backend = torch.get_device_module(device)
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield


def hash_rng_state(device: torch.device) -> int:
    """Return a hash of the state of the generators that :func:`fork_rng` forks."""
    tensors = [torch.get_rng_state()]
    if device.type not in ("cpu", "meta"):
        tensors.append(torch.get_device_module(device).get_rng_state(device))
    states = random.getstate(), pickle.dumps(np.random.get_state()), *(tensor.numpy().tobytes() for tensor in tensors)
    return hash(states)


@contextmanager
def override_attributes(target: object, **attributes: Any) -> Iterator[None]:
    """Set ``attributes`` on ``target`` for the block, then undo every assignment made to it in the block."""
    original = dict(vars(target))
    vars(target).update(attributes)
    try:
        yield
    finally:
        vars(target).clear()
        vars(target).update(original)


@contextmanager
def set_inference_mode(policy: torch.nn.Module) -> Iterator[None]:
    """Disable gradients, dropout and batch-norm updates for the block, then restore each module's mode."""
    training_modules = [module for module in policy.modules() if module.training]
    for module in training_modules:
        module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training_modules:
            module.training = True
