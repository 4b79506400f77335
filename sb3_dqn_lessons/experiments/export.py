"""Export a DQN's Q-network, with its input scaling, as JSON for :mod:`sb3_dqn_lessons.exported` or as ONNX."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn

from ..agent.dqn import LessonDQN
from ..agent.network_spec import InputSpec, MLPSpec, UnsupportedNetworkError, overrides_action_selection, read_network
from ..agent.networks import overrides_method
from ..callbacks.support.normalization import OBSERVATIONS, get_training_statistics
from ..exported import FORMAT
from .files import GENERATOR, check_output, write_bytes
from .model_files import (
    FilePath,
    ModelSource,
    find_model_file,
    find_run_directory,
    load_model,
    load_statistics,
    summarize_error,
)
from .shell_commands import require_extra

OPSET_VERSION = 18  # The oldest that torch writes natively, so that the most runtimes accept it.


class Scaling(NamedTuple):
    """The operation ``(x - mean) / std``, clipped to ``[-clip, clip]``."""

    mean: np.ndarray
    std: np.ndarray
    clip: float


def export_policy(model: ModelSource, out: FilePath, vec_normalize: FilePath | None = None) -> None:
    """Write the Q-network of ``model``, with all scaling of its observations.

    :param model: A DQN, its file, or a run's directory, which stands for its best model.
    :param out: A .json file, for an MLP, or an .onnx file, for any network.
    :param vec_normalize: The saved ``VecNormalize`` that the model trained under, or ``"none"``. It is required unless
        the model's files show which applies.
    """
    out = Path(out).expanduser()
    if out.suffix not in (".json", ".onnx"):
        raise ValueError(f"out={str(out)!r} must end in .json or .onnx.")
    check_output(out, "export")
    if out.suffix == ".onnx":
        require_extra("onnx", "ONNX export", "onnx", "onnxscript")
        content = _serialize_onnx(*load_dqn(model, vec_normalize))
    else:
        content = json.dumps(describe_mlp(*load_dqn(model, vec_normalize)), separators=(",", ":")).encode()
    write_bytes(out, content)


def load_dqn(source: ModelSource, vec_normalize: FilePath | None = None) -> tuple[DQN, dict[str | None, Scaling]]:
    """Return the DQN and ``VecNormalize``'s scaling of each observation key. Raise if an export would be wrong."""
    model_file = None
    model = source if isinstance(source, BaseAlgorithm) else load_model(model_file := find_model_file(source))
    if not isinstance(model, DQN):
        raise ValueError(
            f"Only a DQN or a subclass can be exported, because an export computes Q-values. This model's policy is "
            f"{type(model.policy).__name__}."
        )
    if overrides_action_selection(model.policy):
        raise ValueError(f"{type(model.policy).__name__} overrides action selection, which an export cannot reproduce.")
    if isinstance(model, LessonDQN) and overrides_method(model, LessonDQN, "q_values"):
        raise ValueError(f"{type(model).__name__} overrides q_values, which an export cannot reproduce.")
    if invalid := [name for name, tensor in model.q_net.state_dict().items() if not tensor.isfinite().all()]:
        raise ValueError(f"model.q_net has NaN or infinity in {invalid[0]}. Export an earlier model, such as the best.")
    if _uses_normalize_observation(model, model_file):
        raise ValueError(
            f"{model_file or 'The model'} trained under NormalizeObservation, whose statistics cannot be exported. "
            "Train with VecNormalize or scale_inputs=True instead."
        )
    return model, _get_scalings(load_statistics(model, model_file, vec_normalize, strict=True), model.observation_space)


def _uses_normalize_observation(model: DQN, model_file: Path | None) -> bool:
    models: list[BaseAlgorithm] = [model]
    # In a run of release 0.2.0, only the best model records it.
    directory = model_file and find_run_directory(model_file)
    if directory and (best_file := directory / "best_model.zip") != model_file and best_file.is_file():
        models.append(load_model(best_file))
    return any(OBSERVATIONS in get_training_statistics(candidate) for candidate in models)


def _get_scalings(normalizer: VecNormalize | None, space: spaces.Space) -> dict[str | None, Scaling]:
    if normalizer is None or not normalizer.norm_obs:
        return {}
    statistics: dict[Any, Any] = (
        normalizer.obs_rms if isinstance(normalizer.obs_rms, dict) else {None: normalizer.obs_rms}
    )
    model_spaces, normalizer_spaces = _get_subspaces(space), _get_subspaces(normalizer.observation_space)
    if any(model_spaces.get(key) != normalizer_spaces[key] for key in statistics):
        raise ValueError(
            f"vec_normalize has the observation space {normalizer.observation_space}, and the model {space}. "
            "It is another model's, or training reshaped the normalised observations, which cannot be exported."
        )
    return {
        key: Scaling(moments.mean, np.sqrt(moments.var + normalizer.epsilon), normalizer.clip_obs)
        for key, moments in statistics.items()
    }


def describe_mlp(model: DQN, scalings: dict[str | None, Scaling]) -> dict[str, Any]:
    """Return the content of a JSON export, from the results of :func:`load_dqn`."""
    try:
        spec = read_network(model.q_net)
    except UnsupportedNetworkError as cause:
        raise ValueError(f"A JSON export takes only plain MLPs, and here {cause}. Export to an .onnx file.") from None
    scales = [1.0] * (len(spec.layers) - 1) + [spec.scale_outputs.unit.item() if spec.scale_outputs else 1.0]
    return {
        "format": FORMAT,
        "inputs": [_describe_input(part) for part in spec.inputs],
        "first_action": int(model.action_space.start),  # type: ignore[attr-defined]
        "masked": getattr(model, "masked", False),
        "scaling": list(_describe_stages(spec, scalings)),
        "layers": [
            _describe_weights(linear, scale) | {"layer_norm": norm and _describe_weights(norm) | {"eps": norm.eps}}
            for (linear, norm), scale in zip(spec.layers, scales, strict=True)
        ],
        "activation": spec.activation,
        "negative_slope": spec.negative_slope,
        "dueling": spec.dueling is not None,
        "atoms": _to_list(spec.expectation.atoms) if spec.expectation else None,
    }


def _describe_input(part: InputSpec) -> dict[str, Any]:
    one_hot = bool(part.classes.any())
    return {
        "key": part.key,
        "shape": list(map(int, part.space.shape or ())),
        "classes": part.classes.tolist() if one_hot else None,
        "first": np.ravel(part.space.start).tolist() if one_hot else None,  # type: ignore[attr-defined]
        "image": is_image_space(part.space),
    }


def _describe_stages(spec: MLPSpec, scalings: dict[str | None, Scaling]) -> Iterator[dict[str, Any]]:
    """Yield each scaling of the inputs before the first layer, in order."""
    start = 0
    for part in spec.inputs:
        width = int(np.maximum(part.classes, 1).sum())
        if part.key in scalings:
            yield _describe_stage(start, *scalings[part.key])
        if part.is_image:
            yield _describe_stage(start, np.zeros(width), np.full(width, 255), np.inf)
        start += width
    if spec.scale_inputs:
        mean, std = spec.scale_inputs.scaling.cpu().numpy()
        yield _describe_stage(0, mean, std, spec.scale_inputs.clip)


def _describe_stage(start: int, mean: np.ndarray, std: np.ndarray, clip: float) -> dict[str, Any]:
    return {
        "start": start,
        "centre": mean.ravel().tolist(),
        "spread": std.ravel().tolist(),
        "clip": float(clip) if clip < np.inf else None,
    }


def _describe_weights(layer: nn.Linear | nn.LayerNorm, scale: float = 1.0) -> dict[str, Any]:
    return {"weight": _to_list(layer.weight * scale), "bias": _to_list(layer.bias * scale)}


def _to_list(values: Tensor) -> list[Any]:
    """Return ``values`` with only the digits that float32 has, which halves the file."""
    return values.detach().float().cpu().numpy().astype(str).astype(float).tolist()


def _get_subspaces(space: spaces.Space) -> dict[str | None, spaces.Space]:
    """Return the entries of a ``Dict`` space, or any other space under the key ``None``."""
    return dict(space.items()) if isinstance(space, spaces.Dict) else {None: space}


class _QFunction(nn.Module):
    """Map one tensor of raw observations per observation key to Q-values."""

    def __init__(self, model: DQN, scalings: dict[str | None, Scaling]) -> None:
        super().__init__()
        self.network = deepcopy(model.q_net).cpu()
        self.subspaces, self.scalings = _get_subspaces(model.observation_space), scalings

    def forward(self, inputs: list[th.Tensor]) -> th.Tensor:
        observations = {
            key: self._preprocess_input(key, values) for key, values in zip(self.subspaces, inputs, strict=True)
        }
        return self.network(observations.get(None, observations))

    def _preprocess_input(self, key: str | None, values: th.Tensor) -> th.Tensor:
        if key in self.scalings:
            mean, std, clip = self.scalings[key]
            dtype = th.promote_types(values.dtype, th.float32)
            return ((values.to(dtype) - th.tensor(mean, dtype=dtype)) / th.tensor(std, dtype=dtype)).clamp(-clip, clip)
        start = getattr(self.subspaces[key], "start", 0)  # SB3 one-hot encodes discrete values from 0.
        return values - th.tensor(start) if np.any(start) else values


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Hide the exporter's warnings, which concern torch's internals and the absence of torchvision."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _serialize_onnx(model: DQN, scalings: dict[str | None, Scaling]) -> bytes:
    """Return an ONNX model that maps a batch of raw observations, of any size, to ``q_values``."""
    function = _QFunction(model, scalings).eval()
    # torch.export would treat a batch size of 0 or 1 as a constant.
    example = [th.as_tensor(np.zeros((2, *(space.shape or ())), space.dtype)) for space in function.subspaces.values()]
    try:
        with _suppress_warnings():
            program = th.export.export(
                function, (example,), dynamic_shapes=([{0: th.export.Dim.DYNAMIC}] * len(example),), strict=False
            )
            converted = th.onnx.export(
                program,
                input_names=["observations" if key is None else f"observations.{key}" for key in function.subspaces],
                output_names=["q_values"],
                dynamic_shapes=([{0: "batch"}] * len(example),),
                opset_version=OPSET_VERSION,
                verbose=False,
            )
    except Exception as error:  # Tracing runs the user's forward pass.
        raise ValueError(f"torch cannot convert the Q-network to ONNX: {summarize_error(error)}") from error
    assert converted is not None
    onnx_model = converted.model
    onnx_model.producer_name, onnx_model.producer_version = GENERATOR, None
    onnx_model.metadata_props["first_action"] = str(model.action_space.start)  # type: ignore[attr-defined]
    onnx_model.metadata_props["masked"] = str(getattr(model, "masked", False)).lower()
    for node in onnx_model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of this machine.
    return converted.model_proto.SerializeToString()
