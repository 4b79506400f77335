"""Train one recipe on one seed: ``train``, its result, and everything around its call of ``learn``."""

import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.monitor import Monitor

from ...agent.dqn import LessonDQN
from ...callbacks import (
    BestModelCallback,
    Diagnosis,
    DiagnosisCallback,
    Evaluation,
    Symptoms,
    ValueBias,
    ValueBiasCallback,
    WobbleCallback,
    WobbleReport,
    evaluate,
)
from ...callbacks.diagnosis import CHECK_FREQ, diagnose
from ...callbacks.evaluation import track_progress
from ...callbacks.support.inspection import AnyEnv
from ...callbacks.support.logs import log_scalars
from ...callbacks.support.serialization import serialize_model
from ..environments import Environments
from ..files import FORMAT, LOCK, encode_json, lock_directory, write_bytes, write_json
from ..migrations import StoredRecipe
from ..models import build_model, check_seed
from ..recipe_json import describe_defaults, describe_recipe, fill_defaults, get_library_versions, list_object_settings
from ..recipes import RecipeLike, VariantLike, get_recipe
from ..settings import Callbacks, EnvLike, Recipe
from ..signals import STOP_EXCEPTIONS, handle_stop_signals, raise_if_stopped
from .checkpoint import CHECKPOINT, EPISODES, collect_entries, load_checkpoint, save_checkpoint
from .directory import LOGS, OBJECTS, RECORD, back_up_run, check_directory, delete_backup, restore_backup
from .eval_env import make_eval_env, serialize_objects
from .hparams import SCORE_TAG, make_hparams_event, write_events
from .recorder import History, ProgressDisplay, Recorder, RunLogger, StartMarker, StridedCallbacks, make_console_outputs
from .resume import get_resumed_recipe, get_variant_name

if TYPE_CHECKING:
    from ..video import Video

SCORE_SEED = 1000  # Lesson 2 scores on the episodes seeded from here.
CHECKPOINT_SECONDS = 300
MAX_DIAGNOSIS_COUNT = 50
MAX_CALLBACK_STRIDE = 100
# With a budget in episodes and no known time limit, a run still ends after this many steps per episode.
STEPS_PER_EPISODE = 10_000


@dataclass
class Run:
    """A finished run.

    :param model: The last network, of the recipe's ``algorithm``.
    :param returns: The return of each training episode.
    :param ends: The step at which each training episode ended.
    :param score: The recipe's score.
    :param best_score: The best network's mean return on fresh episodes.
    :param last_score: The last network's mean return on the same episodes.
    :param best_timestep: The step at which the best network was chosen.
    :param wobble: The drawdown and the dips of the training returns.
    :param evaluations: The greedy scores during training.
    :param value_bias: Predicted against obtained values, if the recipe has a ``value_bias_freq``.
    :param recipe: The settings used.
    :param out: The run's directory, if it has one.
    :param symptoms: The measurements of runaway values and forgetting, if the algorithm is of DQN's family.
    :param seed: The run's seed.
    """

    model: Any
    returns: np.ndarray = field(repr=False)
    ends: np.ndarray = field(repr=False)
    score: float
    best_score: float
    last_score: float
    best_timestep: int | None
    wobble: WobbleReport
    evaluations: list[Evaluation] = field(repr=False)
    value_bias: list[ValueBias] = field(repr=False)
    recipe: Recipe
    out: Path | None
    symptoms: list[Symptoms] = field(default_factory=list, repr=False)
    seed: int = 0

    @property
    def diagnosis(self) -> Diagnosis | None:
        """Whether the values ran away, and whether the network forgot; None if that was not measured."""
        return diagnose(self.symptoms)

    def _repr_html_(self) -> str:
        return import_module("sb3_dqn_lessons.pages.notebook").render_run(self)

    def record(
        self,
        out: str | os.PathLike[str] | None = None,
        n_episodes: int = 1,
        seed: int = 0,
        *,
        max_steps: int | None = None,
        fps: float | None = None,
    ) -> Video:
        """Record the last network, as :func:`record_video` does. In Jupyter the result displays as an animation."""
        from ..video import record_video  # It loads SciPy, which training does not need.

        with closing(make_eval_env(self.recipe, seed=self.seed, render_mode="rgb_array")) as env:
            return record_video(self.model, env, out, n_episodes, seed, max_steps=max_steps, fps=fps)


def train(
    recipe: RecipeLike = "lesson1",
    variant: VariantLike = "full",
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    *,
    env: EnvLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    callback: Callbacks | Callable[[], Callbacks] | str | None = (),
    progress: bool = False,
    **overrides: Any,
) -> Run:
    """Train a recipe, keeping the best network and measuring the wobble.

    :param recipe: As in :func:`make_model`, and so are ``variant``, ``seed``, ``env`` and ``overrides``.
    :param out: A directory for the models, the TensorBoard logs and a checkpoint. ``None`` stores nothing.
    :param resume: Continue the run in ``out``, if there is one. A named recipe continues with its stored settings.
    :param overwrite: Replace the run in ``out``, if there is one.
    :param callback: More SB3 callbacks, or a function that returns them.
    :param progress: Show the progress on stderr: a bar in a terminal, and lines when it is redirected.
    """
    if isinstance(callback, BaseCallback):
        callback = [callback]
    elif isinstance(callback, str) or callable(callback):
        overrides["callback"], callback = callback, None
    directory = None if out is None else Path(out).expanduser()
    if resume and overwrite:
        raise ValueError("resume=True and overwrite=True exclude each other. Choose one.")
    if resume and directory is None:
        raise ValueError("resume=True requires the run's directory as out, got out=None.")
    training = Training(directory, resume, overwrite, progress)
    return training.train(recipe, variant, seed, {"env": env, **overrides}, callback or ())


def _make_eval_env(environments: Environments, on_eval_env: Callable[[AnyEnv], None] | None) -> AnyEnv:
    env = environments.make_eval_env(batched=True)
    if on_eval_env:
        on_eval_env(env)
    return env


@dataclass(eq=False)
class Training:
    """One run, from its recipe to its scores. After a failure, it still has its ``history`` and any ``model``.

    :param directory: As ``out`` in :func:`train`, whose ``resume``, ``overwrite`` and ``progress`` follow.
    :param share_objects: As in :func:`build_model`.
    :param keep_best_files: Keep the best model for :meth:`export_best_model`, in a run without a directory.
    :param on_eval_env: Called with each new environment of the scoring task, before its first reset.
    """

    directory: Path | None = None
    resume: bool = False
    overwrite: bool = False
    show_progress: bool = False
    share_objects: bool = True
    keep_best_files: bool = False
    on_eval_env: Callable[[AnyEnv], None] | None = None

    def __post_init__(self) -> None:
        self.history, self._checkpoint_time = History(), time.monotonic()
        self._stack, self._start_marker = ExitStack(), StartMarker()
        self._stored_record: dict[str, Any] | None = None
        self._is_locked = self._has_written_record = self._has_stepped = False
        self._callbacks: StridedCallbacks | None = None
        self._progress: ProgressDisplay | None = None

    @property
    def has_started(self) -> bool:
        """Whether every callback has passed ``on_training_start``."""
        return self._start_marker.has_started

    def train(
        self,
        recipe: RecipeLike,
        variant: VariantLike,
        seed: int,
        overrides: dict[str, Any],
        callbacks: Sequence[BaseCallback] = (),
    ) -> Run:
        """Train for the rest of the budget, with ``callbacks`` in addition to the recipe's, and score the run."""
        with handle_stop_signals(), self._stack:
            self._resolve_recipe(recipe, variant, seed, overrides)
            try:
                with handle_stop_signals():  # So that _finish_run receives a signal's exception, and not a substitute.
                    self._run_learning(callbacks)
            except BaseException as error:
                self._finish_run(error)
                raise
            self._finish_run(None)
            return self._score_run()

    def export_best_model(self) -> dict[str, bytes]:
        """Return, by file name, what ``make_eval_env`` and ``dqn-lessons evaluate`` read from a run's directory."""
        record = encode_json(self._make_record(), indent=2).encode()
        return self._best.get_best_files() | {RECORD: record, OBJECTS: serialize_objects(self.recipe)}

    def _resolve_recipe(self, recipe: RecipeLike, variant: VariantLike, seed: int, overrides: dict[str, Any]) -> None:
        """Set ``recipe``, and reject an invalid request before the user's environment opens its files."""
        if self.directory is not None and self.directory.exists():
            self._lock_directory(self.directory)
        if self._stored_record:
            self.recipe = get_resumed_recipe(self._stored_record, self.directory, recipe, variant, seed, overrides)
        else:
            self.recipe = get_recipe(recipe, variant, **overrides)
        check_seed(seed, self.recipe)
        self.seed, self._variant = int(seed), variant
        self._environments = Environments(self.recipe, self.seed)
        # Far from the training seeds, SCORE_SEED and those of other runs; and below 2**31 with all its episodes.
        self._eval_seed = 2**30 + self.seed * 1_000_003 % (2**30 - 2**21)

    def _run_learning(self, callbacks: Sequence[BaseCallback]) -> None:
        self.model = model = build_model(self.recipe, self.seed, self.share_objects)
        if self.directory is not None:
            self.model = model = self._open_directory(self.directory, model)
        elif self.keep_best_files:
            serialize_model(model)  # Raises now, instead of after training, if the model cannot be saved.
        self._make_eval_env = partial(_make_eval_env, self._environments, self.on_eval_env)
        self._first_step = model.num_timesteps
        self._logger = RunLogger(self.directory and self.directory / LOGS, model, self.history)
        model.set_logger(self._logger)
        # The caller may continue with `learn`, after this logger is closed.
        self._stack.callback(model.set_logger, Logger(None, make_console_outputs(model.verbose)))
        self._stack.callback(self._logger.close)
        if self.show_progress:
            display = ProgressDisplay(
                f"Training {self.recipe.name}", lambda: (min(self._get_budget_fraction(), 1), model.num_timesteps)
            )
            self._progress = self._stack.enter_context(display)
            self._stack.callback(setattr, self, "_progress", None)  # It refers back to this object.
            self._stack.enter_context(track_progress(display.update_evaluation))
        model.learn(self._get_remaining_steps(), self._make_callback(callbacks), reset_num_timesteps=False)

    def _finish_run(self, error: BaseException | None) -> None:
        """Write the checkpoint, after an ``error`` too; or undo a run that failed before its first step."""
        if self._callbacks is not None:
            # These are reference cycles, which would keep the replay buffer alive through a study's next runs.
            self._callbacks.locals.clear()
            self._callbacks.callbacks.clear()
            if error is None or (isinstance(error, STOP_EXCEPTIONS) and self.model.num_timesteps > self._first_step):
                self._commit_directory()
        if self._has_stepped:
            self._save_checkpoint(raise_errors=error is None)
            has_dumped = isinstance(self.model, LessonDQN) and self._logger.last_dump_step == self.model.num_timesteps
            if not has_dumped:  # SB3's algorithms drop what they record after their last dump.
                self.model.dump_logs()
        elif self.directory is not None and self._has_written_record:
            if self._stored_record:
                write_json(self.directory / RECORD, self._stored_record, indent=2)
            if hasattr(self, "_logger"):
                self._logger.close()  # Otherwise it would write again to the file that is about to be deleted.
            restore_backup(self.directory)

    def _score_run(self) -> Run:
        recipe, best, history = self.recipe, self._best, self.history
        if best.fresh_score is not None and best.evaluations[-1] == (best.best_timestep, best.best_score):
            last_score = best.fresh_score  # The last network is the best one, so it has just run these episodes.
        else:
            last_score = self._evaluate_model(recipe.n_final_episodes, best.fresh_seed)
        if recipe.scores_greedily:
            score = self._evaluate_model(recipe.score_episodes, SCORE_SEED)
        else:
            score = float(np.mean(history.returns[-recipe.score_episodes :])) if history.returns else math.nan
        log_scalars(self._logger, {"eval/last_score": last_score, SCORE_TAG: score}, self.model.num_timesteps)
        return Run(
            model=self.model,
            returns=np.array(history.returns),
            ends=np.array(history.ends),
            score=score,
            best_score=math.nan if best.fresh_score is None else best.fresh_score,
            last_score=last_score,
            best_timestep=best.best_timestep,
            wobble=self._wobble.report,
            evaluations=history.evaluations,
            value_bias=history.value_bias,
            recipe=recipe,
            out=self.directory,
            symptoms=history.symptoms,
            seed=self.seed,
        )

    def _lock_directory(self, directory: Path) -> None:
        if not self._is_locked:
            if directory.is_dir() and not (directory / LOCK).exists():  # A rejected directory gains no lock file.
                check_directory(directory, self.resume, self.overwrite)
            self._stack.enter_context(lock_directory(directory))
            self._is_locked = True
            restore_backup(directory)
            self._stored_record = check_directory(directory, self.resume, self.overwrite)

    def _open_directory(self, directory: Path, model: BaseAlgorithm) -> BaseAlgorithm:
        """Write run.json, and return the model to train."""
        try:
            collect_entries(model, self.history)
        except TypeError as error:
            raise ValueError(f"The run cannot be stored in out={str(directory)!r}. {error}") from error
        record, self._objects = self._make_record(), serialize_objects(self.recipe)
        self._lock_directory(directory)
        if not self._stored_record:
            back_up_run(directory)
        elif (directory / CHECKPOINT).exists():
            model, self.history = load_checkpoint(directory, model, self.recipe.agent.keys())
        else:
            print(f"The run in {directory} ended before its first checkpoint, so it starts again.", file=sys.stderr)
        self._has_written_record = True
        write_json(directory / RECORD, record, indent=2)
        # A separate file, replaced at each start, because TensorBoard keeps the first row that it finds for a run.
        settings = fill_defaults(record["settings"], describe_defaults(self.recipe.algorithm))
        row = make_hparams_event(settings, record["variant"], self.seed)
        write_events(directory / LOGS / "events.out.tfevents.0.hparams", [row])
        return model

    def _make_record(self) -> dict[str, Any]:
        stored = self._stored_record
        return {
            "initial_format": StoredRecipe.from_record(stored).initial_format if stored else FORMAT,
            "variant": get_variant_name(self._variant),
            "settings": describe_recipe(self.recipe) | {"seed": self.seed},
            "object_settings": list_object_settings(self.recipe),
            "versions": get_library_versions(),
        }

    def _make_callback(self, extra_callbacks: Sequence[BaseCallback]) -> BaseCallback:
        recipe, history, environments = self.recipe, self.history, self._environments
        self._best = best = BestModelCallback(
            self._make_eval_env,
            self.directory,
            recipe.eval_freq,
            recipe.n_eval_episodes,
            eval_every_episodes=recipe.eval_every_episodes,
            n_final_episodes=recipe.n_final_episodes,
            seed=self._eval_seed,
            max_envs=environments.scoring.max_envs,
            keep_files=self.keep_best_files,
        )
        self._stack.callback(best.close)
        best.evaluations += history.evaluations
        history.evaluations = best.evaluations
        self._wobble = WobbleCallback(earlier_returns=history.returns)
        callbacks = [Recorder(history, self._logger, recipe.total_episodes, self._finish_step), best, self._wobble]
        if DiagnosisCallback.supports_model(self.model):
            diagnosis = DiagnosisCallback(max(CHECK_FREQ, (recipe.total_timesteps or 0) // MAX_DIAGNOSIS_COUNT))
            diagnosis.measurements += history.symptoms
            history.symptoms = diagnosis.measurements
            callbacks.append(diagnosis)
        if recipe.value_bias_freq:  # On the training task, whose rewards the values predict.
            make_env, seed = environments.make_training_copy, self._eval_seed + 2**19
            bias = ValueBiasCallback(make_env, recipe.value_bias_freq, 5, seed=seed, max_envs=environments.max_envs)
            bias.measurements += history.value_bias
            history.value_bias = bias.measurements
            callbacks.append(bias)

        created = recipe.callback() if recipe.callback else []
        user_callbacks = [*extra_callbacks, *(created if isinstance(created, list | tuple) else [created])]
        if invalid := [callback for callback in user_callbacks if not isinstance(callback, BaseCallback)]:
            raise ValueError(f"callback must give SB3 callbacks, got {invalid[0]!r}.")
        if user_callbacks:
            self._callbacks = StridedCallbacks(callbacks, self._get_stride())
            return CallbackList([self._callbacks, *user_callbacks, self._start_marker])
        self._callbacks = StridedCallbacks([*callbacks, self._start_marker], self._get_stride())
        return self._callbacks

    def _get_stride(self) -> int:
        """An outermost ``Monitor`` records every episode, so no callback needs the rewards between episode ends."""
        envs = getattr(self.model.env and self.model.env.unwrapped, "envs", [None])
        if not all(isinstance(env, Monitor) for env in envs):
            return 1
        return math.gcd(MAX_CALLBACK_STRIDE, self.recipe.eval_freq, self.recipe.value_bias_freq or 0)

    def _get_remaining_steps(self) -> int:
        """Return the steps to ask ``learn`` for. A budget in episodes stops it sooner."""
        recipe = self.recipe
        episode_steps = recipe.max_episode_steps or STEPS_PER_EPISODE
        budget = recipe.total_timesteps or (recipe.total_episodes or 0) * episode_steps
        return 0 if self._get_budget_fraction() >= 1 else max(budget - self.model.num_timesteps, 0)

    def _get_budget_fraction(self) -> float:
        by_steps = self.model.num_timesteps / (self.recipe.total_timesteps or math.inf)
        return max(by_steps, len(self.history.returns) / (self.recipe.total_episodes or math.inf))

    def _evaluate_model(self, episode_count: int, seed: int) -> float:
        max_envs = self._environments.scoring.max_envs
        return float(evaluate(self.model, self._make_eval_env, episode_count, seed, max_envs=max_envs).mean())

    def _finish_step(self) -> None:
        self._commit_directory()
        raise_if_stopped()
        if self._progress:
            self._progress.update_training()
        if time.monotonic() - self._checkpoint_time > CHECKPOINT_SECONDS:
            self._save_checkpoint(raise_errors=False)

    def _commit_directory(self) -> None:
        """Delete the overwritten run, now that this one is known to train."""
        if self._has_stepped:
            return
        self._has_stepped = True
        if self.directory is not None:
            delete_backup(self.directory)
            write_bytes(self.directory / OBJECTS, self._objects)

    def _save_checkpoint(self, raise_errors: bool) -> None:
        """:param raise_errors: Raise if anything but episodes.csv, which a resume writes again, is not stored."""
        if self.directory is not None:
            errors = save_checkpoint(self.directory, self.model, self.history)
            for name, error in errors.items():
                message = f"Cannot write {self.directory / name}: {error.strerror or error}."
                if raise_errors and name != EPISODES:
                    raise OSError(error.errno, f"{message} Files not written: {', '.join(errors)}.") from error
                print(f"{message} The next checkpoint, or a resume, tries again.", file=sys.stderr)
        self._checkpoint_time = time.monotonic()
