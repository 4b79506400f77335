"""Measure the two ways in which DQN fails without a target network or replay: divergence, and forgetting."""

import math
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer

from .support.base import PeriodicCallback
from .support.checks import check_integer
from .support.critics import ValueBounds, compute_q_values, compute_value_bounds, has_q_network
from .support.inspection import has_attribute
from .support.isolation import fork_rng
from .support.logs import get_event_writers, log_image, log_scalars
from .support.normalization import get_vec_normalize_scale
from .support.pole_map import draw_pole_map, get_pole_states
from .support.rollouts import Observations, concatenate_batches
from .support.samples import ReservoirSample, Transitions, concatenate_transitions, count_transitions, read_transitions

NEW_SAMPLE_SIZE = 64  # Lesson 1's batch size: without replay, an update sees only these.
OLD_SAMPLE_SIZE, OLD_IMAGE_SAMPLE_SIZE = 256, 64
FORGETTING_THRESHOLD = 2.0  # With replay the ratio is near 1.
MEASUREMENTS_PER_IMAGE = 5
CHECK_FREQ = 2_000
OVERFLOW = float(np.finfo(np.float32).max)  # Recorded instead of infinity or NaN, which JSON cannot store.


class Symptoms(NamedTuple):
    """One measurement, in the environment's reward units.

    :param value: The median predicted value of states from the whole run.
    :param ceiling: The highest value that the rewards so far allow; None if ``gamma`` is 1.
    :param alarm: ``ceiling`` plus the margin by which a final value may exceed it.
    :param old_error: The median absolute TD error on transitions from the whole run.
    :param new_error: The same on the newest 64.
    :param floor: The lowest value that the rewards so far allow; None if ``gamma`` is 1, or if 0.2.0 stored this.
    """

    timestep: int
    value: float
    ceiling: float | None
    alarm: float | None
    old_error: float
    new_error: float
    floor: float | None = None

    @property
    def forgetting(self) -> float:
        """The ratio of the old error to the new. Errors as small as rounding errors count as equal."""
        min_error = 1e-5 * abs(self.value) + 1e-12
        return max(self.old_error, min_error) / max(self.new_error, min_error)

    @property
    def bounds(self) -> ValueBounds | None:
        if self.ceiling is None or self.alarm is None:
            return None
        margin = self.alarm - self.ceiling  # At least half the size of the floor, so it bounds an unknown one.
        return ValueBounds(-2 * margin if self.floor is None else self.floor, self.ceiling, margin)


@dataclass(frozen=True)
class Diagnosis:
    """The summary of a run's measurements; ``str()`` formats it as text.

    :param peak_value: The ``value`` furthest outside the bounds if the values diverged, and otherwise the highest.
    :param ceiling: The highest value that the run's rewards allow.
    :param runs_away: Whether the values diverged, upwards or downwards.
    :param forgetting: The run's median ratio of old error to new.
    :param floor: The lowest value that the run's rewards allow.
    """

    peak_value: float
    ceiling: float | None
    runs_away: bool
    forgetting: float
    floor: float | None = None

    @property
    def forgets(self) -> bool:
        return self.forgetting > FORGETTING_THRESHOLD

    def __str__(self) -> str:
        peak = format(self.peak_value, ",.0f" if 1e3 <= abs(self.peak_value) < 1e12 else ".4g")
        if self.ceiling is None:
            values = f"With gamma 1 the rewards put no ceiling on the values; they reached {peak}."
        elif not self.runs_away:
            values = f"The values did not run away: they reached {peak}, and the rewards allow {self.ceiling:,.6g}."
            if self.peak_value > self.ceiling:
                values += " An overshoot of this size is normal."
        elif self.peak_value > self.ceiling:
            values = f"The values ran away: they reached {peak}, and the rewards allow {self.ceiling:,.6g}."
        else:
            values = f"The values ran away: they fell to {peak}, and the rewards allow no less than {self.floor:,.6g}."
        verdict = "The network forgot" if self.forgets else "The network did not forget"
        return f"{values}\n{verdict}: its error on old experience was {self.forgetting:.1f} times that on the newest."


def diagnose(measurements: Iterable[Symptoms]) -> Diagnosis | None:
    """Summarize a run's measurements; None if there are none."""
    if not (series := list(measurements)):
        return None
    values = [measurement.value for measurement in series]
    forgetting = float(np.median([measurement.forgetting for measurement in series]))
    if not (all_bounds := [measurement.bounds for measurement in series if measurement.bounds]):
        return Diagnosis(max(values), None, False, forgetting)
    # Use all the rewards of the run. After a resume, the latest measurement may have seen fewer.
    lows, highs, margins = zip(*all_bounds, strict=True)
    bounds = ValueBounds(min(lows), max(highs), max(margins))
    extreme = max(values, key=bounds.get_excess)
    runs_away = bounds.is_divergent(extreme, is_final=False) or bounds.is_divergent(values[-1], is_final=True)
    return Diagnosis(extreme if runs_away else max(values), bounds.high, runs_away, forgetting, bounds.low)


class DiagnosisCallback(PeriodicCallback):
    """Log, under ``diagnosis/``, the predicted value and its upper bound, and the TD errors of old and new data.

    It reads the replay buffer of a DQN or QR-DQN and runs no episodes. On CartPole it also draws the value and the
    greedy action for TensorBoard's image tab.

    :param check_freq: Environment steps between measurements. The final weights are measured too.
    :param verbose: 1 prints the diagnosis when training ends.
    """

    read_only = True

    def __init__(self, check_freq: int = CHECK_FREQ, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.check_freq = check_integer("check_freq", check_freq)
        self.measurements: list[Symptoms] = []
        self._previous_model: object = None

    @staticmethod
    def supports_model(model: BaseAlgorithm) -> bool:
        """Return whether ``model`` has a network with one value per action, and a buffer laid out as SB3's is."""
        buffer = getattr(model, "replay_buffer", None)
        if not has_q_network(model) or not isinstance(buffer, ReplayBuffer):
            return False
        try:
            read_transitions(buffer, np.zeros(1, int))
            observation = deepcopy(model.observation_space).sample()
            with fork_rng(0, model.device):
                return compute_q_values(model, observation).shape == (1, getattr(model.action_space, "n", 0))
        except AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError:  # A custom layout.
            return False

    @property
    def diagnosis(self) -> Diagnosis | None:
        """The diagnosis so far; None before the first update."""
        return diagnose(self.measurements)

    def _get_period(self) -> int:
        return self.check_freq

    def _start_run(self) -> None:
        model = self.model
        if not self.supports_model(model):
            raise TypeError(
                f"DiagnosisCallback requires a Q-network and a replay buffer like DQN's, got a "
                f"{type(model).__name__}. HealthCallback checks the values of any algorithm."
            )
        if self._previous_model is not model:
            self._previous_model, self._min_reward, self._max_reward = model, 0.0, 0.0
            is_image = len(model.observation_space.shape or ()) == 3
            self._reservoir = ReservoirSample(OLD_IMAGE_SAMPLE_SIZE if is_image else OLD_SAMPLE_SIZE)
            self._read_timestep = -math.inf  # A resumed model's buffer contains its earlier transitions.
        self._read_timestep = min(self._read_timestep, model.num_timesteps)
        is_cart_pole = has_attribute(model.env, "theta_threshold_radians") and model.observation_space.shape == (4,)
        self._logs_images = is_cart_pole and getattr(model.action_space, "n", 0) == 2
        self._image_timestep = -1
        if self.measurements and self.measurements[-1].timestep == model.num_timesteps:
            self._measured_timestep = model.num_timesteps

    def _run_measurement(self) -> bool:
        model: Any = self.model
        buffer, step = model.replay_buffer, self.num_timesteps
        stored_count = count_transitions(buffer)
        if new_count := int(min(step - self._read_timestep, stored_count)):
            self._reservoir.add(buffer, new_count)
            rewards = buffer.rewards[(buffer.pos - 1 - np.arange(-(-new_count // buffer.n_envs))) % buffer.buffer_size]
            self._min_reward = float(np.minimum(rewards.min(), self._min_reward))  # Unlike `min`, it propagates NaN.
            self._max_reward = float(np.maximum(rewards.max(), self._max_reward))
        self._read_timestep = step
        if model._n_updates == 0 or (old := self._reservoir.transitions) is None or not stored_count:
            return True
        new = read_transitions(buffer, np.arange(min(NEW_SAMPLE_SIZE, stored_count)))
        with fork_rng(0, model.device):  # A noisy network samples even when it only predicts.
            values, errors = self._compute_values_and_errors(concatenate_transitions([old, new]))
        scale, old_count = get_vec_normalize_scale(self.model), len(old.rewards)
        value, old_error, new_error = (
            scale * float(np.median(x)) for x in (values, errors[:old_count], errors[old_count:])
        )
        if not math.isfinite(self._min_reward + self._max_reward):  # HealthCallback reports this environment fault.
            return True
        if not math.isfinite(value + old_error + new_error):
            value, old_error, new_error = -OVERFLOW if value < 0 else OVERFLOW, OVERFLOW, OVERFLOW
        floor = ceiling = alarm = None
        if model.gamma < 1:
            floor, ceiling, margin = compute_value_bounds(self._min_reward, self._max_reward, model.gamma)
            alarm = ceiling + margin
        self.measurements.append(Symptoms(step, value, ceiling, alarm, old_error, new_error, floor))
        self._log_symptoms(self.measurements[-1])
        return True

    def _finish_run(self) -> None:
        if self.measurements:
            self._log_pole_map()
        if self.verbose and self.diagnosis:
            print(self.diagnosis)

    def _compute_values_and_errors(self, batch: Transitions) -> tuple[np.ndarray, np.ndarray]:
        """Return max Q(s'), and the absolute value of r + gamma * max Q_target(s') - Q(s, a)."""
        model: Any = self.model
        normalizer = model.get_vec_normalize_env()
        rewards = normalizer.normalize_reward(batch.rewards) if normalizer else batch.rewards
        current_q, next_q = np.split(
            self._compute_q_values(concatenate_batches([batch.observations, batch.next_observations])), 2
        )
        selected_q = current_q[np.arange(len(rewards)), batch.actions]
        online_values = target_values = np.where(batch.next_masks, next_q, -np.inf).max(axis=1)
        if getattr(model, "target_network", True):
            target_q = self._compute_q_values(batch.next_observations, target=True)
            target_values = np.where(batch.next_masks, target_q, -np.inf).max(axis=1)
        errors = rewards + model.gamma * np.where(batch.terminated, 0.0, target_values) - selected_q
        # A terminal state has no value to learn. Where every step ends the episode, use the selected action's.
        return (selected_q if batch.terminated.all() else online_values[~batch.terminated]), np.abs(errors)

    def _compute_q_values(self, observations: Observations, target: bool = False) -> np.ndarray:
        model: Any = self.model
        normalizer = model.get_vec_normalize_env()
        inputs = normalizer.normalize_obs(observations) if normalizer else observations
        if getattr(model, "active_engine", None) == "compiled":  # A torch call would leave its threads spinning.
            return model.q_values(inputs, target)
        return compute_q_values(model, inputs, target).float().cpu().numpy()

    def _log_symptoms(self, symptoms: Symptoms) -> None:
        names = "value", "old_error", "new_error", "forgetting", "ceiling"
        scalars = {f"diagnosis/{name}": value for name in names if (value := getattr(symptoms, name)) is not None}
        log_scalars(self.logger, scalars, symptoms.timestep)
        if len(self.measurements) % MEASUREMENTS_PER_IMAGE == 1:
            self._log_pole_map()

    def _log_pole_map(self) -> None:
        if not self._logs_images or not get_event_writers(self.logger) or self._image_timestep == self.num_timesteps:
            return
        with fork_rng(0, self.model.device):
            q = get_vec_normalize_scale(self.model) * self._compute_q_values(get_pole_states())
        if np.isfinite(q).all():
            log_image(self.logger, "diagnosis/value_and_push", draw_pole_map(q), self.num_timesteps)
        self._image_timestep = self.num_timesteps
