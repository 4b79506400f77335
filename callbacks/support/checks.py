"""Validate arguments and environments."""

import math
from numbers import Integral, Real


def check_integer(name: str, value: object, minimum: float = 1, maximum: float = math.inf) -> int:
    """Return ``value`` as an ``int``, or raise ``ValueError``. ``5e3`` is accepted, and ``True`` is not."""
    if isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value) and value % 1 == 0:
        number = int(value) if isinstance(value, Integral) else int(float(value))
        if minimum <= number <= maximum:
            return number
    bounds = f" of at least {minimum}" if minimum > -math.inf else ""
    if maximum < math.inf:
        bounds = f" from {minimum:,} to {maximum:,}"
    raise ValueError(f"{name} must be an integer{bounds}, got {value!r}.")


def reject_four_value_step(error: BaseException) -> None:
    """Raise a ``ValueError`` that explains ``error``, if it came from unpacking the result of an old Gym ``step``."""
    if isinstance(error, ValueError) and "unpack (expected 5, got 4)" in str(error):
        raise ValueError(
            "The environment's step() returned 4 values, as in the old Gym API. Return (observation, reward, "
            "terminated, truncated, info), or wrap the environment in shimmy's GymV21CompatibilityV0."
        ) from error
