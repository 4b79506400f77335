"""Keep the best network of a run, and estimate its score without selection bias."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback

from .evaluation import collect_greedy_episodes, get_step_cap
from .support import best_model_files
from .support.base import PeriodicCallback, require_step_locals
from .support.best_model_files import BestModel, EvaluationLog, Record
from .support.checks import check_integer
from .support.eval_envs import EnvSource, EvalEnvs
from .support.files import RunLock, remove_temporary_files
from .support.logs import log_scalars
from .support.rollouts import SEED_MODULUS, Episode
from .support.serialization import serialize_model
from .support.snapshot import Snapshot

EVAL_CALLBACK_METRICS = "mean_reward", "mean_ep_length", "success_rate"


class Evaluation(NamedTuple):
    """The mean greedy return at one timestep of training."""

    timestep: int
    score: float


class BestModelCallback(PeriodicCallback):
    """Evaluate the greedy policy from the same start states each time, and keep the best; a tie goes to the later one.

    The final weights are evaluated too. The maximum of many noisy scores is biased upward, so the selected model is
    then evaluated on fresh episodes: report ``fresh_score``, not ``best_score``.

    :param eval_env: An id, a factory, an environment or a ``VecEnv``; never the training environment.
    :param save_dir: The directory of best_model.zip, best_model.json and evaluations.npz; None keeps the best in memory
        only. It is locked during training. If the model has had no update, a best model that is already there moves
        to ``previous/N``. Otherwise that one is evaluated again, and is replaced only by one at least as good.
    :param eval_freq: Environment steps between evaluations, whatever the number of environments.
    :param n_eval_episodes: Episodes per evaluation.
    :param eval_every_episodes: Training episodes between evaluations, instead of ``eval_freq``.
    :param n_final_episodes: Fresh episodes for the selected model; 0 for none.
    :param seed: Evaluation episode i is reset with ``seed + i``. The fresh ones follow, from ``fresh_seed``.
    :param max_episode_steps: As in :func:`evaluate`.
    :param max_envs: As in :func:`evaluate`.
    :param callback_on_new_best: Called after an evaluation that equals or exceeds ``best_mean_reward``.
    :param callback_after_eval: Called after every evaluation. Either can stop training, as under ``EvalCallback``.
    :param restore_best: Call :meth:`restore` when training ends.
    :param keep_files: Serialize each best model for :meth:`get_best_files`, even if ``save_dir`` is None.
    :param verbose: 1 prints each evaluation, and both scores at the end.
    """

    read_only = True

    def __init__(
        self,
        eval_env: EnvSource,
        save_dir: str | os.PathLike[str] | None,
        eval_freq: int = 5_000,
        n_eval_episodes: int = 20,
        *,
        eval_every_episodes: int | None = None,
        n_final_episodes: int = 100,
        seed: int = 1_000_000,
        max_episode_steps: int | None = None,
        max_envs: int | None = None,
        callback_on_new_best: BaseCallback | None = None,
        callback_after_eval: BaseCallback | None = None,
        restore_best: bool = False,
        keep_files: bool = False,
        verbose: int = 0,
    ) -> None:
        super().__init__(verbose)
        self.eval_env = eval_env
        self.save_dir = None if save_dir is None else Path(save_dir).expanduser()
        self.eval_freq = check_integer("eval_freq", eval_freq)
        self.n_eval_episodes = check_integer("n_eval_episodes", n_eval_episodes)
        self.eval_every_episodes = (
            None if eval_every_episodes is None else check_integer("eval_every_episodes", eval_every_episodes)
        )
        self.n_final_episodes = check_integer("n_final_episodes", n_final_episodes, 0)
        self.seed = check_integer("seed", seed, 0)
        self.fresh_seed = self.seed + self.n_eval_episodes
        self.max_episode_steps = max_episode_steps
        self.max_envs = None if max_envs is None else check_integer("max_envs", max_envs)
        self.callback_on_new_best, self.callback_after_eval = callback_on_new_best, callback_after_eval
        for name in "callback_on_new_best", "callback_after_eval":
            if not isinstance(child := getattr(self, name), BaseCallback | None):
                raise TypeError(f"{name} must be an SB3 callback, got {child!r}.")
        self._children = [child for child in (callback_on_new_best, callback_after_eval) if child is not None]
        self.read_only = self.read_only and not self._children
        self.restore_best = restore_best
        self.keep_files = keep_files or save_dir is not None
        self.evaluations: list[Evaluation] = []
        # EvalCallback's names, which SB3's stopping rules read. A stored model in `save_dir` does not affect them.
        self.best_mean_reward = self.last_mean_reward = -math.inf
        self.success_rate: float | None = None
        self._best: BestModel | None = None
        self._open_envs: EvalEnvs | None = None
        self._lock: RunLock | None = None
        self._episode_count = 0

    @property
    def best_score(self) -> float:
        """The highest score so far, that of a continued run's stored model included; initially minus infinity."""
        return self._best.record.best_score if self._best else -math.inf

    @property
    def best_timestep(self) -> int | None:
        """The timestep at which the best model was evaluated."""
        return self._best.record.best_timestep if self._best else None

    @property
    def fresh_score(self) -> float | None:
        """The best model's mean return on episodes that were not used to select it; None until training ends."""
        return self._best.record.fresh_score if self._best else None

    def restore(self) -> None:
        """Copy the best weights and their normalization statistics into the model. The optimizer is unchanged."""
        self._get_compatible_snapshot().copy_into(self.model)

    def get_best_files(self) -> dict[str, bytes]:
        """Return the content of the best model's files by name; empty if there is no best model yet."""
        if not self.keep_files:
            raise ValueError("get_best_files requires a save_dir or keep_files=True, got save_dir=None.")
        return self._best.get_files() if self._best else {}

    def close(self) -> None:
        """Unlock ``save_dir`` and close the environments that were built. The end of training does this too."""
        if self._lock is not None:
            self._lock.release()
        envs, self._lock, self._open_envs = self._open_envs, None, None
        if envs is not None:
            envs.close()

    def update_child_locals(self, locals_: dict[str, Any]) -> None:
        for child in self._children:
            child.update_locals(locals_)

    @property
    def _envs(self) -> EvalEnvs:
        self._open_envs = self._open_envs or EvalEnvs(self.eval_env, self.max_envs)
        return self._open_envs

    def _start_run(self) -> None:
        if self.eval_every_episodes is not None:
            require_step_locals("eval_every_episodes", self.model)
        self._tags = self._choose_tags()
        try:
            self._envs.check_model(self.model, is_training=True)
            self._step_cap = get_step_cap(self._envs, self.max_episode_steps)
            if self.restore_best and self._best:
                self._get_compatible_snapshot()
            if self.save_dir is not None:
                self._check_save_dir_is_exclusive(self.save_dir)
                self._lock_save_dir(self.save_dir)
            if self.keep_files:
                serialize_model(self.model)  # Fail before the first step, and before any file moves.
            if self.save_dir is not None:
                self._open_save_dir(self.save_dir)
        except BaseException:
            self.close()
            raise
        if self.num_timesteps == 0:
            self._episode_count = 0
        elif self._best and self.evaluations and self.evaluations[-1].timestep == self.num_timesteps:
            self._measured_timestep = self.num_timesteps
        for child in self._children:
            child.parent = self
            child.init_callback(self.model)
            child.on_training_start(self.locals, self.globals)

    def _get_period(self) -> int:
        return self.eval_every_episodes or self.eval_freq

    def _get_counter(self) -> int:
        return self.num_timesteps if self.eval_every_episodes is None else self._episode_count

    def _on_step(self) -> bool:
        if self.eval_every_episodes is not None:
            self._episode_count += self.locals["dones"].tolist().count(True)
        return super()._on_step()

    def _run_measurement(self) -> bool:
        self._ensure_lock()
        timestep, episodes = self.num_timesteps, self._collect_episodes(self.n_eval_episodes, self.seed)
        score = self.last_mean_reward = _get_mean_score(episodes)
        self.evaluations.append(Evaluation(timestep, score))
        if math.isfinite(score) and score >= self.best_score:
            best = BestModel(self._make_record(score, timestep), Snapshot.capture_model(self.model))
            self._set_best(best.add_archive(self.model) if self.keep_files else best)
        self._log_evaluation(timestep, episodes)
        continue_training = True
        if math.isfinite(score) and score >= self.best_mean_reward:
            self.best_mean_reward = score
            continue_training = self.callback_on_new_best is None or self.callback_on_new_best.on_step()
        return (self.callback_after_eval is None or self.callback_after_eval.on_step()) and continue_training

    def _finish_run(self) -> None:
        try:
            self._ensure_lock()
            if self._best:
                self._evaluate_on_fresh_episodes(self._best)
                if self.restore_best:
                    self.restore()
        finally:
            self.close()
        for child in self._children:
            child.on_training_end()

    def _find_callbacks[Callback: BaseCallback](self, cls: type[Callback]) -> list[Callback]:
        return [callback for callback, _trigger in self._iter_callbacks() if isinstance(callback, cls)]

    def _choose_tags(self) -> dict[str, str]:
        """Return a tag for each metric that no ``EvalCallback`` and no other ``BestModelCallback`` of the run logs."""
        peers = self._find_callbacks(BestModelCallback)
        index = peers.index(self) if self in peers else 0
        prefix = f"eval_{index + 1}/" if index else "eval/"
        tags = {name: prefix + name for name in (*EVAL_CALLBACK_METRICS, "best_score", "fresh_score")}
        if index == 0 and self._find_callbacks(EvalCallback):
            tags |= {name: f"best_model/{name}" for name in EVAL_CALLBACK_METRICS}
        return tags

    def _check_save_dir_is_exclusive(self, directory: Path) -> None:
        for other, _trigger in self._iter_callbacks():
            path: str | Path | None = other.best_model_save_path if isinstance(other, EvalCallback) else None
            path = other.save_dir if isinstance(other, BestModelCallback) else path
            if other is not self and path is not None and Path(path).resolve() == directory.resolve():
                raise ValueError(
                    f"{type(self).__name__} and another callback, {type(other).__name__}, would overwrite each other's "
                    f"best_model.zip in save_dir={str(directory)!r}. Give one of them another directory, or None."
                )

    def _lock_save_dir(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._lock = RunLock(directory / best_model_files.LOCK)
        if not self._lock.try_acquire():
            raise ValueError(
                f"save_dir={str(directory)!r} is locked by another run. Use another save_dir, or wait for that run to "
                "end. If it was interrupted and its process is still alive, call close() on its BestModelCallback."
            )

    def _open_save_dir(self, directory: Path) -> None:
        """Either continue from the best model in ``directory``, or move that to ``previous/``."""
        for name in best_model_files.FILE_NAMES:
            remove_temporary_files(directory, name)
        evaluators = self._find_callbacks(EvalCallback)
        reserved_logs = {Path(f"{other.log_path}.npz").resolve() for other in evaluators if other.log_path}
        # A run that is resumed in its warm-up has no update yet, but has been given its earlier evaluations.
        is_continuation = self.model._n_updates > 0 or bool(self.evaluations)
        if self._best is None and is_continuation and (stored := self._evaluate_stored_model(directory)):
            self._set_best(stored)
        if not (self._best and self._best.is_stored_in(directory)):
            if destination := best_model_files.move_to_previous(directory, reserved_logs):
                reason = ", which cannot be compared with this one," if is_continuation and not self._best else ""
                print(f"Moved the best model of an earlier run{reason} to {destination}.")
            if self._best:
                self._set_best(self._best)
        self._log = EvaluationLog(directory, reserved_logs, self.num_timesteps, self.n_eval_episodes)

    def _ensure_lock(self) -> None:
        """After Ctrl-C, a later run in this thread may have taken over ``save_dir`` before ``on_training_end``."""
        if self.save_dir is not None and not (self._lock and self._lock.is_held):
            self._lock_save_dir(self.save_dir)
            self._open_save_dir(self.save_dir)

    def _evaluate_stored_model(self, directory: Path) -> BestModel | None:
        """Return the best model in ``directory`` with its score on the current ``eval_env``; None if it has none."""
        if (stored := best_model_files.load_best_model(directory, self.model)) is None:
            return None
        with stored.snapshot.swap_into(self.model):
            score = _get_mean_score(self._collect_episodes(self.n_eval_episodes, self.seed))
        if not math.isfinite(score):
            return None
        record = self._make_record(score, stored.record.best_timestep)
        return stored if record == stored.record else stored.replace_record(record)

    def _evaluate_on_fresh_episodes(self, best: BestModel) -> None:
        record = best.record
        if self.n_final_episodes not in (0, record.n_fresh_episodes) and best.snapshot.is_compatible(self.model):
            with best.snapshot.swap_into(self.model):
                score = _get_mean_score(self._collect_episodes(self.n_final_episodes, self.fresh_seed))
            record = replace(record, fresh_score=score, n_fresh_episodes=self.n_final_episodes)
            self._set_best(replace(best, record=record))
        if record.fresh_score is not None:
            scalars = {self._tags["fresh_score"]: record.fresh_score}
            log_scalars(self.logger, scalars, self.model.num_timesteps, print_now=True)
            if self.verbose:
                print(
                    f"Best model, from step {record.best_timestep:,}: {record.best_score:.1f} when selected, "
                    f"{record.fresh_score:.1f} on {record.n_fresh_episodes} fresh episodes"
                )

    def _set_best(self, best: BestModel) -> None:
        if self.save_dir is not None:
            best.write_files(self.save_dir)
        self._best = best

    def _make_record(self, score: float, timestep: int) -> Record:
        setup = {"n_eval_episodes": self.n_eval_episodes, "seed": self.seed % SEED_MODULUS}
        return Record(score, timestep, setup | {"max_episode_steps": self._step_cap})

    def _log_evaluation(self, timestep: int, episodes: list[Episode]) -> None:
        metrics = {
            "mean_reward": self.last_mean_reward,
            "mean_ep_length": float(np.mean([len(episode.rewards) for episode in episodes])),
            "best_score": self.best_score,
        }
        if any(episode.success is not None for episode in episodes):
            metrics["success_rate"] = float(np.mean([bool(episode.success) for episode in episodes]))
            self.success_rate = metrics["success_rate"]
        log_scalars(self.logger, {self._tags[name]: value for name, value in metrics.items()}, timestep, print_now=True)
        if self.save_dir is not None:
            self._log.add(timestep, episodes)
        if self.verbose:
            suffix = f", success rate {metrics['success_rate']:.0%}" if "success_rate" in metrics else ""
            print(f"Step {timestep:,}: greedy score {self.last_mean_reward:.1f}, best {self.best_score:.1f}{suffix}")

    def _collect_episodes(self, episode_count: int, seed: int) -> list[Episode]:
        return collect_greedy_episodes(self.model, self._envs, episode_count, seed, self._step_cap)

    def _get_compatible_snapshot(self) -> Snapshot:
        if self._best is None:
            raise RuntimeError("There is no best model to restore yet: no evaluation has given a finite score.")
        if not self._best.snapshot.is_compatible(self.model):
            raise ValueError(
                f"The best model, from best_timestep={self.best_timestep}, has another network or normalization than "
                "the current model, so restore() cannot copy it. Load best_model.zip, or use a new callback."
            )
        return self._best.snapshot


def _get_mean_score(episodes: list[Episode]) -> float:
    return float(np.mean([episode.score for episode in episodes]))
