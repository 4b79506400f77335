"""An in-memory copy of a policy, with everything that it needs to select the same actions."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from .isolation import override_attributes
from .normalization import METADATA_ATTRIBUTE, Statistics, read_statistics, write_statistics


@dataclass
class Snapshot:
    """A policy and the normalization statistics of the same timestep.

    :param weights: The policy's state dict.
    :param layers: The class names of its leaf modules.
    :param statistics: Its pickled ``VecNormalize``, if it has one.
    :param wrapper_statistics: Those of Gymnasium's normalizing wrappers.
    """

    weights: dict[str, torch.Tensor] = field(repr=False)
    layers: str
    statistics: bytes | None = field(repr=False)
    wrapper_statistics: Statistics = field(repr=False)

    @classmethod
    def capture_model(cls, model: BaseAlgorithm) -> Snapshot:
        normalizer = model.get_vec_normalize_env()
        statistics = None if normalizer is None else pickle.dumps(normalizer)
        weights = {name: tensor.clone() for name, tensor in model.policy.state_dict().items()}
        layers = " ".join(type(module).__name__ for module in model.policy.modules() if not list(module.children()))
        return cls(weights, layers, statistics, read_statistics(model.env))

    def is_compatible(self, model: BaseAlgorithm) -> bool:
        """Return whether ``model`` has this architecture and the same kinds of normalization."""
        current = Snapshot.capture_model(model)
        shapes = [{name: tensor.shape for name, tensor in snapshot.weights.items()} for snapshot in (self, current)]
        is_same_network = shapes[0] == shapes[1] and self.layers == current.layers
        has_same_wrappers = self.wrapper_statistics.keys() <= current.wrapper_statistics.keys()
        return is_same_network and has_same_wrappers and (self.statistics is None) == (current.statistics is None)

    def copy_into(self, model: BaseAlgorithm) -> None:
        """Overwrite the model's tensors in place, so that optimizers and views of them stay valid."""
        model.policy.load_state_dict(self.weights)
        if self.statistics is not None:
            saved = vars(pickle.loads(self.statistics))
            vars(model.get_vec_normalize_env()).update({k: saved[k] for k in ("obs_rms", "ret_rms") if k in saved})
        if model.env is not None:
            write_statistics(model.env, self.wrapper_statistics)

    @contextmanager
    def attach_statistics(self, model: BaseAlgorithm) -> Iterator[None]:
        """Set the wrappers' statistics on ``model`` for the block, where saving and evaluation read them."""
        normalizer = model.get_vec_normalize_env()
        if not self.wrapper_statistics and normalizer is None:
            yield
            return
        metadata = {
            "timestep": model.num_timesteps,
            "statistics": self.wrapper_statistics,
            "vec_normalize": bool(normalizer and normalizer.norm_obs),
        }
        with override_attributes(model, **{METADATA_ATTRIBUTE: metadata}):
            yield

    @contextmanager
    def swap_into(self, model: BaseAlgorithm) -> Iterator[None]:
        """Make ``model`` act as this policy for the block. Its training environments are not modified."""
        original = Snapshot.capture_model(model)
        try:
            replace(self, wrapper_statistics={}).copy_into(model)
            with self.attach_statistics(model):
                yield
        finally:
            replace(original, wrapper_statistics={}).copy_into(model)
