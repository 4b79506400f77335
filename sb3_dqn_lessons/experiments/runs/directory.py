"""Which files in a run's directory belong to the run, and how a new run replaces them."""

import re
import shutil
from pathlib import Path
from typing import Any

from ...callbacks.support import best_model_files
from ...callbacks.support.files import remove_temporary_files
from ..files import read_json
from .checkpoint import CHECKPOINT, EPISODES, LAST_MODEL, LAST_STATISTICS
from .recorder import EVENT_FILE_SUFFIX

RECORD, LOGS, OBJECTS = "run.json", "tensorboard", "run_objects.pkl"
_RUN_FILES = CHECKPOINT, LAST_STATISTICS, LAST_MODEL, EPISODES, OBJECTS
_BEST_FILES = best_model_files.MODEL, best_model_files.RECORD, best_model_files.STATISTICS
# The last alternative is format 1's.
_EVENT_FILE = re.compile(rf"events\.out\.tfevents\.(.+{re.escape(EVENT_FILE_SUFFIX)}|0\.hparams|\d{{19}})")
# An overwritten run stays in _BACKUP until the new one has taken a step. _COMPLETE marks that all of it is there.
_BACKUP, _COMPLETE, _DISCARDED = ".replaced-run", "whole", ".discarded-run"


def read_run_record(directory: Path) -> dict[str, Any]:
    return read_json(directory / RECORD, "settings", "versions")


def check_directory(directory: Path, resume: bool, overwrite: bool) -> dict[str, Any] | None:
    """Return the record of the run to resume, if any. Raise if a run in ``directory`` would replace other files."""
    if (directory / "study.json").exists():
        raise FileExistsError(f"out={str(directory)!r} contains a study. Pass another directory for a single run.")
    record = read_run_record(directory) if (directory / RECORD).exists() else None
    if record and not (resume or overwrite):
        raise FileExistsError(
            f"out={str(directory)!r} already holds a run. Pass resume=True (--resume), overwrite=True (--overwrite) "
            "or another directory."
        )
    # A resume leaves the best model's files to BestModelCallback, which validates them.
    names = () if record and resume else (*_RUN_FILES, *_BEST_FILES)
    paths = [directory / name for name in names] + ([] if record else list(directory.glob(f"{LOGS}/events.*")))
    run_files = _list_run_files(directory)
    if conflicts := [path for path in paths if path.exists() and path not in run_files]:
        raise FileExistsError(
            f"{conflicts[0]} was not written by a run in this directory, so it is never replaced. "
            "Move it, or pass another directory as out."
        )
    return record if resume else None


def back_up_run(directory: Path) -> None:
    """Move any run in ``directory`` to a backup, for :func:`restore_backup` or :func:`delete_backup`."""
    (directory / _BACKUP / LOGS).mkdir(parents=True)
    for path in _list_run_files(directory):
        path.rename(directory / _BACKUP / path.relative_to(directory))
    (directory / _BACKUP / _COMPLETE).touch()


def restore_backup(directory: Path) -> None:
    """Replace a run that never took a step with the backup, and delete the temporary files of a killed process."""
    backup = directory / _BACKUP
    if (backup / _COMPLETE).exists():
        for path in _list_run_files(directory):
            path.unlink()
        (backup / _COMPLETE).unlink()
    for path in [path for path in backup.rglob("*") if path.is_file()]:
        path.rename(directory / path.relative_to(backup))
    for name in _BACKUP, _DISCARDED:
        shutil.rmtree(directory / name, ignore_errors=True)
    remove_temporary_files(directory / LOGS)


def delete_backup(directory: Path) -> None:
    """Delete the result of :func:`back_up_run`, if there is one."""
    if (directory / _BACKUP).exists():
        shutil.rmtree((directory / _BACKUP).rename(directory / _DISCARDED))


def _list_run_files(directory: Path) -> list[Path]:
    """List what the run in ``directory`` wrote, with run.json last."""
    if not (directory / RECORD).exists():
        return []
    events = [path for path in directory.glob(f"{LOGS}/events.*") if _EVENT_FILE.fullmatch(path.name)]
    named = [directory / name for name in (*_RUN_FILES, RECORD) if (directory / name).is_file()]
    return [*best_model_files.list_callback_files(directory), *events, *named]
