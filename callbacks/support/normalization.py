"""Evaluate with the normalization statistics of training, and detect a model whose statistics are missing.

Gymnasium's ``NormalizeObservation`` and ``NormalizeReward`` each learn their own running mean and variance, so a new
instance would give the policy different inputs. ``VecNormalize`` does too, and SB3 omits it from a model's file.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from gymnasium.wrappers.utils import RunningMeanStd
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from .inspection import AnyEnv, get_attributes, has_wrapper, set_attributes

OBSERVATIONS, REWARDS = "obs_rms", "return_rms"
WRAPPERS: dict[str, Any] = {OBSERVATIONS: NormalizeObservation, REWARDS: NormalizeReward}
# The attribute of a saved best model that contains its statistics, and the timestep at which they were valid.
METADATA_ATTRIBUTE = "wrapper_statistics"
type Statistics = dict[str, dict[str, Any]]  # For each wrapper present: its mean, var and count.


class _FrozenMeanStd(RunningMeanStd):
    """Both wrappers name their switch ``update_running_mean``, so only the outer one's can be set from outside."""

    def update(self, x: np.ndarray) -> None:
        pass


def read_statistics(env: AnyEnv | None) -> Statistics:
    """Copy the statistics of the environment, or of the first in a ``VecEnv``."""
    names = [name for name, wrapper in WRAPPERS.items() if has_wrapper(env, wrapper)]
    return {name: deepcopy(vars(get_attributes(env, name)[0])) for name in names if env is not None}


def write_statistics(env: AnyEnv, statistics: Statistics, cls: type[RunningMeanStd] = RunningMeanStd) -> None:
    """Give every sub-environment a separate copy of ``statistics``, as an instance of ``cls``."""
    for name, fields in statistics.items():
        copies = [cls() for _ in get_attributes(env, name)]
        for copy in copies:
            vars(copy).update(deepcopy(fields))
        set_attributes(env, name, copies)


def get_training_statistics(model: Any) -> Statistics:
    """Return the wrapper statistics that ``model`` trained with, as far as they are known."""
    if metadata := _get_metadata(model):
        return metadata["statistics"]
    return _drop_untrained(read_statistics(getattr(model, "env", None)))


def check_statistics(model: Any, env: AnyEnv) -> None:
    """Reject an environment whose observations would be normalized differently from those of training."""
    evaluation, training = read_statistics(env), get_training_statistics(model)
    if OBSERVATIONS not in evaluation and (OBSERVATIONS in training or has_wrapper(model.env, NormalizeObservation)):
        raise ValueError(
            "Training normalizes observations with NormalizeObservation, and the evaluation environment does not: "
            f"got {env}. Give it the same wrappers; it will use the training statistics."
        )
    is_untrained = model.num_timesteps == 0 and has_wrapper(model.env, NormalizeObservation)
    if OBSERVATIONS in evaluation and OBSERVATIONS not in training | _drop_untrained(evaluation) and not is_untrained:
        raise ValueError(
            f"NormalizeObservation has no statistics in the evaluation environment {env}, or in the model. Pass an "
            "environment whose obs_rms is that of training, or a model that BestModelCallback saved."
        )


@contextmanager
def freeze_statistics(envs: Sequence[AnyEnv], training: Statistics) -> Iterator[float]:
    """Freeze the wrappers of ``envs`` for the block, and yield the number by which they divide rewards.

    :param training: The statistics to use. A wrapper that is not among them keeps its current ones.
    """
    statistics = {name: training.get(name, fields) for name, fields in read_statistics(envs[0]).items()}
    with ExitStack() as stack:
        for env in envs if statistics else []:
            for name in statistics:
                stack.callback(set_attributes, env, name, get_attributes(env, name))
            write_statistics(env, statistics, _FrozenMeanStd)
        yield get_reward_scale(statistics)


def get_reward_scale(statistics: Statistics) -> float:
    """Return the number by which ``NormalizeReward`` divides rewards, at its default epsilon; 1 if there is none."""
    return float(np.sqrt(statistics[REWARDS]["var"] + 1e-8)) if REWARDS in statistics else 1.0


def get_vec_normalize_scale(model: BaseAlgorithm) -> float:
    """Return the number by which the model's ``VecNormalize`` divides rewards; 1 if there is none."""
    normalizer = model.get_vec_normalize_env()
    return float(normalizer.unnormalize_reward(np.ones(1))[0]) if normalizer else 1.0


def is_known_to_need_statistics(model: BaseAlgorithm) -> bool:
    """Return whether the model's file records a ``VecNormalize``, as ``LessonDQN`` and ``BestModelCallback`` do."""
    return bool(getattr(model, "needs_vec_normalize", False) or _get_metadata(model).get("vec_normalize"))


def is_likely_to_need_statistics(model: BaseAlgorithm) -> bool:
    """Return whether a file with no such record still shows that it was trained under ``VecNormalize``."""
    raw, normalized = model._last_original_obs, model._last_obs
    has_trained_since = model.env is not None and normalized is not None
    if raw is None or has_trained_since or "vec_normalize" in _get_metadata(model):
        return False
    if isinstance(model, OnPolicyAlgorithm):  # These keep a raw observation only under a VecNormalize.
        return True
    # Off-policy algorithms always keep one. But the network's last input may lie outside the observation space.
    space = model.observation_space
    return normalized is not None and _is_in_space(raw, space) and not _is_in_space(normalized, space)


def _get_metadata(model: Any) -> dict[str, Any]:
    """Return what ``BestModelCallback`` stored with ``model``, unless it has trained since."""
    metadata = getattr(model, METADATA_ATTRIBUTE, None)
    return metadata if metadata and metadata["timestep"] == model.num_timesteps else {}


def _drop_untrained(statistics: Statistics) -> Statistics:
    return {name: fields for name, fields in statistics.items() if fields["count"] >= 1}


def _is_in_space(observations: Any, space: spaces.Space) -> bool:
    if isinstance(space, spaces.Dict):
        return all(_is_in_space(observations[key], part) for key, part in space.spaces.items())
    if not isinstance(space, spaces.Box) or observations.shape[1:] != space.shape:
        return True
    return all(map(space.contains, observations)) and observations.dtype == space.dtype
