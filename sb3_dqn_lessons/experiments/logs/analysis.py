"""Measure the wobble of a run from its logs."""

import json
import os
from dataclasses import dataclass, replace
from importlib import import_module

import numpy as np
import pandas as pd

from ...callbacks.support.checks import check_integer
from ...callbacks.wobble import Dip, WobbleReport, measure_wobble
from .curve import SB3_LENGTH_TAG, SB3_MEAN_TAG, Curve
from .reading import read_curve

JSON_VERSION = 1
EPISODE_WINDOW = 25


@dataclass(frozen=True)
class RunWobble:
    """A run's curve and its wobble; ``str()`` describes them.

    :param curve: The values that were read.
    :param report: The result. Its positions are indices into the curve.
    :param dips_tested: False if the values may be a moving mean of unknown length. The report then has no dips.
    """

    curve: Curve
    report: WobbleReport
    dips_tested: bool = True

    def __str__(self) -> str:
        summary, *verdict = self.report.describe(self.curve.timesteps).splitlines()
        lines = [*self.curve.notes, summary, *verdict] if self.dips_tested else [summary, *self.curve.notes]
        return "\n".join([f"Read {self.curve.source}.", *lines])

    def _repr_html_(self) -> str:
        return import_module("sb3_dqn_lessons.pages.notebook").render_wobble(self)

    def to_json(self) -> str:
        """Return the report as JSON, with the source, the notes, and the step at which each dip starts and ends."""
        steps = self.curve.timesteps
        dips = [
            dip._asdict()
            | {
                "start_timestep": int(steps[dip.start]),
                "recovery_timestep": None if dip.recovery is None else int(steps[dip.recovery]),
            }
            for dip in self.report.dips
        ]
        header = {"version": JSON_VERSION, "source": self.curve.source, "notes": self.curve.notes}
        return json.dumps(header | vars(self.report) | {"dips": dips, "dips_tested": self.dips_tested}, indent=2)


def analyse_run(
    path: str | os.PathLike[str],
    window: int | None = None,
    tag: str | None = None,
    *,
    smoothing: int | None = None,
    merge: bool = False,
) -> RunWobble:
    """Read a run and measure its wobble. Raise ``ValueError`` or ``OSError`` with the cause if it cannot be read.

    :param path: A table, an event file, an evaluations.npz or a study's seed-N.json; or a directory with one run.
    :param window: The number of values in the moving mean. By default 25 for episodes, and otherwise 1.
    :param tag: The TensorBoard tag or the column to read, or the tag of a TensorBoard download.
    :param smoothing: How many episodes each logged value is the mean of; 1 if the values are raw. A curve that is not
        known to be of episodes or evaluations is tested for dips only if this is given.
    :param merge: Treat all the Monitor files of the directory as the environments of one run.
    """
    curve = read_curve(path, tag, merge)
    if smoothing is not None:
        smoothing = check_integer("smoothing", smoothing)
    elif curve.unit != "point":
        smoothing = 1
    unit = "episode" if curve.unit == "point" and smoothing == 1 else curve.unit
    if window is None:
        window = EPISODE_WINDOW if unit == "episode" else 1
    report = measure_wobble(curve.values, window, unit=unit)
    if smoothing == 1:
        return RunWobble(curve, report)
    # A moving mean turns noise into slow oscillations, which the dip test would take for dips.
    if smoothing is None:
        dips, note = [], _describe_untested_curve(curve)
    else:
        indices = _select_independent_points(curve, smoothing)
        dips = _find_dips(curve.values, indices, window)
        note = f"Dips were sought among the {len(indices):,} points that share no episodes."
    return RunWobble(replace(curve, notes=[*curve.notes, note]), replace(report, dips=dips), smoothing is not None)


def _describe_untested_curve(curve: Curve) -> str:
    if curve.name != SB3_MEAN_TAG:
        return f"Dips were not sought, because {curve.name} may be a moving mean. If it is raw, pass --smoothing 1."
    advice = "Pass the run's Monitor files or event files."
    if curve.episode_lengths is not None:
        advice = "Pass the model's stats_window_size, which is 100 by default, as in --smoothing 100."
    return f"Dips were not sought, because the log does not record how many episodes each mean covers. {advice}"


def _select_independent_points(curve: Curve, smoothing: int) -> list[int]:
    """Return the indices of values whose windows of ``smoothing`` episodes do not overlap."""
    if curve.episode_lengths is None:
        raise ValueError(
            f"smoothing={smoothing} requires {SB3_MEAN_TAG} with {SB3_LENGTH_TAG}, to locate each mean's episodes, but "
            f"only {curve.source} was found. Pass the run's Monitor files, event files or progress.csv."
        )
    indices, previous_end = [], 0
    for index, start in enumerate(curve.timesteps - smoothing * curve.episode_lengths):
        if start >= previous_end:
            indices.append(index)
            previous_end = curve.timesteps[index]
    return indices


def _find_dips(values: np.ndarray, indices: list[int], window: int) -> list[Dip]:
    """Return the dips of ``values[indices]``, with their positions and depths in the whole curve."""
    means = pd.Series(values).rolling(window, min_periods=1).mean().to_numpy()
    dips = []
    for start, detected, recovery, *_ in measure_wobble(values[indices], 1).dips:
        before, end = indices[start - 1], None if recovery is None else indices[recovery]
        level, lowest = float(means[before]), float(means[before:end].min())
        if lowest < level:
            dips.append(Dip(indices[start], indices[detected], end, level, level - lowest))
    return dips
