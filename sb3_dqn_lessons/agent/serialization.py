"""Read and write the parts of model and replay buffer files that SB3's ``save`` and ``load`` do not handle."""

import io
import json
import os
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.save_util import json_to_data, open_path

from ..callbacks.support.files import atomic_write
from ..callbacks.support.inspection import get_parameters
from . import legacy_pickle
from .hook_validation import is_library_class
from .settings import get_setting_names

type File = str | Path | io.BufferedIOBase
type AttributeReader = Callable[[Collection[str]], dict[str, Any]]  # unpickles those of the stored attributes

_EXPLORATION_SCHEDULES = "exploration_fraction", "exploration_steps", "exploration_episodes"


@contextmanager
def open_destination(path: File, suffix: str) -> Iterator[io.BufferedIOBase]:
    """Open a file that replaces an earlier one only once it is complete."""
    if isinstance(path, str | os.PathLike):
        with atomic_write(path if Path(path).suffix else f"{path}{suffix}") as file:
            yield file
    else:
        yield path


@contextmanager
def _open_archive(path: File) -> Iterator[zipfile.ZipFile]:
    """Open a model's zip file as SB3 would. A file object is left open."""
    file = open_path(path, "r", suffix="zip")
    try:
        with zipfile.ZipFile(file) as archive:
            yield archive
    finally:
        if file is not path:
            file.close()


def read_stored_data(path: File) -> dict[str, Any]:
    """Return the model's attributes as its file has them, without unpickling any."""
    try:
        with _open_archive(path) as archive:
            data = json.loads(archive.read("data"))
            if corrupt_name := archive.testzip():
                raise ValueError(f"its {corrupt_name} fails its checksum")
        return dict(data, policy_class=data["policy_class"])
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError) as error:
        raise ValueError(f"{path} is corrupt, or is not a model that SB3 saved ({error}).") from error


def find_custom_objects(path: File, fallbacks: Mapping[str, object]) -> dict[str, object]:
    """Return the ``custom_objects`` with which SB3 can load a model that another version of Python saved."""
    with _open_archive(path) as archive:
        python = legacy_pickle.find_other_python(archive)
        return legacy_pickle.find_replacements(json.loads(archive.read("data")), python, fallbacks) if python else {}


def unpickle_attributes(
    stored: dict[str, Any], custom_objects: dict[str, Any], names: Collection[str]
) -> dict[str, Any]:
    """Return those of the attributes ``names`` that ``stored`` has."""
    return json_to_data(json.dumps({name: stored[name] for name in names if name in stored}), custom_objects)


def remove_compile_prefixes(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``state_dict`` with the keys that it would have if no submodule had been through ``torch.compile``."""
    return {str(key).replace("_orig_mod.", ""): value for key, value in state_dict.items()}


def find_implied_changes(read_attributes: AttributeReader, changes: dict[str, Any]) -> dict[str, Any]:
    """Return what else must change on loading for ``changes`` to take effect."""
    implied: dict[str, Any] = {}
    if any(changes.get(name) is not None for name in _EXPLORATION_SCHEDULES):
        implied |= {name: changes.get(name) for name in _EXPLORATION_SCHEDULES[1:]}
    if "stats_window_size" in changes:
        implied["_stats_window_size"] = changes["stats_window_size"]
    if changes.keys() & {"n_steps", "replay_buffer_class"} and "replay_buffer_kwargs" not in changes:
        earlier = read_attributes({"replay_buffer_kwargs"})["replay_buffer_kwargs"]
        implied["replay_buffer_kwargs"] = {key: earlier[key] for key in earlier.keys() - {"n_steps", "gamma"}}
    return implied


def resolve_subclass_settings(
    cls: type, read_attributes: AttributeReader, changes: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Move a subclass's settings out of ``changes``.

    :return: The settings that its constructor requires, and the attributes that the changed settings give it.
    """
    library_class = next(filter(is_library_class, cls.__mro__))
    names = get_setting_names(cls) - get_setting_names(library_class)
    changed = {name: changes.pop(name) for name in names & changes.keys()}
    stored = read_attributes(names)
    required_names = [p.name for p in get_parameters(cls).values() if p.name in names and p.default is p.empty]
    if missing := [name for name in required_names if name not in stored | changed]:
        raise ValueError(f"The file does not hold {missing[0]}, which {cls.__name__} needs. Pass it to load.")
    required = {name: (stored | changed)[name] for name in required_names}
    if not changed:
        return required, {}
    # A constructor may keep a setting under another name, or derive others from it.
    library, before, after = (
        vars(kind(policy="MlpPolicy", env=None, _init_setup_model=False, **settings))
        for kind, settings in ((library_class, {}), (cls, required | stored), (cls, required | stored | changed))
    )
    derived = {
        name: value
        for name, value in after.items()
        if name in changed or (repr(value) != repr(before.get(name)) and not (name[0] == "_" and name in library))
    }
    if not derived and changed.keys() - required.keys():
        raise ValueError(f"{', '.join(changed)} cannot be changed by load. Keep each as an attribute of the same name.")
    return required, derived


def check_buffer(
    buffer: ReplayBuffer, n_envs: int, observation_space: spaces.Space, action_space: spaces.Discrete
) -> None:
    """Reject a loaded buffer that is for other environments, or corrupt."""
    if (buffer.n_envs, buffer.observation_space, buffer.action_space) != (n_envs, observation_space, action_space):
        raise ValueError(
            f"That buffer is for {buffer.n_envs} environment(s) with observations {buffer.observation_space} and "
            f"actions {buffer.action_space}, and this model has {n_envs} with {observation_space} and {action_space}. "
            "Load it into a model with the same environments."
        )
    actions = buffer.actions[: buffer.size()]
    if not 0 <= buffer.pos < buffer.buffer_size or ((actions < 0) | (actions >= action_space.n)).any():
        raise ValueError(f"That buffer is corrupt: pos={buffer.pos} or an action lies outside {action_space}.")
