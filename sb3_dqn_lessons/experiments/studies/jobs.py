"""Execute a study's runs as jobs: in this process, on this machine's cores, or on a Dask cluster."""

import errno
import math
import multiprocessing
import os
import queue
import sys
import threading
import time
from collections.abc import Generator, Iterator
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import gymnasium as gym
import torch as th
from joblib import Parallel, delayed, effective_n_jobs, parallel_config
from llvmlite.binding import get_host_cpu_name
from rich.console import Console
from rich.markup import escape
from rich.progress import track
from stable_baselines3.common.vec_env import VecEnv
from threadpoolctl import threadpool_limits

from ...agent.checks import check_number
from ...callbacks.support.checks import check_integer
from ...callbacks.support.isolation import fork_rng
from ..recipe_json import hash_base_env
from ..runs.training import Run, Training
from ..settings import Recipe
from ..shell_commands import require_extra
from ..signals import STOP_EXCEPTIONS, exit_with_parent, iterate_causes, raise_if_stopped
from .records import RunRecord
from .user_code import deserialize_recipe, send_registry_to_subprocesses, serialize_recipe

if TYPE_CHECKING:
    from distributed import Client, Future

# Building a model seeds the global generators, so a worker with several threads runs one job at a time.
_JOB_LOCK = threading.Lock()
# These come from the machine, so another attempt at the same run can succeed.
_MACHINE_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.ESTALE, errno.EMFILE, errno.ENFILE}
WORKER_POLL_SECONDS = 5
_WORKER_DIED = "The worker process died, as it does on a segmentation fault or when memory runs out."


@dataclass
class JobResult:
    """What a worker returns.

    :param model_files: The files of the best model by name, if the job asked for them.
    :param base_env: As in :class:`.manifest.Variant`.
    """

    record: RunRecord
    model_files: dict[str, bytes] = field(default_factory=dict)
    base_env: str | None = None


@dataclass(frozen=True)
class Job:
    """All that a worker needs. It reads and writes no files of the study, so workers need no shared disk.

    :param recipe: Serialized, if the job goes to another process.
    """

    variant: str
    seed: int
    recipe: Recipe | bytes
    save_model: bool = False

    def run(self) -> JobResult:
        """Train on one thread. Record a failure of the run itself, and raise any other error."""
        with _JOB_LOCK, ExitStack() as stack:
            stack.callback(th.set_num_threads, th.get_num_threads())
            th.set_num_threads(1)
            stack.enter_context(threadpool_limits(1))
            stack.enter_context(fork_rng(self.seed))
            if isinstance(self.recipe, bytes):
                _enable_subprocesses()
                stack.enter_context(send_registry_to_subprocesses())
            return self._train_and_record(stack)

    def _train_and_record(self, stack: ExitStack) -> JobResult:
        record, start_time = RunRecord(self.variant, self.seed), time.perf_counter()
        result = JobResult(record)

        def hash_first_eval_env(env: gym.Env | VecEnv) -> None:
            result.base_env = result.base_env or hash_base_env(env)

        training = Training(share_objects=False, keep_best_files=self.save_model, on_eval_env=hash_first_eval_env)
        stack.callback(_close_env, training)
        try:
            recipe = deserialize_recipe(self.recipe) if isinstance(self.recipe, bytes) else self.recipe
            _add_scores(record, training.train(recipe, "full", self.seed, {}))
        except STOP_EXCEPTIONS:
            raise
        except (Exception, SystemExit) as error:
            run_name = f"variant {self.variant!r}, seed {self.seed}"
            for cause in iterate_causes(error):
                if isinstance(cause, OSError) and cause.errno in _MACHINE_ERRNOS:
                    raise OSError(
                        cause.errno, f"{cause.strerror} in {run_name}. Fix this and repeat the study.", cause.filename
                    ) from error
                if isinstance(cause, ImportError):
                    raise ValueError(f"Cannot run {run_name}: {cause}. Install it on every worker.") from error
            if not training.has_started:
                raise ValueError(f"Cannot start {run_name}: {type(error).__name__}: {error}") from error
            record.status = "diverged" if isinstance(error, FloatingPointError) else "crashed"
            record.cause = f"{type(error).__name__}: {error}"
        _add_history(record, training)
        record.seconds = round(time.perf_counter() - start_time, 3)
        if self.save_model and record.status == "ok":
            result.model_files = training.export_best_model()
        return result


def _enable_subprocesses() -> None:
    """Let a worker start a ``SubprocVecEnv``."""
    if multiprocessing.get_start_method(allow_none=True) == "loky":  # Its children would not know this method.
        multiprocessing.set_start_method(None, force=True)
    multiprocessing.current_process().daemon = False  # A Dask worker is daemonic, so it could have no children.


def _close_env(training: Training) -> None:
    with suppress(EOFError, ConnectionError):  # The process of a SubprocVecEnv has crashed, which the record says.
        if hasattr(training, "model") and training.model.env is not None:
            training.model.env.close()


def _add_scores(record: RunRecord, run: Run) -> None:
    if not math.isfinite(run.score):
        record.status = "crashed"
        record.cause = "There is no score: no episode ended within the budget, or a return was not finite."
        return
    if hasattr(run.model, "q_values"):
        record.start_q, record.engine = run.model.q_values(run.model.env.reset())[0].tolist(), run.model.active_engine
    record.score, record.best_score, record.last_score = run.score, run.best_score, run.last_score
    record.best_timestep, record.wobble, record.dips = run.best_timestep, run.wobble.max_drawdown, len(run.wobble.dips)


def _add_history(record: RunRecord, training: Training) -> None:
    """Record what the run has done, whether or not it finished."""
    history, model = training.history, training.model
    record.returns, record.ends, record.episodes = history.returns, history.ends, len(history.returns)
    record.evaluations, record.value_bias = [*map(list, history.evaluations)], [*map(list, history.value_bias)]
    record.symptoms, record.scalars = [*map(list, history.symptoms)], history.scalars
    record.steps, record.updates = model.num_timesteps, model._n_updates
    device = th.cuda.get_device_name(model.device) if model.device.type == "cuda" else model.device.type
    record.hardware = f"{get_host_cpu_name()}, {device}"


@dataclass
class Workers:
    """Where a study's runs are trained. The fields are the arguments of :func:`run_study` with the same names."""

    n_jobs: int = 1
    scheduler: str | None = None
    worker_timeout: float = 600
    progress: bool = False

    def __post_init__(self) -> None:
        self.n_jobs = check_integer("n_jobs", self.n_jobs, -math.inf)
        if self.n_jobs == 0:
            raise ValueError("n_jobs must be a number of processes, or -1 for one per core, got 0.")
        if self.worker_timeout != math.inf:
            check_number("worker_timeout", self.worker_timeout, 0)

    def prepare_recipe(self, recipe: Recipe) -> Recipe | bytes:
        """Return the recipe as a :class:`Job` needs it. Raise ``ValueError`` if it cannot be sent to a worker."""
        return serialize_recipe(recipe) if self.scheduler or effective_n_jobs(self.n_jobs) > 1 else recipe

    def run_jobs(self, jobs: list[Job], action: str) -> Generator[JobResult]:
        """Yield the result of each job, in the order of completion. ``action`` labels the progress bar."""
        if not jobs:
            return
        if self.scheduler:
            results = _run_on_cluster(jobs, self.scheduler, self.worker_timeout)
        else:
            results = _run_on_cores(jobs, self.n_jobs)
        with closing(results):
            console, title = Console(stderr=True), escape(f"{action}, {len(jobs):,} run{'s' * (len(jobs) > 1)}")
            for result in track(results, title, len(jobs), console=console, disable=not self.progress):
                raise_if_stopped()
                yield result


def _make_crash_result(job: Job) -> JobResult:
    return JobResult(RunRecord(job.variant, job.seed, "crashed", _WORKER_DIED))


def _run_on_cores(jobs: list[Job], n_jobs: int) -> Generator[JobResult]:
    pending = {(job.variant, job.seed): job for job in jobs}
    while pending:
        try:
            for result in _run_in_pool(list(pending.values()), n_jobs):
                del pending[result.record.variant, result.record.seed]
                yield result
        except BrokenProcessPool:
            # A dead worker breaks the whole pool. To find the cause, run each job that may have been running alone.
            for key in list(pending)[: effective_n_jobs(n_jobs)]:
                job = pending.pop(key)
                try:
                    yield from _run_in_pool([job], n_jobs)
                except BrokenProcessPool:
                    yield _make_crash_result(job)


def _run_in_pool(jobs: list[Job], n_jobs: int) -> Iterator[JobResult]:
    with parallel_config("loky", inner_max_num_threads=1, initializer=exit_with_parent, initargs=(os.getpid(),)):
        parallel = Parallel(n_jobs, return_as="generator_unordered", batch_size=1, max_nbytes=None)
        return parallel(delayed(Job.run)(job) for job in jobs)


def _run_on_cluster(jobs: list[Job], scheduler: str, worker_timeout: float) -> Generator[JobResult]:
    """The scheduler gives the jobs of a lost worker to the others."""
    require_extra("dask", f"scheduler={scheduler!r}", "distributed")
    from distributed import Client, KilledWorker

    try:
        client = Client(scheduler, set_as_default=False, timeout=10)
    except OSError as error:
        raise ValueError(f"scheduler={scheduler!r} does not respond. Start one with `dask scheduler`.") from error
    with client:
        batches = [jobs]
        for batch in batches:
            for job, future in _iterate_completed(client, batch, worker_timeout):
                try:
                    yield future.result()
                except KilledWorker:
                    # Dask reports this for every job that a dying worker held, so each gets one more attempt alone.
                    if len(batch) > 1:
                        batches.append([job])
                    else:
                        yield _make_crash_result(job)


def _iterate_completed(client: Client, jobs: list[Job], worker_timeout: float) -> Iterator[tuple[Job, Future]]:
    """Submit ``jobs``, and yield each with its future once that is done. Dask itself would wait for workers forever."""
    pending = dict(zip(client.map(Job.run, jobs, pure=False), jobs, strict=True))
    completed: queue.SimpleQueue[Future] = queue.SimpleQueue()
    for future in pending:
        future.add_done_callback(completed.put)
    idle_since: float | None = None
    while pending:
        try:
            future = completed.get(timeout=WORKER_POLL_SECONDS)
        except queue.Empty:
            if client.nthreads():
                idle_since = None
            elif idle_since is None:
                idle_since = time.monotonic()
                print(f"The Dask cluster has no workers. Waiting up to {worker_timeout:g} s for one.", file=sys.stderr)
            elif time.monotonic() - idle_since >= worker_timeout:
                raise TimeoutError(
                    f"The Dask cluster has had no worker for worker_timeout={worker_timeout:g} seconds. Finished runs "
                    "are stored: start workers and repeat the study."
                ) from None
        else:
            idle_since = None
            yield pending.pop(future), future
            future.release()
