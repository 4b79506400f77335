"""A learning curve, whatever it was read from, and how the segments of a resumed log are joined into one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

type Unit = Literal["episode", "evaluation", "point"]
ENVIRONMENT_STEPS, LOGGED_STEPS = "Environment steps", "Step, as logged"
SB3_MEAN_TAG, SB3_LENGTH_TAG = "rollout/ep_rew_mean", "rollout/ep_len_mean"
# The tags under which a learning curve is logged, in order of preference, each with its unit and its axis label.
KNOWN_TAGS: dict[str, tuple[Unit, str]] = {
    "episode/return": ("episode", "Return"),
    "charts/episodic_return": ("episode", "Return"),
    "return": ("episode", "Return"),
    "eval/mean_reward": ("evaluation", "Mean evaluation return"),
    "best_model/mean_reward": ("evaluation", "Mean evaluation return"),
    SB3_MEAN_TAG: ("point", "Mean return of recent episodes"),
}


@dataclass(frozen=True)
class Curve:
    """A learning curve.

    :param values: Returns or scores, in order.
    :param timesteps: The step of each value.
    :param name: The tag or column that the values were logged under.
    :param source: A description of the files that were read.
    :param notes: Remarks for the user, such as which values were omitted.
    :param axis: What ``timesteps`` counts.
    :param episode_lengths: The mean episode length at each value, if the log has it.
    """

    values: np.ndarray
    timesteps: np.ndarray
    name: str
    source: str
    notes: list[str] = field(default_factory=list)
    axis: str = ENVIRONMENT_STEPS
    episode_lengths: np.ndarray | None = None

    @property
    def unit(self) -> Unit:
        """What one value is. A ``"point"`` may be a moving mean."""
        if self.name in KNOWN_TAGS:
            return KNOWN_TAGS[self.name][0]
        return "episode" if self.name.endswith(" of each episode") else "point"

    @property
    def quantity(self) -> str:
        """What the values measure."""
        return KNOWN_TAGS[self.name][1] if self.name in KNOWN_TAGS else self.name


class Segment(NamedTuple):
    """The steps that one process logged, and its writer's ``purge_step``."""

    steps: np.ndarray
    purge_step: int | None = None


def select_latest_run(segments: list[Segment]) -> tuple[np.ndarray, list[str]]:
    """Return the indices of the latest run's points in the concatenated segments, and notes on the omitted points."""
    all_steps = np.concatenate([segment.steps for segment in segments])
    indices, offset, run_count, replaced_count = np.empty(0, int), 0, 1, 0
    for segment in segments:
        if len(indices) and len(segment.steps) and _is_new_run(segment, all_steps[indices]):
            indices, run_count, replaced_count = indices[:0], run_count + 1, 0
        # A run that resumes from a checkpoint discards what it logged after that checkpoint.
        if limits := [*segment.steps[:1], *([] if segment.purge_step is None else [segment.purge_step])]:
            is_valid = all_steps[indices] < min(limits)
            indices, replaced_count = indices[is_valid], replaced_count + np.sum(~is_valid).item()
        indices = np.append(indices, offset + np.arange(len(segment.steps)))
        offset += len(segment.steps)
    notes = [f"{run_count} separate runs are logged here, and only the last was read."] if run_count > 1 else []
    if replaced_count:
        notes.append(f"Omitted {replaced_count:,} values from steps that a resume repeated.")
    return indices, notes


def split_at_restarts(steps: np.ndarray) -> list[Segment]:
    """Split ``steps`` wherever they decrease."""
    return [Segment(part) for part in np.split(steps, np.flatnonzero(np.diff(steps) < 0) + 1)]


def make_steps_cumulative(steps: np.ndarray) -> np.ndarray:
    """Return ``steps`` as one increasing count, where each further ``learn`` call restarted from zero."""
    restarts = np.where(np.diff(steps) < 0, steps[:-1], 0)
    return steps + np.append(0, restarts.cumsum())[: len(steps)]


def format_listing(items: Sequence[object], limit: int = 5) -> str:
    """Join the first ``limit`` items, for a message."""
    return ", ".join(map(str, items[:limit])) + (", ..." if len(items) > limit else "")


def _is_new_run(segment: Segment, earlier_steps: np.ndarray) -> bool:
    """Return whether ``segment`` starts at step 0, to within the interval between its first points."""
    if segment.purge_step is not None:
        return segment.purge_step <= 1
    interval = np.diff((segment.steps if len(segment.steps) > 1 else earlier_steps)[:11]).max(initial=0)
    return bool(segment.steps[0] < max(2 * interval, earlier_steps[0] + interval))
