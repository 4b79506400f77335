"""Read a curve from CSV: episodes.csv, progress.csv, a download from TensorBoard or W&B, or SB3's Monitor files."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from .csv_parser import CsvTable, normalize_name
from .curve import (
    ENVIRONMENT_STEPS,
    KNOWN_TAGS,
    LOGGED_STEPS,
    SB3_LENGTH_TAG,
    SB3_MEAN_TAG,
    Curve,
    format_listing,
    select_latest_run,
    split_at_restarts,
)

# The columns that can order the rows, in order of preference. W&B's "Step" counts calls of `wandb.log`.
AXES = dict.fromkeys(["time/total_timesteps", "global_step", "timestep", "timesteps"], ENVIRONMENT_STEPS)
AXES |= {"step": LOGGED_STEPS, "_step": LOGGED_STEPS, "episode": "Episode"}
TIME_COLUMNS = {"wall_time", "_timestamp", "_runtime", "relative_time_(process)", "relative_time_(wall)"}
RUN_COLUMNS = "run", "run_name", "variant", "seed"

LOCKSTEP_EPISODE_COUNT = 100
TIME_TOLERANCE_SECONDS = 1e-5  # Monitor rounds t to microseconds.
_START_TIME = re.compile(r"t_start\W+(\d+(?:\.\d+)?)")


def read_scalar_table(tables: list[CsvTable], tag: str | None) -> Curve:
    """Return the curve in one file's tables.

    :param tag: The column to read, or the tag of a TensorBoard download. By default the first of ``KNOWN_TAGS``, or
        the only column of values.
    """
    table = tables[0]
    if table.cells.empty:
        raise ValueError(f"{table.file} has no rows yet.")
    for run_column in filter(None, map(table.find_column, RUN_COLUMNS)):
        if (run_count := table.cells[run_column].nunique()) > 1:
            raise ValueError(f"{table.file} has {run_count} runs in its column {run_column}. Keep the rows of one.")
    step_column, axis = next(
        ((column, label) for name, label in AXES.items() if (column := table.find_column(name))), (None, "Row")
    )
    time_column = table.find_column("wall time")
    if time_column and (column := table.find_column("value")):
        name, axis = find_download_tag(table.file, tag)
    else:
        column = _select_column(table, tag)
        name = _get_metric(column) if _get_metric(column) in KNOWN_TAGS else column.rpartition(" - ")[2]
    length_column = table.find_column(SB3_LENGTH_TAG) if name == SB3_MEAN_TAG else None
    # Parsing the times too detects a row of totals that a spreadsheet added.
    columns = [column, *filter(None, [step_column, length_column, time_column])]
    sparse = normalize_name(column) != "return"  # Only a table of episodes has a value in every row.
    numbers = pd.concat([part.parse_numbers(columns, [step_column] if step_column else [], sparse) for part in tables])
    steps = numbers[step_column].to_numpy(int) if step_column else np.arange(len(numbers))
    segments = split_at_restarts(steps)
    table.check_order(len(segments) - 1, len(steps), step_column)
    indices, notes = select_latest_run(segments)
    values = numbers[column].to_numpy()[indices]
    lengths = numbers[length_column].to_numpy()[indices] if length_column else None
    return Curve(values, steps[indices], name, f"{column} in {table.file}", notes, axis, lengths)


def find_download_tag(file: Path, tag: str | None) -> tuple[str, str]:
    """Return the tag and the axis of a TensorBoard download, whose only column of values is named "Value".

    The Scalars tab names the file run-RUN-tag-TAG.csv. The Time Series tab names it RUN.csv, which needs ``tag``.
    """
    if match := re.search(r"tag-(\w+)", file.name):
        named_tag = next((name for name in KNOWN_TAGS if name.replace("/", "_") == match[1]), match[1])
        if tag is not None and normalize_name(tag) != "value" and not re.sub(r"\W", "_", tag).startswith(match[1]):
            raise ValueError(f"tag={tag!r} contradicts the name of {file}, which is a download of {named_tag}.")
        tag = named_tag
    elif tag is None:
        raise ValueError(
            f"{file} does not record which scalar was downloaded, so it may be a moving mean. Name it with --tag, "
            f"such as --tag {SB3_MEAN_TAG} or --tag episode/return."
        )
    return tag, ENVIRONMENT_STEPS if tag in KNOWN_TAGS else LOGGED_STEPS


def _select_column(table: CsvTable, tag: str | None) -> str:
    columns = [
        column
        for column in map(str, table.cells)
        if column
        and not column.endswith(("__MIN", "__MAX"))
        and _get_metric(column) not in {*AXES, *TIME_COLUMNS, *RUN_COLUMNS, "length"}
    ]
    if tag is None and len(columns) == 1:
        return columns[0]
    if tag is not None and (exact_match := table.find_column(tag)):
        return exact_match
    for metric in [*KNOWN_TAGS, "value"] if tag is None else [normalize_name(tag)]:
        matches = [column for column in columns if _get_metric(column) == metric and (table.cells[column] != "").any()]
        if len(matches) > 1:
            listing = format_listing([*map(repr, matches)], 20)
            raise ValueError(f"{table.file} holds {len(matches)} runs. Choose one with --tag: {listing}")
        if matches:
            return matches[0]
    cause = "no values in a column that is known to hold returns" if tag is None else f"no column {tag}"
    raise ValueError(f"{table.file} has {cause}. Choose one with --tag: {format_listing([*map(repr, columns)], 20)}")


def _get_metric(column: str) -> str:
    """Return the normalized name of ``column`` without W&B's prefix ``RUN - ``."""
    return normalize_name(column.rpartition(" - ")[2])


def is_monitor(table: CsvTable) -> bool:
    return table.find_column("r") is not None and any(map(table.find_column, "lt"))


def read_monitors(tables: list[CsvTable], tag: str | None, merge: bool) -> Curve:
    """Return the episodes of the latest run in ``tables``, in the order that they ended.

    :param tables: The tables of one directory's files.
    :param tag: The column to read instead of the return.
    :param merge: Treat all files as one run, without evidence that they are.
    """
    sections: dict[Path, list[pd.DataFrame]] = {}
    for table in tables:
        if len(episodes := _read_episodes(table, tag)):
            sections.setdefault(table.file, []).append(episodes)
    files = {file: pd.concat(parts) for file, parts in sections.items()}
    name, directory = "return" if tag in (None, "r") else f"{tag} of each episode", tables[0].file.parent
    if not files:
        return Curve(np.empty(0), np.empty(0, int), name, str(tables[0].file))
    if pd.concat(files.values())["start_time"].isna().nunique() > 1:
        raise ValueError(
            f'Some episodes in {directory} have no #{{"t_start": ...}} line, so they cannot be ordered with the rest. '
            "Restore that line, or pass one file."
        )
    notes = []
    if not merge:
        if stale_files := _find_stale_files(files):
            listing = format_listing([file.name for file in stale_files])
            notes.append(f"Omitted files that ended before the newest one was opened: {listing}.")
        files = {file: episodes for file, episodes in files.items() if file not in stale_files}
        _check_same_vec_env(files)
    episodes = pd.concat(files.values()).sort_values(["resume_count", "end_time"], kind="stable")
    source = str(next(iter(files))) if len(files) == 1 else f"{len(files)} files in {directory}"
    return Curve(episodes["value"].to_numpy(), episodes["length"].to_numpy(int).cumsum(), name, source, notes)


def _find_stale_files(files: dict[Path, pd.DataFrame]) -> list[Path]:
    """Return the files of earlier runs. A run opens all its files before its first episode ends."""
    newest_start = max(episodes["start_time"].min() for episodes in files.values())
    return [file for file, episodes in files.items() if episodes["end_time"].max() < newest_start]


def _check_same_vec_env(files: dict[Path, pd.DataFrame]) -> None:
    """Raise ``ValueError`` unless the files are named as ``make_vec_env`` names them, and were written in lockstep."""
    if len(files) == 1:
        return
    if not all(re.fullmatch(r"\d+\.monitor\.csv", file.name) for file in files):
        cause = "they are not named 0.monitor.csv, 1.monitor.csv and so on"
    elif not _is_lockstep(list(files.values())):
        cause = "their times do not show environments that stepped together"
    else:
        return
    raise ValueError(
        f"The Monitor files in {next(iter(files)).parent} may be separate runs: {cause}. Pass one of them "
        f"({format_listing([file.name for file in files])}), or --merge if they are the environments of one run."
    )


def _is_lockstep(files: list[pd.DataFrame]) -> bool:
    """Return whether step k of every environment preceded step k + 1 of any, as it does in a ``VecEnv``.

    Only the first episodes are compared, because a later ``reset`` discards steps that Monitor does not record.
    """
    heads = [episodes[episodes["resume_count"] == 0].head(LOCKSTEP_EPISODE_COUNT) for episodes in files]
    end_times = pd.concat([head["end_time"].set_axis(head["length"].cumsum()) for head in heads]).groupby(level=0)
    return not (end_times.min() < end_times.max().cummax().shift() - TIME_TOLERANCE_SECONDS).any()


def _read_episodes(table: CsvTable, tag: str | None) -> pd.DataFrame:
    value, length, time = (table.require_column(name) for name in (tag or "r", "l", "t"))
    numbers = table.parse_numbers([value, length, time], integer_columns=[length])
    # A resumed run appends to the file, and restarts t.
    resume_count = (numbers[time].diff() < 0).cumsum()
    table.check_order(resume_count.max(), len(numbers), time)
    match = _START_TIME.search(table.preamble)
    start_time = float(match[1]) if match else np.nan
    end_time = numbers[time] + np.nan_to_num(start_time)
    episodes = pd.DataFrame({"value": numbers[value], "length": numbers[length], "end_time": end_time})
    return episodes.assign(start_time=start_time, resume_count=resume_count)
