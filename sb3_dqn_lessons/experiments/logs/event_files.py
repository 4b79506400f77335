"""Read scalars from TensorBoard's event files."""

import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.util.tensor_util import make_ndarray

from .curve import (
    ENVIRONMENT_STEPS,
    KNOWN_TAGS,
    LOGGED_STEPS,
    SB3_LENGTH_TAG,
    SB3_MEAN_TAG,
    Curve,
    Segment,
    make_steps_cumulative,
    select_latest_run,
)

# SB3 and this package log the tags of these sections against environment steps.
SB3_SECTIONS = ("rollout/", "train/", "eval/", "time/", "episode/", "best_model/", "wobble/", "value/", "health/")
type Points = list[tuple[int, float]]


def read_events(files: list[Path], tag: str | None) -> Curve:
    """Return the curve of the latest run in these files.

    :param files: One directory's event files: one per start or resume.
    :param tag: The tag to read. By default, the first of ``KNOWN_TAGS`` that there is.
    """
    source = str(files[0]) if len(files) == 1 else f"{len(files)} files in {files[0].parent}"
    candidate_tags = list(KNOWN_TAGS) if tag is None else [tag]
    ordered_files = sorted(files, key=lambda file: (next(_read_records(file, [b""]), Event()).wall_time, file.name))
    logs = [_read_scalars(file, [*candidate_tags, SB3_LENGTH_TAG]) for file in ordered_files]
    if not (logged_tags := [name for name in candidate_tags if any(points[name] for points, _ in logs)]):
        raise ValueError(f"{source}: no scalar tagged {' or '.join(candidate_tags)} yet. Name another with --tag.")
    tag, *other_tags = logged_tags

    def get_column(name: str, index: int) -> list[np.ndarray]:
        return [np.array(points[name], float).reshape(-1, 2)[:, index] for points, _ in logs]

    steps, values = get_column(tag, 0), np.concatenate(get_column(tag, 1))
    lengths = np.concatenate(get_column(SB3_LENGTH_TAG, 1))
    indices, notes = select_latest_run([Segment(part, log[1]) for part, log in zip(steps, logs, strict=True)])
    return Curve(
        values[indices],
        make_steps_cumulative(np.concatenate(steps)[indices].astype(int)),
        tag,
        f"{tag} in {source}",
        [f"Other tags to look at: {', '.join(other_tags)}.", *notes] if other_tags else notes,
        ENVIRONMENT_STEPS if tag.startswith(SB3_SECTIONS) else LOGGED_STEPS,
        lengths[indices] if tag == SB3_MEAN_TAG and len(lengths) == len(values) else None,
    )


def _read_scalars(file: Path, tags: Sequence[str]) -> tuple[dict[str, Points], int | None]:
    """Return each tag's ``(step, value)`` points, and the writer's ``purge_step`` if it had one."""
    curves: dict[str, Points] = {tag: [] for tag in tags}
    purge_step = None
    for event in _read_records(file, [tag.encode() for tag in tags]):
        if event.HasField("session_log") and event.session_log.status == SessionLog.START:
            purge_step = event.step
        for value in event.summary.value:
            if value.tag in curves and value.HasField("simple_value"):
                curves[value.tag].append((event.step, value.simple_value))
            elif value.tag in curves and value.HasField("tensor") and not value.tensor.tensor_shape.dim:
                curves[value.tag].append((event.step, float(make_ndarray(value.tensor))))
    return curves, purge_step


def _read_records(file: Path, substrings: list[bytes]) -> Iterator[Event]:
    """Yield the events that contain one of ``substrings``, and the short ones that mark a start.

    TensorBoard's own reader computes checksums in Python, which takes minutes for a million episodes.
    """
    size = file.stat().st_size
    with file.open("rb") as stream:
        # A record is its length, a checksum, the event, and a checksum. The last one may be half written.
        while len(head := stream.read(12)) == 12:
            (length,) = struct.unpack_from("<Q", head)
            if not 0 < length < 2**31:
                raise ValueError(f"{file} is corrupt at byte {stream.tell() - 12}, or is not an event file.")
            if length > size or len(record := stream.read(length + 4)) < length + 4:
                return
            if length < 32 or any(map(record.__contains__, substrings)):
                try:
                    yield Event.FromString(record[:-4])
                except DecodeError as error:
                    raise ValueError(f"{file} is corrupt before byte {stream.tell()}.") from error
