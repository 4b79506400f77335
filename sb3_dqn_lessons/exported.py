"""Use an exported policy with NumPy alone."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

FORMAT = 2
type Observations = ArrayLike | Mapping[str, ArrayLike]


class ExportedPolicy:
    """The network in a file of ``dqn-lessons export``.

    :param path: The JSON file, or its contents as ``json.load`` gives them.
    """

    def __init__(self, path: str | os.PathLike[str] | dict[str, Any]) -> None:
        try:
            content = path if isinstance(path, dict) else json.loads(Path(path).read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is corrupt, or is not JSON. Make one with `dqn-lessons export MODEL`.") from error
        if not isinstance(content, dict) or not content.keys() >= {"format", "layers"}:
            raise ValueError(f"{path} is not an exported policy. Make one with `dqn-lessons export MODEL`.")
        if content["format"] > FORMAT:
            raise ValueError(f"{path} has format {content['format']}, which needs a newer sb3-dqn-lessons.")
        self.content: dict[str, Any] = content
        self._inputs = content["inputs"] if content["format"] > 1 else [_migrate_input(content)]
        self._layers = [
            (np.array(layer["weight"]), np.array(layer["bias"]), layer.get("layer_norm")) for layer in content["layers"]
        ]

    def q_values(self, observations: Observations, action_masks: ArrayLike | None = None) -> np.ndarray:
        """Return a row of Q-values for each raw observation. Column i is the action ``first_action + i``.

        :param action_masks: Illegal actions get minus infinity.
        """
        content = self.content
        x = np.concatenate([_encode_input(part, observations) for part in self._inputs], axis=1)
        for stage in content["scaling"]:
            scaled, limit = x[:, stage.get("start", 0) :][:, : len(stage["centre"])], stage["clip"] or np.inf
            scaled[:] = np.clip((scaled - stage["centre"]) / stage["spread"], -limit, limit)
        for weight, bias, norm in self._layers[:-1]:
            x = x @ weight.T + bias
            if norm:
                x = (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + norm["eps"])
                x = x * norm["weight"] + norm["bias"]
            is_tanh = content["activation"] == "tanh"
            x = np.tanh(x) if is_tanh else np.where(x < 0, content.get("negative_slope", 0) * x, x)
        x = x @ self._layers[-1][0].T + self._layers[-1][1]

        atoms = content["atoms"]
        x = x.reshape(len(x), -1, len(atoms) if atoms else 1)
        if content["dueling"]:
            x = x[:, -1:] + x[:, :-1] - x[:, :-1].mean(axis=1, keepdims=True)
        exponentials = np.exp(x - x.max(axis=2, keepdims=True))
        q_values = exponentials @ atoms / exponentials.sum(axis=2) if atoms else x[:, :, 0]
        if action_masks is None:
            return q_values
        return np.where(np.reshape(action_masks, q_values.shape), q_values, -np.inf)

    def actions(self, observations: Observations, action_masks: ArrayLike | None = None) -> np.ndarray:
        """Return the greedy action for each raw observation. A policy that trained with masks needs them."""
        if action_masks is None and self.content.get("masked"):
            raise ValueError("action_masks=None, but the policy was trained with masked=True. Pass the legal actions.")
        q_values = self.q_values(observations, action_masks)
        if (has_no_action := (q_values == -np.inf).all(axis=1)).any():
            raise ValueError(f"action_masks allows no action in row {has_no_action.argmax()}.")
        return q_values.argmax(axis=1) + self.content["first_action"]


def _encode_input(part: dict[str, Any], observations: Observations) -> np.ndarray:
    """Return the network's inputs for one observation, or one entry of a dict of them, with a row for each."""
    if part["key"] is not None and not (isinstance(observations, Mapping) and part["key"] in observations):
        raise ValueError(f"observations must be a dict with the key {part['key']!r}, got {observations!r:.80}.")
    values = np.array(observations if part["key"] is None else observations[part["key"]], float)  # type: ignore[index]
    shape = tuple(part["shape"])
    if part["image"] and values.shape[-3:] != shape and values.ndim >= 3:
        values = np.moveaxis(values, -1, -3)  # SB3 moves an image's channels to the front
    if (part["image"] and values.shape[-3:] != shape) or values.size % math.prod(shape):
        raise ValueError(f"observations must have the shape {shape}, got {values.shape}.")
    values = values.reshape(-1, math.prod(shape))
    if not part["classes"]:
        return values
    columns = [
        column[:, None] == first + np.arange(n)
        for column, first, n in zip(values.T, part["first"], part["classes"], strict=True)
    ]
    if not all(column.any(axis=1).all() for column in columns):
        raise ValueError(f"observations must be in {part['classes']} classes from {part['first']}, got {values}.")
    return np.concatenate(columns, axis=1, dtype=float)


def _migrate_input(content: dict[str, Any]) -> dict[str, Any]:
    input_count, first = len(content["layers"][0]["weight"][0]), content["first_observation"]
    if first is None:
        return {"key": None, "shape": [input_count], "classes": None, "image": False}
    return {"key": None, "shape": [], "classes": [input_count], "first": [first], "image": False}
