"""Find the files of one run, finished or in progress, and read its learning curve."""

import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from .csv_logs import AXES, find_download_tag, is_monitor, read_monitors, read_scalar_table
from .csv_parser import read_tables
from .curve import KNOWN_TAGS, Curve, format_listing, make_steps_cumulative, select_latest_run, split_at_restarts
from .event_files import read_events

MAX_BYTES = 500_000_000
MONITORS, EVENTS, EVALUATIONS = "*monitor.csv", "*tfevents*", "*evaluations.npz"
# Each list of patterns is searched at every depth before the next list is.
SEARCH_ORDER = [MONITORS, EVENTS, EVALUATIONS], ["episodes.csv", "progress.csv", EVALUATIONS, "*.csv"]
SEARCH_ORDER_WITH_TAG = [EVENTS], ["progress.csv", MONITORS, "*.csv"]


def read_curve(path: str | os.PathLike[str], tag: str | None = None, merge: bool = False) -> Curve:
    """Return the finite values of one run. The parameters are those of :func:`analyse_run`."""
    curve = _read_files(_find_run(Path(path).expanduser(), tag is not None), tag, merge)
    is_finite = np.isfinite(curve.values)
    if not is_finite.any():
        raise ValueError(f"{curve.source}: no {curve.unit} with a finite return yet.")
    if is_finite.all():
        return curve
    note = f"Omitted {np.sum(~is_finite):,} NaN or infinite, the first at step {curve.timesteps[~is_finite][0]:,}."
    return replace(
        curve,
        values=curve.values[is_finite],
        timesteps=curve.timesteps[is_finite],
        notes=[*curve.notes, note],
        episode_lengths=None if curve.episode_lengths is None else curve.episode_lengths[is_finite],
    )


def _read_files(files: list[Path], tag: str | None, merge: bool) -> Curve:
    file = files[0]
    if file.match(EVENTS):
        return read_events(files, tag)
    if sum(part.stat().st_size for part in files) > MAX_BYTES:
        raise ValueError(f"{file}: over the limit of {MAX_BYTES // 10**6} MB. Pass a part of the run.")
    if file.suffix == ".npz":
        return _read_evaluations(file, tag)
    if file.suffix == ".json":
        return _read_json(file, tag)
    tables = [table for part in files for table in read_tables(part, ["r", *KNOWN_TAGS, *AXES, *filter(None, [tag])])]
    if not tables:
        raise ValueError(f"{file}: no episode yet.")
    if is_monitor(tables[0]) or len(files) > 1:
        return read_monitors(tables, tag, merge)
    return read_scalar_table(tables, tag)


def _read_evaluations(file: Path, tag: str | None) -> Curve:
    _reject_tag(file, tag)
    try:
        with np.load(file) as archive:
            timesteps = archive["timesteps"].astype(int)
            scores = archive["results"].reshape(len(timesteps), -1).mean(axis=1, dtype=float)
    except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{file} does not hold EvalCallback's timesteps and results. If the run is writing it now, try again."
        ) from error
    notes = []
    if len(timesteps) > 1 and timesteps[0] > 2 * (timesteps[1] - timesteps[0]) > 0:
        notes.append(f"It starts at step {timesteps[0]:,}: after a resume, EvalCallback overwrites earlier scores.")
    return Curve(scores, make_steps_cumulative(timesteps), "eval/mean_reward", str(file), notes)


def _read_json(file: Path, tag: str | None) -> Curve:
    """Read a study's run, or TensorBoard's download of [time, step, value] rows."""
    try:
        content = json.loads(file.read_bytes())
        steps, values = (content["ends"], content["returns"]) if isinstance(content, dict) else np.array(content).T[1:]
        steps, values = np.array(steps, int), np.array(values, float)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"{file} is neither a finished run of a study nor a download from TensorBoard.") from error
    if isinstance(content, dict):
        _reject_tag(file, tag)
        return Curve(values, steps, "return", str(file))
    name, axis = find_download_tag(file, tag)
    indices, notes = select_latest_run(split_at_restarts(steps))
    return Curve(values[indices], steps[indices], name, str(file), notes, axis)


def _reject_tag(file: Path, tag: str | None) -> None:
    if tag is not None:
        raise ValueError(f"tag={tag!r} selects a TensorBoard tag or a table's column, and {file} has neither.")


def _find_run(path: Path, has_tag: bool) -> list[Path]:
    """Return ``path`` if it is a file, and otherwise the files of the only run in that directory."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    _reject_study(path.parent if path.name in ("study.json", "runs.csv", "report.html") else path)
    if path.is_file():
        return [path]
    for patterns in SEARCH_ORDER_WITH_TAG if has_tag else SEARCH_ORDER:
        for pattern, files in _search_files(path, patterns):
            runs = sorted({file.parent if pattern in (MONITORS, EVENTS) else file for file in files})
            if len(runs) > 1:
                raise ValueError(f"{path} holds {len(runs)} runs. Pass one of them: {format_listing(runs)}")
            if files:
                return files
    raise ValueError(f"{path} holds no file that is a CSV table, a TensorBoard log or an evaluations.npz.")


def _search_files(directory: Path, patterns: list[str]) -> Iterator[tuple[str, list[Path]]]:
    """Yield each pattern with its matches, first in ``directory`` itself and then at any depth."""
    for glob in directory.glob, directory.rglob:
        for pattern in patterns:
            # macOS writes a "._" metadata file beside each file on a shared drive.
            files = sorted(file for file in glob(pattern) if file.is_file() and not file.name.startswith("."))
            if pattern == MONITORS:  # An evaluation environment's Monitor has greedy episodes, not training ones.
                files = [file for file in files if "eval" not in str(file.relative_to(directory))] or files
            if pattern == EVALUATIONS and EVENTS in patterns:  # A run's event files, further down, have every episode.
                files = [file for file in files if not _is_from_best_model_callback(file)]
            yield pattern, files


def _is_from_best_model_callback(file: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        return "written_by.npy" in archive.namelist()
    return False


def _reject_study(path: Path) -> None:
    """Raise ``ValueError``, naming a readable run, if ``path`` is a study's directory or one of its subdirectories."""
    resolved = path.resolve()
    study = next((parent for parent in (resolved, *resolved.parents[:2]) if (parent / "study.json").is_file()), None)
    if not study or path.is_file() or resolved.relative_to(study).parts[:1] not in [(), ("runs",), ("tensorboard",)]:
        return
    runs = [*sorted(resolved.glob("seed-*.json")), *sorted(study.glob("runs/*/seed-*.json"))]
    if (finished_run := next((file for file in runs if b'"returns"' in file.read_bytes()), None)) is None:
        raise ValueError(f"{path} holds a study with no finished run yet.")
    example = os.path.normpath(path / os.path.relpath(finished_run, resolved))
    raise ValueError(f"{path} holds a study of many runs. Pass one of them, such as {example}")
