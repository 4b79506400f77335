"""Serialize what cloudpickle and SB3's ``save`` cannot: lazy annotations, and dicts whose keys are not strings.

The output refers to nothing in this package, so plain ``pickle.loads`` and stock SB3 read it.
"""

import base64
import io
import json
import pickle
from annotationlib import Format, ForwardRef, call_evaluate_function, get_annotations
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any, TypeAliasType, TypeVar

import cloudpickle
from stable_baselines3.common import save_util
from stable_baselines3.common.base_class import BaseAlgorithm

from .isolation import ScopedPatch

_SB3_SERIALIZER = ScopedPatch({(save_util, "data_to_json"): lambda _original, data: encode_attributes(data)})


class Pickler(cloudpickle.Pickler):
    """A cloudpickle pickler that accepts any annotation. Subclass it to add reducers."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._visited_aliases: set[TypeAliasType] = set()

    @classmethod
    def dumps(cls, value: object) -> bytes:
        """Return the pickle of ``value``."""
        cls(file := io.BytesIO()).dump(value)
        return file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ForwardRef):  # It holds every global of its module.
            return ForwardRef, (value.__forward_arg__,)
        if isinstance(value, TypeAliasType):  # The default is a reference to its module, which may be __main__.
            if value in self._visited_aliases:  # Pickle memoizes a finished object, so this alias is recursive.
                return ForwardRef, (value.__name__,)
            self._visited_aliases.add(value)
            return TypeAliasType, (value.__name__, call_evaluate_function(value.evaluate_value, Format.FORWARDREF))
        try:
            if isinstance(value, TypeVar):
                return self.dispatch_table[TypeVar](value)
            return super().reducer_override(value)
        except NameError:  # An annotation or a bound names an import under TYPE_CHECKING.
            if isinstance(value, TypeVar):
                return TypeVar, (value.__name__,)
            return super().reducer_override(_copy_with_string_annotations(value))


def patch_sb3_serializer() -> AbstractContextManager[None]:
    """Make ``BaseAlgorithm.save`` use :class:`Pickler` in the block. SB3 has no parameter for this."""
    return _SB3_SERIALIZER.activate()


def serialize_model(model: BaseAlgorithm) -> bytes:
    """Return the zip archive that ``model.save`` writes. Raise ``TypeError`` if an attribute cannot be pickled."""
    with patch_sb3_serializer():
        model.save(buffer := io.BytesIO())
    return buffer.getvalue()


def encode_attributes(attributes: dict[str, Any]) -> str:
    """Return a model's attributes in the JSON format of SB3's ``data`` entry."""
    return json.dumps({name: encode_attribute(name, value) for name, value in attributes.items()}, indent=4)


def encode_attribute(name: str, value: object) -> Any:
    """Return ``value`` if JSON preserves it, or else its pickle with a readable summary of its fields."""
    if _is_json_value(value):
        return value
    try:
        payload = Pickler.dumps(value)
    except (TypeError, ValueError, RuntimeError, pickle.PicklingError) as error:
        raise TypeError(
            f"Cannot save the model's attribute {name!r}, of type {type(value).__name__}: {error}. Remove what "
            f"cannot be pickled, or add {name!r} to the list that the model's _excluded_save_params() returns."
        ) from error
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    summary = {key: item if _is_json_value(item) else str(item) for key, item in fields.items() if isinstance(key, str)}
    return {":type:": str(type(value)), ":serialized:": base64.b64encode(payload).decode(), **summary}


def _is_json_value(value: object, max_depth: int = 20) -> bool:
    """JSON would turn an integer key into a string, and a ``defaultdict`` into a ``dict``."""
    if type(value) is dict and all(isinstance(key, str) for key in value):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return max_depth > 0 and all(_is_json_value(item, max_depth - 1) for item in value)
    return value is None or isinstance(value, str | int | float)


def _copy_with_string_annotations(function: FunctionType) -> FunctionType:
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    for name in "__name__", "__qualname__", "__module__", "__doc__", "__kwdefaults__", "__dict__":
        setattr(copy, name, getattr(function, name))
    copy.__annotations__ = get_annotations(function, format=Format.STRING)
    return copy
