"""Open a model that holds code which another version of Python compiled.

SB3 stores a lambda, or a class of the script's, as bytecode. Running another version's bytecode crashes the
interpreter, so none is ever built. The definition of the same name in today's script replaces it, or else a
function that says what is missing.
"""

import base64
import io
import pickle
import re
import sys
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

PYTHON = "{}.{}".format(*sys.version_info)
_QUALIFIED_NAME = 12  # its index among the arguments of a code object


def find_other_python(archive: zipfile.ZipFile) -> str | None:
    """Return the version of Python that saved a model, unless it is this one or the file does not say."""
    text = archive.read("system_info.txt").decode() if "system_info.txt" in archive.namelist() else ""
    found = re.search(r"Python: (\d+\.\d+)", text)
    return found[1] if found and found[1] != PYTHON else None


def find_replacements(stored: Mapping[str, Any], python: str, fallbacks: Mapping[str, object]) -> dict[str, object]:
    """Return a value for each of a model's ``stored`` attributes that holds code.

    :param fallbacks: Values for those whose code the script does not have by name.
    """
    found = {}
    for name, entry in stored.items():
        content = base64.b64decode(entry.get(":serialized:", "")) if isinstance(entry, dict) else b""
        if b"CodeType" in content:
            unpickler = CodeFreeUnpickler(content, name, python)
            value = unpickler.load()
            found[name] = fallbacks.get(name, value) if unpickler.missing else value
    return found


class CodeFreeUnpickler(pickle.Unpickler):
    """Unpickles the attribute ``attribute``, with our own functions for those with which cloudpickle builds code.

    :ivar missing: The names of the classes and functions that could not be found.
    """

    def __init__(self, content: bytes, attribute: str, python: str) -> None:
        super().__init__(io.BytesIO(content))
        self.attribute, self.python = attribute, python
        self.missing: list[str] = []

    def find_class(self, module: str, name: str) -> object:
        substitutes = {
            "_builtin_type": self._get_builtin_type,
            "_make_function": self._find_function,
            "_make_skeleton_class": self._find_class_by_name,
            "_function_setstate": lambda function, _: function,
            "_class_setstate": lambda cls, _: cls,
        }
        return (
            substitutes[name]
            if module.startswith("cloudpickle") and name in substitutes
            else super().find_class(module, name)
        )

    def _get_builtin_type(self, name: str) -> object:
        substitutes = {"CodeType": lambda *parts: str(parts[_QUALIFIED_NAME]), "LambdaType": self._find_function}
        return substitutes.get(name) or super().find_class("types", name)

    def _find_function(self, name: str, namespace: dict[str, str], *_: object) -> object:
        return getattr(sys.modules.get(namespace.get("__name__", "")), name, None) or self._make_stub(name)

    def _find_class_by_name(
        self, _metaclass: type, name: str, _bases: object, namespace: dict[str, str], *_: object
    ) -> object:
        if found := getattr(sys.modules.get(namespace.get("__module__", "__main__")), name, None):
            return found
        return type(name, (), dict.fromkeys(["__init__", "__call__"], staticmethod(self._make_stub(name))))

    def _make_stub(self, name: str) -> Callable[..., float]:
        self.missing.append(name)
        is_rate = self.attribute in ("learning_rate", "lr_schedule")
        fix = "learning_rate=..." if is_rate else f"custom_objects={{{self.attribute!r}: ...}}"
        advice = "Define it in your script, or pass" if name.isidentifier() else "Pass"
        problem = (
            f"This model's {self.attribute} holds {name}, whose code was saved by Python {self.python} and cannot "
            f"run on {PYTHON}. {advice} {fix} to load."
        )

        def raise_missing(*arguments: object, **_: object) -> float:
            # SB3 asks for the first rate to build an optimiser, whose stored state then replaces it.
            if is_rate and arguments == (1,):
                return 0.0
            raise ValueError(problem)

        return raise_missing
