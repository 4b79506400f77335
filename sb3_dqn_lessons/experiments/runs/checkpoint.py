"""Store a run in one .npz file, and restore it. Arrays are streamed, so neither needs a copy of the replay buffer."""

import io
import math
import pickle
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib import format as npy
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from ...agent.interfaces import Array
from ...agent.legacy_pickle import CodeFreeUnpickler, find_other_python
from ...agent.serialization import find_custom_objects
from ...callbacks.support.files import atomic_write, write_text
from ...callbacks.support.normalization import read_statistics, write_statistics
from ...callbacks.support.serialization import Pickler, serialize_model
from ...callbacks.support.snapshot import Snapshot
from .recorder import History

CHECKPOINT, LAST_MODEL, EPISODES = "checkpoint.npz", "last_model.zip", "episodes.csv"
LAST_STATISTICS = "last_vecnormalize.pkl"
CHUNK_BYTES = 2**20
_BUFFER_REFERENCES = {"observation_space", "action_space", "device", "env"}  # The new model provides these.
_NOT_BUFFER_ATTRIBUTES = {"model", "history", "normalizer", "wrapper_statistics", "buffer_state"}


def save_checkpoint(directory: Path, model: BaseAlgorithm, history: History) -> dict[str, OSError]:
    """Write the checkpoint and the files derived from it, each regardless of the others.

    :return: The error of each file that could not be written, by name.
    """
    errors = {}

    @contextmanager
    def record_error(name: str) -> Iterator[Path]:
        try:
            yield directory / name
        except OSError as error:
            errors[name] = error

    rows = zip(history.ends, history.lengths, history.returns, strict=False)
    with record_error(EPISODES) as path:
        write_text(path, "timestep,length,return\n" + "".join("{},{},{}\n".format(*row) for row in rows))
    entries = collect_entries(model, history)
    for name, entry in (LAST_MODEL, "model"), (LAST_STATISTICS, "normalizer"):
        if entry in entries:
            with record_error(name) as path, atomic_write(path) as file:
                file.write(entries[entry])
    with record_error(CHECKPOINT) as path, atomic_write(path) as file:  # The largest is last, in case the disk fills.
        _write_npz(file, entries)
    return errors


def collect_entries(model: BaseAlgorithm, history: History) -> dict[str, Any]:
    """Return the checkpoint's arrays by name. Raise ``TypeError`` if a part of ``model`` cannot be serialized."""
    with Snapshot.capture_model(model).attach_statistics(model):  # So that last_model.zip has its wrappers' statistics.
        entries: dict[str, Any] = {"model": _to_byte_array(serialize_model(model))}
    entries["history"] = np.array(history.to_json().encode())
    if statistics := read_statistics(model.env):
        entries["wrapper_statistics"] = _to_byte_array(pickle.dumps(statistics))
    if normalizer := model.get_vec_normalize_env():
        entries["normalizer"] = _to_byte_array(Pickler.dumps(normalizer))
    if (buffer := getattr(model, "replay_buffer", None)) is not None:
        entries |= _collect_buffer_entries(buffer)
    return entries


def load_checkpoint[Model: BaseAlgorithm](
    directory: Path, untrained: Model, settings: Collection[str]
) -> tuple[Model, History]:
    """Return the stored model and history, on the environment and device of ``untrained``, which loses its buffer.

    :param settings: The names of the constructor's arguments that the recipe gives.
    """
    path = directory / CHECKPOINT
    try:
        with zipfile.ZipFile(path) as archive:
            read = partial(_read_array, archive)
            names = {name.removesuffix(".npy") for name in archive.namelist()}
            history, model_file = History.from_json(read("history").item()), io.BytesIO(read("model").tobytes())
            model = _load_model(directory, model_file, untrained, settings)
            if getattr(model, "replay_buffer", None) is not None:
                _restore_buffer(model, names, read, find_other_python(zipfile.ZipFile(model_file)))
            if "wrapper_statistics" in names and model.env is not None and read_statistics(model.env):
                write_statistics(model.env, pickle.loads(read("wrapper_statistics")))
            if "normalizer" in names and (normalizer := model.get_vec_normalize_env()):
                restore_statistics(normalizer, read("normalizer").tobytes())
            return model, history
    except (zipfile.BadZipFile, pickle.UnpicklingError, EOFError, KeyError) as error:
        raise ValueError(f"{path} is corrupt ({error}). Restore it, or start again with overwrite=True.") from error


def restore_statistics(normalizer: VecNormalize, payload: bytes) -> None:
    """Give ``normalizer`` the running means and variances of a pickled ``VecNormalize``."""
    stored = vars(pickle.loads(payload))
    vars(normalizer).update({name: stored[name] for name in ("obs_rms", "ret_rms") if name in stored})


def _load_model[Model: BaseAlgorithm](
    directory: Path, model_file: io.BytesIO, untrained: Model, settings: Collection[str]
) -> Model:
    """Load the model with the current classes and functions. The file has a script's as they were when it was saved."""
    attributes = vars(untrained)
    names = {*settings, "policy_class", "policy_kwargs", "learning_rate", "lr_schedule"} & attributes.keys()
    names = {name for name in names if name.endswith("_kwargs") or _is_code(attributes[name])}
    names |= {"verbose", "tensorboard_log", "engine"} & attributes.keys()
    current = {name: attributes[name] for name in names}
    if "replay_buffer" in attributes:
        attributes["replay_buffer"] = None  # On an accelerator, an empty buffer takes as much memory as a full one.
    try:
        custom_objects = find_custom_objects(model_file, attributes) | current
        with warnings.catch_warnings():  # SB3 takes the n-step buffer that it chose itself for a custom one.
            warnings.filterwarnings("ignore", "`n_steps=.* is ignored")
            return type(untrained).load(model_file, untrained.env, untrained.device, custom_objects=custom_objects)
    except (ValueError, RuntimeError) as error:
        raise ValueError(
            f"The run in {directory} cannot resume with this environment and network: {' '.join(str(error).split())} "
            "Restore its spaces and layers, or pass another directory as out."
        ) from error


def _collect_buffer_entries(buffer: Any) -> dict[str, Array]:
    entries: dict[str, Array] = {}
    state = {}
    for name, value in vars(buffer).items():
        parts = value if isinstance(value, dict) and value else {"": value}
        if hasattr(value, "get_checkpoint_arrays"):  # The frames of a FrameReplayBuffer.
            entries |= {f"buffer.{name}.{key}": array for key, array in value.get_checkpoint_arrays().items()}
        elif all(
            _is_plain_array(part) and part.shape[:2] == (buffer.buffer_size, buffer.n_envs) for part in parts.values()
        ):
            # With optimize_memory_usage, the row after the newest holds its next observation.
            entries |= {f"buffer.{name}.{key}": part[: buffer.size() + 1] for key, part in parts.items()}
        elif _is_plain_array(value):
            entries[name] = value
        elif name not in _BUFFER_REFERENCES and not callable(value):
            state[name] = value
    try:
        return entries | {"buffer_state": _to_byte_array(Pickler.dumps(state))}
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(f"Cannot save the attributes of the replay buffer {type(buffer).__name__}: {error}.") from error


def _restore_buffer(model: Any, names: set[str], read: Callable[..., Any], python: str | None) -> None:
    """Fill the model's empty buffer.

    :param python: The version of Python that wrote the checkpoint, if it is not this one.
    """

    def load_pickle(name: str) -> Any:
        payload = read(name).tobytes()
        return CodeFreeUnpickler(payload, "replay_buffer", python).load() if python else pickle.loads(payload)

    buffer = model.replay_buffer
    if "whole_buffer" in names:  # Formats 1 and 2 pickled a buffer of the user's class.
        model.load_replay_buffer(io.BytesIO(Pickler.dumps(load_pickle("whole_buffer"))))
    elif not names.isdisjoint({"buffer_state", "pos"}):
        attributes = vars(buffer)
        attributes |= load_pickle("buffer_state") if "buffer_state" in names else {}
        for attribute, value in attributes.items():
            if hasattr(value, "load_checkpoint_arrays"):
                prefix = f"buffer.{attribute}."
                value.load_checkpoint_arrays(lambda name, *out, prefix=prefix: read(prefix + name, *out))
                names = {name for name in names if not name.startswith(prefix)}
        for name in names - _NOT_BUFFER_ATTRIBUTES:
            if not name.startswith("buffer."):
                attributes[name] = array.item() if (array := read(name)).ndim == 0 else array
                continue
            _, attribute, key = name.split(".", 2)
            owner, key = (attributes.setdefault(attribute, {}), key) if key else (attributes, attribute)
            if key in owner:
                read(name, owner[key])
            else:  # The model or a callback adds this array later, as for action masks.
                rows = read(name)
                owner[key] = np.zeros((buffer.buffer_size, *rows.shape[1:]), rows.dtype)
                owner[key][: len(rows)] = rows
        _truncate_episodes(buffer)


def _truncate_episodes(buffer: ReplayBuffer) -> None:
    """End the episodes in progress, so that no n-step return or hindsight goal crosses the reset of the resume."""
    if hasattr(buffer, "truncate_last_trajectory"):
        with warnings.catch_warnings(action="ignore"):  # HerReplayBuffer warns that it did what was asked.
            buffer.truncate_last_trajectory()
    elif buffer.size() and getattr(buffer, "handle_timeout_termination", False):
        in_progress = buffer.dones[buffer.pos - 1] == 0
        buffer.dones[buffer.pos - 1, in_progress] = buffer.timeouts[buffer.pos - 1, in_progress] = 1


def _is_code(value: object) -> bool:
    return callable(value) and not isinstance(value, torch.nn.Module)


def _is_plain_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and not value.dtype.hasobject


def _to_byte_array(content: bytes) -> np.ndarray:
    return np.frombuffer(content, np.uint8)


def _get_chunk_rows(row_shape: tuple[int, ...], dtype: np.dtype) -> int:
    return max(CHUNK_BYTES // max(math.prod(row_shape) * dtype.itemsize, 1), 1)


def _write_npz(file: io.BufferedWriter, arrays: dict[str, Array]) -> None:
    """Write what ``np.savez`` would, but copy a tensor from its device one chunk at a time."""

    def to_numpy(array: Array) -> np.ndarray:
        return array.numpy(force=True) if isinstance(array, torch.Tensor) else np.asarray(array)

    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            rows = array if array.ndim else array[None]
            dtype = to_numpy(rows[:0]).dtype
            header = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": tuple(array.shape)}
            chunk_rows = _get_chunk_rows(rows.shape[1:], dtype)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, header)
                for start in range(0, len(rows), chunk_rows):
                    member.write(to_numpy(rows[start : start + chunk_rows]).tobytes())


def _read_array(archive: zipfile.ZipFile, name: str, out: Array | None = None) -> Any:
    """Return a stored array; or copy it into the first rows of ``out`` in chunks, and return the number of rows."""
    with archive.open(f"{name}.npy") as member:
        if out is None:
            return npy.read_array(member)
        npy.read_magic(member)
        (row_count, *row_shape), _, dtype = npy.read_array_header_1_0(member)
        chunk_rows = _get_chunk_rows(tuple(row_shape), dtype)
        for start in range(0, row_count, chunk_rows):
            chunk = np.empty((min(chunk_rows, row_count - start), *row_shape), dtype)
            member.readinto(chunk.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
            out[start : start + len(chunk)] = torch.from_numpy(chunk) if isinstance(out, torch.Tensor) else chunk  # type: ignore[assignment]
        return row_count
