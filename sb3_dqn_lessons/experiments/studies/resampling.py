"""Resample the learning curves of a study's runs on an axis that all seeds of a variant share."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ...callbacks.diagnosis import Diagnosis, Symptoms, diagnose
from ..recipe_json import JsonSettings
from .records import RunRecord

CURVE_POINTS = 60
CURVE_WINDOW = 25
_INITIAL_EPISODE_COUNT = 5


def get_budget(settings: JsonSettings, by_episodes: bool) -> int:
    """Return a variant's budget in episodes, or else in steps. A budget in episodes is converted by the time limit."""
    if by_episodes:
        return settings["total_episodes"]
    return settings.get("total_timesteps") or settings["total_episodes"] * settings.get("max_episode_steps", 500)


def make_axis(budget: int) -> np.ndarray:
    """Return the evenly spaced integers, up to ``budget``, at which a curve is sampled."""
    return np.unique(np.ceil(np.linspace(0, budget, CURVE_POINTS + 1)[1:]).astype(int))


@dataclass(frozen=True)
class RunCurves:
    """One run's curves on the shared axis. They are constant after a run that finished early, and NaN after a failure.

    :param training: The moving mean of the training returns.
    :param greedy: The greedy evaluations.
    :param bias: The predicted minus the obtained value.
    :param value: The median predicted value.
    :param forgetting: The TD error on old transitions divided by that on the newest.
    :param scalars: What the user's code logged, by tag; NaN before the first value and after the last.
    :param by_step: Two rows that are not on the shared axis: steps, and the moving mean of the training returns.
    :param initial_returns: The returns of the first few episodes, which estimate those of a random policy.
    :param diagnosis: The summary of ``value`` and ``forgetting``, if they were measured.
    """

    training: np.ndarray
    greedy: np.ndarray
    bias: np.ndarray
    value: np.ndarray
    forgetting: np.ndarray
    scalars: dict[str, np.ndarray]
    by_step: np.ndarray
    initial_returns: list[float]
    diagnosis: Diagnosis | None

    @classmethod
    def from_record(cls, record: RunRecord, axis: np.ndarray, by_episodes: bool) -> RunCurves:
        """Resample a run on ``axis``, which counts episodes if ``by_episodes`` and otherwise steps."""

        def resample_column(rows: list[list[float]], column: int) -> np.ndarray:
            if not rows:
                return np.full(len(axis), np.nan)
            positions, values = _extract_series(record, rows, column, by_episodes)
            return np.interp(axis, positions, values, left=np.nan, right=None if record.status == "ok" else np.nan)

        symptoms = [Symptoms(*row) for row in record.symptoms]
        symptom_rows = [[measurement.timestep, measurement.value, measurement.forgetting] for measurement in symptoms]
        diagnosis = diagnose(symptoms)
        if diagnosis and record.status == "diverged" and not diagnosis.runs_away:
            diagnosis = None  # It diverged after its last measurement, so it is no evidence of stable values.
        means = compute_moving_mean(record.returns)
        indices = np.linspace(0, len(means) - 1, min(len(means), 2 * CURVE_POINTS)).round().astype(int)
        return cls(
            training=_resample_returns(record, axis, by_episodes),
            greedy=resample_column(record.evaluations, 1),
            bias=resample_column(record.value_bias, 3),
            value=resample_column(symptom_rows, 1),
            forgetting=resample_column(symptom_rows, 2),
            scalars={
                tag: _average_in_bins(*_extract_series(record, rows, 1, by_episodes), axis)
                for tag, rows in record.scalars.items()
                if rows
            },
            by_step=np.array([np.array(record.ends, int)[indices], means[indices]]),
            initial_returns=[value for value in record.returns[:_INITIAL_EPISODE_COUNT] if value is not None],
            diagnosis=diagnosis,
        )


def compute_area(record: RunRecord, horizon: int, by_episodes: bool, greedy: bool) -> float:
    """Return the mean height, up to ``horizon``, of the curve that the report plots; NaN if the run failed.

    :param greedy: Use the greedy evaluations, and not the training returns. The first one also stands for the time
        before it.
    """
    if record.status != "ok" or not (record.evaluations if greedy else record.returns):
        return np.nan
    axis = make_axis(horizon)
    if greedy:
        return float(np.interp(axis, *_extract_series(record, record.evaluations, 1, by_episodes)).mean())
    return float(_resample_returns(record, axis, by_episodes).mean())


def compute_moving_mean(returns: list[float] | np.ndarray) -> np.ndarray:
    return pd.Series(returns, dtype=float).rolling(CURVE_WINDOW, min_periods=1).mean().to_numpy()


def _resample_returns(record: RunRecord, axis: np.ndarray, by_episodes: bool) -> np.ndarray:
    means = compute_moving_mean(record.returns)
    if not len(means):
        return np.full(len(axis), np.nan)
    episode_counts = axis if by_episodes else np.searchsorted(record.ends, axis, side="right")
    curve = means[np.clip(episode_counts, 1, len(means)) - 1]
    if record.status != "ok":  # The first point after the last episode is kept, to show the final mean.
        curve[np.searchsorted(axis, len(means) if by_episodes else record.ends[-1]) + 1 :] = np.nan
    return curve


def _extract_series(
    record: RunRecord, rows: list[list[float]], column: int, by_episodes: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions on the axis of ``rows``, each of which starts with a step, and their ``column``."""
    steps, values = np.array(rows, float)[:, [0, column]].T
    return np.asarray(np.searchsorted(record.ends, steps, side="right")) if by_episodes else steps, values


def _average_in_bins(positions: np.ndarray, values: np.ndarray, axis: np.ndarray) -> np.ndarray:
    """Return the mean of the values since the previous point of ``axis``, interpolated where there are none."""
    means = pd.Series(values).groupby(np.minimum(np.searchsorted(axis, positions), len(axis) - 1)).mean()
    return np.interp(axis, axis[means.index], means, left=np.nan, right=np.nan)
