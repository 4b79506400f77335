"""Fit the network's input and output scaling to the run, so that the task's units do not matter."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn.policies import DQNPolicy

from ..callbacks.support.isolation import set_inference_mode
from .networks import ScaleInputs, ScaleOutputs, find_layer

REFIT_INTERVAL_STEPS = 200
MAX_OBSERVATION_COUNT = 2_000  # read from the replay buffer for one refit
MAX_SAMPLE_SIZE, MIN_SAMPLE_SIZE, MAX_SAMPLE_ELEMENTS = 1_000, 100, 250_000
OUTLIER_GAP_RATIO = 5
MAX_OUTLIER_FRACTION = 0.05
REWARD_SCALE_TOLERANCE = 1.1

# Called with (window_size, max_count). Returns the observations of the newest `window_size` transitions in the replay
# buffer, or `max_count` evenly spaced ones if there are more, as the Q-network takes them.
type ObservationSource = Callable[[int, int], PyTorchObs]


def mark_distinct(sorted_values: np.ndarray) -> np.ndarray:
    """Return a mask of the first occurrence of each value in each row of ``sorted_values``."""
    is_distinct = np.ones(sorted_values.shape, bool)
    is_distinct[:, 1:] = sorted_values[:, 1:] != sorted_values[:, :-1]
    return is_distinct


def mark_inliers(sorted_values: np.ndarray) -> np.ndarray:
    """Return a mask of the values in each row that are not glitches or sentinels.

    Distance from the median alone cannot identify these: a controller that holds an input near 0 makes its real
    transients arbitrarily distant. But a transient passes through the values between, and a glitch does not. So
    outliers are a small group that lies beyond a gap, ``OUTLIER_GAP_RATIO`` times as far out as any other value.
    """
    size = sorted_values.shape[1]
    distances = np.abs(sorted_values - sorted_values[:, [size // 2]])
    ordered = np.sort(distances)
    # For a split after each index: the number of values beyond it. The farthest value counts once, since a sentinel
    # can be frequent, and clipping a single value loses no information.
    outer_counts = (ordered < ordered[:, -1:]).sum(axis=1, keepdims=True) - np.arange(size - 1)
    # Values equal to the median have no scale to preserve, so a rarely set flag is never an outlier.
    inner_counts = np.arange(1, size) - (ordered == 0).sum(axis=1, keepdims=True)
    is_split = ordered[:, 1:] > OUTLIER_GAP_RATIO * ordered[:, :-1]
    is_split &= outer_counts <= np.minimum(inner_counts, max(1, MAX_OUTLIER_FRACTION * size))
    return distances <= ordered[:, :-1].min(axis=1, keepdims=True, where=is_split, initial=np.inf)


def compute_scaling(sorted_values: np.ndarray) -> np.ndarray:
    """Return the mean of each row's inliers, and the root mean square distance of its distinct inliers from that.

    For a continuous input this is the standard deviation. Counting a repeated value once keeps the scale of a flag
    near its height, however rarely it is set.
    """
    is_inlier = mark_inliers(sorted_values)
    mean = sorted_values.mean(axis=1, where=is_inlier)
    variance = np.square(sorted_values - mean[:, None]).mean(axis=1, where=is_inlier & mark_distinct(sorted_values))
    scale = np.sqrt(variance)
    return np.stack([mean, np.where(scale > 1e-9 * np.abs(mean), scale, 1.0)])


def compute_warm_up_scaling(sorted_values: np.ndarray) -> np.ndarray:
    """Return the mean and standard deviation of each row's inliers, or for a binary input the mean and range."""
    inliers = np.where(mark_inliers(sorted_values), sorted_values, np.nan)
    is_binary = (mark_distinct(sorted_values) & ~np.isnan(inliers)).sum(axis=1) == 2
    scale = np.where(is_binary, np.nanmax(inliers, axis=1) - np.nanmin(inliers, axis=1), np.nanstd(inliers, axis=1))
    return np.stack([np.nanmean(inliers, axis=1), np.where(scale > 1e-6, scale, 1.0)])


@dataclass
class InputStatistics:
    """A reservoir sample of each of the MLP's inputs, from which ``scale_inputs`` fits the ``ScaleInputs`` layers.

    Running moments would keep a glitch for ever, and a value may be recognisable as one only later.

    :param fitted_at: The step count at the last refit.
    :param sample: A sorted row of values for each input that is not one-hot.
    """

    fitted_at: int = 0
    sample: np.ndarray | None = None

    def state_dict(self) -> dict[str, Any]:
        """Return the dict that a model file stores as ``_input_moments``."""
        return vars(self)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        """Restore the ``_input_moments`` of a model file. Format 2 has no sample, so the next refit makes one."""
        return cls(state["fitted_at"], state.get("sample"))

    def is_due(self, step_count: int) -> bool:
        """Return whether :meth:`update_layers` should be called at ``step_count``."""
        return not self.fitted_at or step_count - self.fitted_at >= REFIT_INTERVAL_STEPS

    def update_layers(
        self,
        policy: DQNPolicy,
        mode: bool | Literal["warm-up"],
        step_count: int,
        get_observations: ObservationSource,
        one_hot_indices: Sequence[int],
    ) -> bool:
        """Refit the input scaling of the online and target networks, and return whether it changed.

        :param mode: The value of ``scale_inputs``.
        :param step_count: The number of transitions collected over the model's lifetime.
        :param one_hot_indices: The MLP inputs that encode a discrete observation.
        """
        old_step_count, self.fitted_at = self.fitted_at, step_count
        layers = [module for module in policy.modules() if isinstance(module, ScaleInputs)]
        scaling, is_fitted = layers[0].scaling.cpu().numpy().copy(), bool(layers[0].fitted)
        indices = np.delete(np.arange(scaling.shape[1]), one_hot_indices if mode is True else [])
        if is_fitted and (mode == "warm-up" or not len(indices)):
            return False

        # At first, read the whole buffer: one that was loaded or filled by hand holds more than step_count.
        window_size = step_count - old_step_count if old_step_count else sys.maxsize
        with set_inference_mode(policy.q_net):
            observations = get_observations(window_size, MAX_OBSERVATION_COUNT)
            features = policy.q_net.extract_features(observations, policy.q_net.features_extractor)
        values = features.cpu().numpy().T[indices]
        if mode == "warm-up":
            scaling = compute_warm_up_scaling(np.sort(values).astype(np.float64))
        elif len(indices):
            if self.sample is None or len(self.sample) != len(indices):
                # Loaded weights depend on their scaling, so start from uniform values with that mean and scale.
                mean, scale = scaling[:, indices, None]
                grid = np.linspace(-math.sqrt(3), math.sqrt(3), MAX_SAMPLE_SIZE if is_fitted else 0, dtype=np.float32)
                self.sample = mean + scale * grid
            self.sample = merge_samples(self.sample, old_step_count, values, step_count - old_step_count)
            scaling[:, indices] = compute_scaling(self.sample.astype(np.float64))
        for layer in layers:
            layer.scaling.copy_(th.as_tensor(scaling, dtype=layer.scaling.dtype))
            layer.fitted.fill_(True)
        return True


def merge_samples(old: np.ndarray, old_step_count: int, new: np.ndarray, new_step_count: int) -> np.ndarray:
    """Return a sorted sample of bounded size from each row of ``old`` and ``new``, weighted by their step counts.

    A repeated value is dropped before any distinct one, so the sample never loses a rarely set flag.
    """
    # The values with the smallest random keys are kept. A sample of n values from N steps has keys up to n / N.
    rng = np.random.default_rng(old_step_count)
    parts = (old.shape[1], old_step_count), (new.shape[1], new_step_count)
    keys = np.concatenate([rng.uniform(0, size / max(size, step_count, 1), size) for size, step_count in parts])
    values = np.concatenate([old, new], axis=1)
    size = np.clip(MAX_SAMPLE_ELEMENTS // len(values), MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE)
    order = np.argsort(values)
    values = np.take_along_axis(values, order, axis=1)
    kept = np.argsort(keys[order] + ~mark_distinct(values))[:, :size]
    return np.sort(np.take_along_axis(values, kept, axis=1))


@dataclass
class RewardScale:
    """The root mean square of all rewards, which ``scale_rewards`` makes the unit of the network's outputs.

    The field names are keys in model files.
    """

    count: int = 0
    squares: float = 0.0
    unit: float = 0.0

    def state_dict(self) -> dict[str, Any]:
        """Return the dict that a model file stores as ``_reward_unit``."""
        return vars(self)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        """Restore the ``_reward_unit`` of a model file."""
        return cls(**state)

    def add_rewards(self, rewards: list[float]) -> None:
        """Add the rewards of one step, one for each environment."""
        for reward in rewards:
            self.count += 1
            self.squares += reward * reward

    def get_root_mean_square(self) -> float:
        """Return the root mean square of the rewards so far, or 0 if there are none."""
        return math.sqrt(self.squares / self.count) if self.count else 0.0

    def update_layers(self, policy: DQNPolicy) -> bool:
        """Set the unit of both networks if it is out by ``REWARD_SCALE_TOLERANCE``, and return whether it changed.

        The last linear layer is rescaled by the inverse factor, so that no Q-value changes (van Hasselt et al., 2016).
        """
        unit = self.get_root_mean_square()
        if not unit or self.unit / REWARD_SCALE_TOLERANCE < unit < self.unit * REWARD_SCALE_TOLERANCE:
            return False
        for network in policy.q_net, policy.q_net_target:
            layer, last_linear = find_layer(network, ScaleOutputs), find_layer(network.q_net, th.nn.Linear)
            if layer is None or last_linear is None:
                continue
            # Q-values from before the first nonzero reward are arbitrary. Preserving them would depend on the units.
            if self.unit or layer.unit != 1:
                for parameter in last_linear.parameters():
                    parameter.data *= layer.unit.item() / unit
            layer.unit.fill_(unit)
        self.unit = unit
        return True
