"""Compile a function once per install, for the one signature that its annotations give."""

import hashlib
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any, cast, get_type_hints

import numba
import numpy as np
from numba import types
from numba.core import event
from numba.extending import register_jitable

from .. import rules

Vector = Annotated[np.ndarray, types.float32[::1]]
Matrix = Annotated[np.ndarray, types.float32[:, ::1]]
Cube = Annotated[np.ndarray, types.float32[:, :, ::1]]
Strided = Annotated[np.ndarray, types.float32[:, :]]
ReadOnlyMatrix = Annotated[np.ndarray, types.Array(types.float32, 2, "C", readonly=True)]
Doubles = Annotated[np.ndarray, types.float64[::1]]
Indices = Annotated[np.ndarray, types.int64[::1]]
Table = Annotated[np.ndarray, types.int64[:, ::1]]
Masks = Annotated[np.ndarray, types.boolean[:, ::1]]
Single = Annotated[np.float32, types.float32]
_SCALARS: dict[object, types.Type] = {int: types.int64, float: types.float64, bool: types.boolean}
Random = Annotated[np.random.Generator, numba.typeof(np.random.default_rng())]

DISABLED: bool = bool(numba.config.DISABLE_JIT)  # type: ignore[attr-defined]
# Full fast-math would let the compiler assume that NaN and infinity never occur, and delete our checks for them.
_FAST_MATH = {"contract", "reassoc", "nsz"}

# Numba notices an edit only in a function's own file, but the code of all these can end up inside it.
_SOURCES = [*sorted(Path(__file__).parent.glob("*.py")), Path(rules.__file__)]
_SOURCE_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:8]


for _, _rule in inspect.getmembers(rules, inspect.isfunction):
    # With no fast-math, a rule rounds here exactly as it does in NumPy.
    register_jitable(fastmath=False, error_model="numpy")(_rule)


@cache
def _print_compile_notice() -> None:
    print("sb3-dqn-lessons: compiling, which takes up to a minute and is needed once per install.", file=sys.stderr)


class _CompileListener(event.Listener):
    def on_start(self, event: event.Event) -> None:
        _print_compile_notice()

    def on_end(self, event: event.Event) -> None:
        pass


def get_numba_type(hint: type) -> types.Type:
    """Return the Numba type of an annotation: a number, one of the arrays above, or a named tuple of those."""
    if metadata := getattr(hint, "__metadata__", None):
        return metadata[0]
    return _SCALARS.get(hint) or types.BaseTuple.from_types(_get_argument_types(hint), hint)


def _get_argument_types(annotated: object) -> tuple[types.Type, ...]:
    hints = get_type_hints(annotated, include_extras=True)
    return tuple(get_numba_type(hint) for name, hint in hints.items() if name != "return")


def compiled[Function: Callable[..., object]](function: Function) -> Function:
    """Compile ``function`` now, or load it from Numba's cache. No shape or setting compiles it again.

    One whose name starts with an underscore can be called only from compiled code, which makes it quicker to build.
    """
    if DISABLED:
        return function
    function.__qualname__ += f"_{_SOURCE_DIGEST}"  # names the cache file
    inner = function.__name__.startswith("_")
    options: dict[str, Any] = {"no_cpython_wrapper": inner, "no_cfunc_wrapper": True}
    dispatcher = numba.njit(function, fastmath=_FAST_MATH, error_model="numpy", **options)
    with suppress(RuntimeError):  # neither the install nor the user's cache directory can be written
        dispatcher.enable_caching()
    with event.install_listener("numba:compile", _CompileListener()):
        dispatcher.compile(_get_argument_types(function))
    dispatcher.disable_compile()
    return cast(Function, dispatcher)


def skip_type_check[Function: Callable[..., object]](function: Function) -> Function:
    """Return a :func:`compiled` function without the check of its arguments' types, which costs more than a small call.

    The caller must then be sure of each array's dtype, dimensions and layout.
    """
    return function if DISABLED else function.overloads[function.signatures[0]].entry_point  # type: ignore[attr-defined]
