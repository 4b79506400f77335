"""Load a stored model of any algorithm, with the ``VecNormalize`` statistics that its network expects."""

import json
import os
import pickle
import re
import zipfile
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.save_util import json_to_data
from stable_baselines3.common.vec_env import VecNormalize

from ..agent.dqn import LessonDQN
from ..agent.serialization import find_custom_objects, read_stored_data
from ..callbacks.support.normalization import is_known_to_need_statistics, is_likely_to_need_statistics
from .algorithms import Algorithm, get_algorithms_by_name
from .runs.eval_env import load_run_algorithm

type FilePath = str | os.PathLike[str]
type ModelSource = BaseAlgorithm | FilePath
NO_STATISTICS = "none"
# Inference needs no replay buffer, and the stored one may take gigabytes or require an environment.
_WITHOUT_REPLAY = {
    "buffer_size": 1_000,
    "optimize_memory_usage": False,
    "replay_buffer_class": None,
    "replay": True,
    "engine": "torch",
}


def find_model_file(path: FilePath, last: bool = False) -> Path:
    """Return the model's file. A directory stands for its best model, or with ``last`` for its last one."""
    path = Path(path).expanduser()
    if last and not path.is_dir():
        raise ValueError(f"last=True selects a model in a run's directory, and {path} is not a directory.")
    expected = path / ("last_model.zip" if last else "best_model.zip") if path.is_dir() else path
    for file in [expected] if last else [expected, Path(f"{path}.zip")]:
        if file.is_file():
            return file
    raise FileNotFoundError(f"There is no model at {expected}. Name a model's .zip file, or a run's directory.")


def find_run_directory(model_file: Path) -> Path | None:
    """Return the directory of the run whose best or last model is ``model_file``."""
    is_of_run = model_file.name in ("best_model.zip", "last_model.zip") and model_file.with_name("run.json").is_file()
    return model_file.parent if is_of_run else None


def load_model(model_file: Path, algorithm: Algorithm | None = None) -> BaseAlgorithm:
    """Load a model for inference on the CPU.

    :param algorithm: Its class. By default its run's, or else the first known one that has the stored policy class.
    """
    data = read_stored_data(model_file)
    try:
        custom_objects: dict[str, Any] = find_custom_objects(model_file, {})
        if algorithm is None and (run_directory := find_run_directory(model_file)):
            algorithm = load_run_algorithm(run_directory)
        if algorithm is None:
            entry = json.dumps({"policy_class": data["policy_class"]})
            algorithm = _find_algorithm_by_policy(json_to_data(entry, custom_objects)["policy_class"])
        custom_objects |= _WITHOUT_REPLAY | {"replay_buffer_kwargs": {}}
        return algorithm.load(model_file, device="cpu", custom_objects=custom_objects)
    except ValueError, OSError:
        raise
    except Exception as error:  # Unpickling can raise anything.
        raise ValueError(f"{model_file} cannot be loaded: {summarize_error(error)}") from error


def _find_algorithm_by_policy(policy_class: type) -> Algorithm:
    algorithms: list[Algorithm] = [LessonDQN, *get_algorithms_by_name().values()]
    for base in policy_class.__mro__:
        for algorithm in algorithms:
            if base in algorithm.policy_aliases.values():
                return algorithm
    raise ValueError(f"No known algorithm has the policy class {policy_class.__name__}. Name one with --algorithm.")


def load_statistics(
    model: BaseAlgorithm, model_file: Path | None, vec_normalize: FilePath | None, *, strict: bool
) -> VecNormalize | None:
    """Return the ``VecNormalize`` that ``model`` trained under, and raise ``ValueError`` if it is missing.

    :param model_file: The file that ``model`` was loaded from.
    :param vec_normalize: The saved ``VecNormalize``, ``"none"`` if there was none, or ``None`` to find it.
    :param strict: Also raise if nothing shows whether there was one.
    """
    normalizer = None
    if str(vec_normalize) != NO_STATISTICS:
        file = Path(vec_normalize).expanduser() if vec_normalize else model_file and _find_statistics_file(model_file)
        normalizer = _read_statistics_file(file) if file else model.get_vec_normalize_env()
    if is_known_to_need_statistics(model) and not (normalizer and normalizer.norm_obs):
        raise ValueError(
            f"{model_file or 'The model'} trained under VecNormalize. Pass its statistics as --vec-normalize FILE."
        )
    if normalizer or vec_normalize or _is_known_unnormalized(model, model_file):
        return normalizer
    # RL Zoo overwrites its one file of statistics, so that file belongs only to the final model.
    others = [
        file for pattern in ("vec*norm*.pkl", "*/vecnormalize.pkl") for file in _find_sibling_files(model_file, pattern)
    ]
    if strict or others or is_likely_to_need_statistics(model):
        hint = f" {others[0]} exists, but may be from another step of training." if others else ""
        raise ValueError(
            f"{model_file or 'The model'} does not record whether it trained under VecNormalize.{hint} Pass "
            f"--vec-normalize FILE with its statistics, or --vec-normalize {NO_STATISTICS} if it had none."
        )
    return None


def _find_statistics_file(model_file: Path) -> Traversable | None:
    """Return what ``BestModelCallback``, a run, SB3's ``CheckpointCallback`` or RL Zoo saved with ``model_file``."""
    if (member := zipfile.Path(model_file, "best_vecnormalize.pkl")).exists():
        return member
    name = model_file.name.removesuffix(".zip")
    names = [f"{name.removesuffix('model')}vecnormalize.pkl", f"{name}/vecnormalize.pkl"]
    if checkpoint := re.fullmatch(r"(.+)(_\d+_steps)", name):
        names.append(f"{checkpoint[1]}_vecnormalize{checkpoint[2]}.pkl")
    return next(filter(Path.is_file, (model_file.parent / name for name in names)), None)


def _is_known_unnormalized(model: BaseAlgorithm, model_file: Path | None) -> bool:
    """Return whether the model, or the files beside it, prove that its observations were not normalised."""
    space = model.observation_space
    subspaces = space.values() if isinstance(space, spaces.Dict) else [space]
    # VecNormalize takes only a Box, and changes an image's dtype.
    if not any(isinstance(subspace, spaces.Box) and not is_image_space(subspace) for subspace in subspaces):
        return True
    # Under VecNormalize, SB3 sets _last_original_obs at the first reset.
    if model._last_original_obs is None:
        return True
    if getattr(model, "needs_vec_normalize", None) is False:  # LessonDQN records it.
        return True
    if model_file is None:  # It has trained on its present environment, which has no VecNormalize.
        return model.env is not None and model._last_obs is not None
    if find_run_directory(model_file) or zipfile.Path(model_file, "best_model.json").exists():
        return True
    zoo_configs = [
        file for file in _find_sibling_files(model_file, "*/config.yml") if file.with_name("args.yml").is_file()
    ]
    return len(zoo_configs) == 1 and not re.search(r"\bnormalize\b", zoo_configs[0].read_text())


def _find_sibling_files(model_file: Path | None, pattern: str) -> list[Path]:
    return sorted(model_file.parent.glob(pattern)) if model_file else []


def _read_statistics_file(path: Traversable) -> VecNormalize:
    content = path.read_bytes()
    try:
        normalizer = pickle.loads(content)
    except Exception as error:  # Unpickling can raise anything.
        raise ValueError(f"{path} is corrupt, or is not a saved VecNormalize: {summarize_error(error)}") from error
    if not isinstance(normalizer, VecNormalize):
        raise ValueError(f"{path} contains a {type(normalizer).__name__}. Pass a file that VecNormalize.save wrote.")
    return normalizer


def summarize_error(error: BaseException) -> str:
    """Return the type of ``error`` and the first line of its message."""
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
