"""Record a run: its history, its logger, the callbacks that feed both, and its progress display."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.logger import DISABLED, HumanOutputFormat, KVWriter, Logger, TensorBoardOutputFormat
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter

from ...callbacks import Evaluation, Symptoms, ValueBias
from ...callbacks.support.episodes import EpisodeTracker

MAX_SCALAR_POINTS = 1_000
EVENT_FILE_SUFFIX = ".run"  # Distinguishes a run's own event files from any others in its directory.
_LIBRARY_MODULES = "stable_baselines3.", "sb3_contrib.", "sb3_dqn_lessons."
# An off-policy algorithm dumps its logs only when episodes end, which in a continuing task is never.
MAX_STEPS_BETWEEN_DUMPS = 2_500
MAX_SECONDS_BETWEEN_LINES = 30
_REFRESH_SECONDS = 0.2


@dataclass
class History:
    """Everything that a checkpoint, or the record of a failed run, must keep beside the model.

    :param returns: The return of each training episode.
    :param lengths: Its steps.
    :param ends: The step at which it ended.
    :param scalars: For each tag that user code logged, pairs of step and value.
    """

    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    evaluations: list[Evaluation] = field(default_factory=list)
    value_bias: list[ValueBias] = field(default_factory=list)
    symptoms: list[Symptoms] = field(default_factory=list)
    scalars: dict[str, list[list[float]]] = field(default_factory=dict)

    def add_scalar(self, tag: str, step: int, value: float) -> None:
        """Add a point. Past ``MAX_SCALAR_POINTS``, keep the last point in each of at most half as many step ranges."""
        points = self.scalars.setdefault(tag, [])
        points.append([step, value])
        if len(points) > MAX_SCALAR_POINTS:
            shift = (step // (MAX_SCALAR_POINTS // 2)).bit_length()
            points[:] = {int(point[0]) >> shift: point for point in points}.values()

    def to_json(self) -> str:
        count = len(self.ends)  # Ctrl-C can arrive between the three appends of an episode.
        return json.dumps(vars(self) | {"returns": self.returns[:count], "lengths": self.lengths[:count]})

    @classmethod
    def from_json(cls, text: bytes) -> History:
        history = cls(**json.loads(text))
        history.evaluations = [Evaluation(*row) for row in history.evaluations]
        history.value_bias = [ValueBias(*row) for row in history.value_bias]
        history.symptoms = [Symptoms(*row) for row in history.symptoms]
        return history


class _EventWriter(TensorBoardOutputFormat):
    """SB3's TensorBoard output, with one event for all the scalars of a step, and no repeated points."""

    def __init__(self, directory: Path, first_step: int) -> None:
        # With `purge_step`, TensorBoard drops whatever a killed process logged after its last checkpoint.
        self.writer = SummaryWriter(
            directory, purge_step=first_step, max_queue=10_000, flush_secs=5, filename_suffix=EVENT_FILE_SUFFIX
        )
        self._is_closed = False
        self._last_steps: dict[str, int] = {}

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        for_tensorboard = (item for item in key_values.items() if "tensorboard" not in key_excluded.get(item[0], ()))
        self.write_values({key: value for key, value in for_tensorboard if self._last_steps.get(key) != step}, step)

    def write_values(self, values: dict[str, Any], step: int) -> None:
        """Write ``values``, even if their tags already have a point at ``step``."""
        self._last_steps |= dict.fromkeys(values, step)
        scalars = [Summary.Value(tag=key, simple_value=float(x)) for key, x in values.items() if _is_scalar(x)]
        if scalars and self.writer.file_writer:
            self.writer.file_writer.add_summary(Summary(value=scalars), step)
        if len(scalars) < len(values):  # Text, histograms, figures and videos.
            others = {key: value for key, value in values.items() if not _is_scalar(value)}
            super().write(others, dict.fromkeys(others, ()), step)


class RunLogger(Logger):
    """Write each value that user code records at its own step, and keep the scalars in ``history``.

    SB3's logger keeps only the last value before each ``dump``. That still holds for what the algorithm records.

    :param directory: For the event file; None writes none.
    """

    def __init__(self, directory: Path | None, model: BaseAlgorithm, history: History) -> None:
        self._events = None if directory is None else _EventWriter(directory, model.num_timesteps + 1)
        outputs: list[KVWriter] = [] if self._events is None else [self._events]
        super().__init__(directory and str(directory), outputs + make_console_outputs(model.verbose))  # type: ignore[arg-type]
        self._model, self._history = model, history
        self._averaged_user_keys: set[str] = set()
        self.last_dump_step = model.num_timesteps

    def record(self, key: str, value: Any, exclude: str | tuple[str, ...] | None = None) -> None:
        exclude = self.to_tuple(exclude)
        if "tensorboard" not in exclude and self.level != DISABLED and _is_called_by_user_code():
            if _is_scalar(value):
                self._history.add_scalar(key, self._model.num_timesteps, float(value))
            if self._events:
                self._events.write_values({key: value}, self._model.num_timesteps)
            exclude += ("tensorboard",)
        self.name_to_value[key], self.name_to_excluded[key] = value, exclude

    def record_mean(self, key: str, value: float | None, exclude: str | tuple[str, ...] | None = None) -> None:
        super().record_mean(key, value, exclude)
        if "tensorboard" not in self.to_tuple(exclude) and _is_called_by_user_code():
            self._averaged_user_keys.add(key)

    def dump(self, step: int = 0) -> None:
        for key in self._averaged_user_keys & self.name_to_value.keys():
            self._history.add_scalar(key, step, float(self.name_to_value[key]))
        self._averaged_user_keys.clear()
        self.last_dump_step = self._model.num_timesteps
        super().dump(step)

    def write_episode(self, episode_return: float, length: int) -> None:
        """Write a finished episode to TensorBoard, with the algorithm's latest values."""
        if self._events and self.level != DISABLED:
            latest = {}
            for key, exclude in self.name_to_excluded.items():
                if "tensorboard" not in exclude and key not in self.name_to_count:  # A mean waits for its dump.
                    latest[key], self.name_to_excluded[key] = self.name_to_value[key], (*exclude, "tensorboard")
            episode = {"episode/return": episode_return, "episode/length": length}
            self._events.write_values(episode | latest, self._model.num_timesteps)


def make_console_outputs(verbose: int) -> list[KVWriter]:
    """Return SB3's table on stdout if ``verbose`` asks for it."""
    return [HumanOutputFormat(sys.stdout)] if verbose else []


def _is_scalar(value: object) -> bool:
    return isinstance(value, float | int | np.bool_ | Real) or (
        isinstance(value, np.ndarray | torch.Tensor) and value.ndim == 0
    )


def _is_called_by_user_code() -> bool:
    return not sys._getframe(2).f_globals.get("__name__", "").startswith(_LIBRARY_MODULES)


class StridedCallbacks(CallbackList):
    """This package's callbacks, without the calls that they ignore, which would add 10% to the cost of a step.

    :param stride: They are called when an episode ends, and otherwise once in this many steps.
    """

    read_only = True

    def __init__(self, callbacks: list[BaseCallback], stride: int) -> None:
        super().__init__(callbacks)
        self.stride = stride

    def on_step(self) -> bool:
        dones = self.locals["dones"].tolist()
        return super().on_step() if True in dones or self.model.num_timesteps % self.stride < len(dones) else True

    def on_rollout_start(self) -> None:
        pass

    def on_rollout_end(self) -> None:
        pass

    def update_locals(self, locals_: dict[str, Any]) -> None:
        self.locals.update(locals_)  # Every child received this same dict in on_training_start.


class StartMarker(BaseCallback):
    """As the last of a list of callbacks, records whether all of them have passed ``on_training_start``."""

    read_only = True
    has_started = False

    def _on_training_start(self) -> None:
        self.has_started = True
        self.locals = {}  # They refer to this callback and to the model, which would be a reference cycle.

    def update_locals(self, locals_: dict[str, Any]) -> None:
        pass

    def _on_step(self) -> bool:
        return True


class Recorder(BaseCallback):
    """Add each training episode to ``history`` and to the logs.

    :param total_episodes: Stop training when ``history`` has this many episodes.
    :param finish_step: Called at the end of each ``on_step``.
    """

    def __init__(
        self, history: History, run_logger: RunLogger, total_episodes: int | None, finish_step: Callable[[], None]
    ) -> None:
        super().__init__()
        self._history, self._run_logger = history, run_logger
        self._total_episodes, self._finish_step = total_episodes, finish_step
        self._episodes = EpisodeTracker()

    def _on_training_start(self) -> None:
        self._episodes.start(self.model)
        self._dumps_per_episode = isinstance(self.model, OffPolicyAlgorithm)

    def _on_step(self) -> bool:
        history, logger = self._history, self._run_logger
        for episode in self._episodes.step(self.locals):
            history.returns.append(episode.reward)
            history.lengths.append(episode.length)
            history.ends.append(self.num_timesteps)
            logger.write_episode(episode.reward, episode.length)
            if len(history.returns) == self._total_episodes:
                break
        if self._dumps_per_episode and self.num_timesteps - logger.last_dump_step > MAX_STEPS_BETWEEN_DUMPS:
            self.model.dump_logs()
            logger.last_dump_step = self.num_timesteps  # A callback may have given the model another logger.
        self._finish_step()
        return len(history.returns) != self._total_episodes


class ProgressDisplay:
    """A context manager that shows the fraction of the budget used, the time left, and any evaluation in progress.

    :param get_position: Returns the fraction of the budget used, and the number of steps taken.
    """

    def __init__(self, title: str, get_position: Callable[[], tuple[float, int]]) -> None:
        self._title, self._get_position = title, get_position
        self._fraction, self._step = get_position()
        self._first_fraction = self._fraction
        self._start_time = self._shown_time = time.monotonic()
        self._shown_stage: tuple[int, bool] | None = None
        console = Console(stderr=True)
        self._is_interactive = console.is_interactive or console.is_jupyter
        columns = TextColumn("{task.description}", markup=False), BarColumn(20), TextColumn("{task.fields[status]}")
        self._bar = Progress(
            *columns,
            console=console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=console.is_terminal and Console().is_terminal,
        )
        self._task = self._bar.add_task(title, total=1, status="")

    def __enter__(self) -> ProgressDisplay:
        if self._is_interactive:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_interactive:
            self._bar.stop()

    def update_training(self) -> None:
        if self._is_due(evaluating=False):
            done, elapsed = self._fraction - self._first_fraction, self._shown_time - self._start_time
            has_estimate = done > 0 and self._fraction < 1 and elapsed >= 1
            seconds_left = elapsed * (1 - self._fraction) / done if done > 0 else 0
            self._show_status(f"{timedelta(seconds=round(seconds_left))} left" if has_estimate else "")

    def update_evaluation(self, step_count: int, finished_count: int, episode_count: int) -> None:
        if self._is_due(evaluating=True):
            self._show_status(f"evaluating: {finished_count}/{episode_count} episodes, step {step_count:,}")

    def _is_due(self, evaluating: bool) -> bool:
        """A line is due at each tenth of the budget, and when the final evaluation starts."""
        self._fraction, self._step = self._get_position()
        now, stage = time.monotonic(), (int(10 * self._fraction), evaluating and self._fraction == 1)
        interval = _REFRESH_SECONDS if self._is_interactive else MAX_SECONDS_BETWEEN_LINES
        if stage == self._shown_stage and now - self._shown_time < interval:
            return False
        self._shown_time, self._shown_stage = now, stage
        return True

    def _show_status(self, detail: str) -> None:
        status = ", ".join(filter(None, [f"{int(100 * self._fraction)}%", f"step {self._step:,}", detail]))
        if self._is_interactive:
            self._bar.update(self._task, completed=self._fraction, status=status)
        else:
            self._bar.console.out(f"{self._title}: {status}", highlight=False)
