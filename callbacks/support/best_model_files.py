"""The files of ``BestModelCallback``: best_model.zip, best_model.json, best_vecnormalize.pkl and evaluations.npz.

The first three cannot be replaced in one step, so the zip also contains the other two and is written first. If a run
is killed, the zip is complete, with its score and statistics, and a continuation rewrites the other two from it.
"""

import io
import json
import pickle
import zipfile
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from .files import atomic_write, check_format_version
from .rollouts import Episode
from .serialization import encode_attribute, serialize_model
from .snapshot import Snapshot

VERSION = 3
MODEL, RECORD, STATISTICS = "best_model.zip", "best_model.json", "best_vecnormalize.pkl"
LAYERS, WRAPPER_STATISTICS = "layers.txt", "wrapper_statistics.pkl"  # These exist only inside the zip.
LOGS = "evaluations.npz", "best_model_evaluations.npz"  # The second is used if another program writes the first.
FILE_NAMES = *LOGS, RECORD, STATISTICS, MODEL  # In the order in which they move to previous/.
LOG_MARKER = "written_by"
LOCK, PREVIOUS = ".best_model.lock", "previous"


@dataclass(frozen=True)
class Record:
    """The content of best_model.json, apart from its version."""

    best_score: float
    best_timestep: int
    setup: dict[str, Any]
    fresh_score: float | None = None
    n_fresh_episodes: int = 0

    def to_json(self) -> bytes:
        return (json.dumps({"version": VERSION, **asdict(self)}, indent=2) + "\n").encode()

    @classmethod
    def parse_json(cls, content: bytes, path: Path) -> Record:
        """Read any version. Version 2 has one more key, ``fingerprint``, which is ignored."""
        values = json.loads(content)
        check_format_version(path, values["version"], VERSION)
        return cls(**{field.name: values[field.name] for field in fields(cls)})


@dataclass(frozen=True)
class BestModel:
    """A best model in memory.

    :param archive: The content of best_model.zip; empty if it is not needed.
    """

    record: Record
    snapshot: Snapshot
    archive: bytes = b""

    def add_archive(self, model: BaseAlgorithm) -> BestModel:
        """Return a copy with the archive of ``model``, which is the model that the snapshot was captured from."""
        with self.snapshot.attach_statistics(model):
            return replace(self, archive=serialize_model(model)).replace_record(self.record)

    def replace_record(self, record: Record) -> BestModel:
        """Return a copy with ``record``, in its archive too."""
        members = {RECORD: record.to_json(), LAYERS: self.snapshot.layers.encode()}
        if self.snapshot.statistics is not None:
            members[STATISTICS] = self.snapshot.statistics
        if self.snapshot.wrapper_statistics:
            members[WRAPPER_STATISTICS] = pickle.dumps(self.snapshot.wrapper_statistics)
        buffer = io.BytesIO()
        with zipfile.ZipFile(io.BytesIO(self.archive)) as source, zipfile.ZipFile(buffer, "w") as destination:
            for name, content in ({name: source.read(name) for name in source.namelist()} | members).items():
                destination.writestr(name, content)
        return BestModel(record, self.snapshot, buffer.getvalue())

    def get_files(self) -> dict[str, bytes]:
        """Return the content of each file by name, in the order of writing."""
        files = {MODEL: self.archive, STATISTICS: self.snapshot.statistics, RECORD: self.record.to_json()}
        return {name: content for name, content in files.items() if content is not None}

    def write_files(self, directory: Path) -> None:
        """Make this the best model in ``directory``."""
        if self.snapshot.statistics is None and STATISTICS in _list_members(directory / MODEL):
            (directory / STATISTICS).unlink(missing_ok=True)  # It belongs to the model that is being replaced.
        for name, content in self.get_files().items():
            if not _has_content(directory / name, content):
                with atomic_write(directory / name) as file:
                    file.write(content)

    def is_stored_in(self, directory: Path) -> bool:
        return _has_content(directory / MODEL, self.archive)


def load_best_model(directory: Path, model: BaseAlgorithm) -> BestModel | None:
    """Return the best model in ``directory``; None if it is missing or corrupt, or ``model`` cannot run its weights."""
    try:
        content = (directory / MODEL).read_bytes()
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        weights = torch.load(io.BytesIO(members["policy.pth"]), map_location="cpu", weights_only=True)
    except FileNotFoundError, zipfile.BadZipFile, KeyError, pickle.UnpicklingError:
        return None
    if RECORD in members:
        record = Record.parse_json(members[RECORD], directory / MODEL)
        wrapper_statistics = pickle.loads(members[WRAPPER_STATISTICS]) if WRAPPER_STATISTICS in members else {}
        snapshot = Snapshot(weights, members[LAYERS].decode(), members.get(STATISTICS), wrapper_statistics)
    else:  # EvalCallback stores no layers or statistics, so require equal policy_kwargs and no normalization.
        data, current = json.loads(members["data"]), Snapshot.capture_model(model)
        pair = data.get("policy_kwargs", {}), encode_attribute("policy_kwargs", model.policy_kwargs)
        stored_kwargs, current_kwargs = (json.loads(json.dumps(kwargs | {":serialized:": ""})) for kwargs in pair)
        if stored_kwargs != current_kwargs or current.wrapper_statistics or (directory / STATISTICS).exists():
            return None
        record, snapshot = Record(np.nan, data["num_timesteps"], {}), Snapshot(weights, current.layers, None, {})
    return BestModel(record, snapshot, content) if snapshot.is_compatible(model) else None


def move_to_previous(directory: Path, reserved_logs: set[Path]) -> Path | None:
    """Move the best model in ``directory``, and its log, to a new ``previous/N``. Return that, or None if no model.

    :param reserved_logs: The logs of the current run's other callbacks, which stay.
    """
    if not any((directory / name).exists() for name in (MODEL, RECORD, STATISTICS)):
        return None
    destination = next(path for index in count(1) if not (path := directory / PREVIOUS / str(index)).exists())
    destination.mkdir(parents=True)
    for path in (directory / name for name in FILE_NAMES):
        if path.exists() and path.resolve() not in reserved_logs:
            path.rename(destination / path.name)
    return destination


def list_callback_files(directory: Path) -> list[Path]:
    """List the files in ``directory`` whose content shows that ``BestModelCallback`` wrote them."""
    members, has_record = _list_members(directory / MODEL), False
    with suppress(OSError, ValueError, KeyError, TypeError):
        has_record = bool(Record.parse_json((directory / RECORD).read_bytes(), directory / RECORD))
    is_callback_file = {
        MODEL: RECORD in members,
        RECORD: has_record,
        STATISTICS: STATISTICS in members if members else has_record,
        **{name: _is_callback_log(directory / name) for name in LOGS},
    }
    return [directory / name for name, matches in is_callback_file.items() if matches and (directory / name).exists()]


class EvaluationLog:
    """Every evaluation's episodes, as SB3's ``EvalCallback`` writes them and RL Zoo's plots read them.

    :param directory: The directory of the log. An existing log is continued.
    :param reserved_logs: The files that the run's other callbacks will write.
    :param timestep: The timestep at which training starts. Later evaluations were lost with their run, and are dropped.
    :param episode_count: Episodes per evaluation.
    """

    def __init__(self, directory: Path, reserved_logs: set[Path], timestep: int, episode_count: int) -> None:
        paths = [path for name in LOGS if (path := directory / name).resolve() not in reserved_logs]
        if not (writable := [path for path in paths if _is_callback_log(path) or not path.exists()]):
            raise FileExistsError(
                f"{paths[-1]} was not written by BestModelCallback. Move it, or use another save_dir."
            )
        self.path = writable[0]
        self._columns: dict[str, list] = {"timesteps": [], "results": [], "ep_lengths": [], "successes": []}
        self._has_successes = False
        if self.path.exists():
            with np.load(self.path) as stored:
                keep = (stored["timesteps"] <= timestep) & (stored["results"].shape[1] == episode_count)
                self._has_successes = "successes" in stored and bool(keep.any())
                no_successes = np.zeros_like(stored["results"], bool)
                self._columns = {name: list(stored.get(name, no_successes)[keep]) for name in self._columns}

    def add(self, timestep: int, episodes: list[Episode]) -> None:
        """Append one evaluation, and write the file."""
        columns = self._columns
        if columns["timesteps"][-1:] == [timestep]:  # A resumed run that takes no step evaluates the same weights.
            for column in columns.values():
                column.pop()
        columns["timesteps"].append(timestep)
        columns["results"].append([episode.score for episode in episodes])
        columns["ep_lengths"].append([len(episode.rewards) for episode in episodes])
        columns["successes"].append([bool(episode.success) for episode in episodes])
        self._has_successes |= any(episode.success is not None for episode in episodes)
        arrays: dict = {name: column for name, column in columns.items() if name != "successes" or self._has_successes}
        arrays[LOG_MARKER] = "BestModelCallback"
        with atomic_write(self.path) as file:
            np.savez(file, **arrays)


def _is_callback_log(path: Path) -> bool:
    return f"{LOG_MARKER}.npy" in _list_members(path)


def _has_content(path: Path, content: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content


def _list_members(path: Path) -> list[str]:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return archive.namelist()
    return []
