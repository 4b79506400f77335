"""Check and log the results of updates, and keep a run's logs in one directory."""

import math
import warnings
from collections.abc import Callable
from pathlib import Path

from stable_baselines3.common.logger import Logger, configure

from .interfaces import Scalar


def check_loss(loss: float, step: int) -> None:
    """Raise ``FloatingPointError`` if an engine has reported an update that was not finite."""
    if not math.isfinite(loss):
        raise FloatingPointError(
            f"The loss or its gradient became NaN or infinite at step {step}, and that update was not applied. Lower "
            "learning_rate, set max_grad_norm, or set scale_rewards and scale_inputs."
        )


def check_support(excess: Scalar, support: tuple[float, float]) -> None:
    """Warn if C51's targets have left a fixed ``support`` by more than rounding."""
    if excess > 1e-3:
        warnings.warn(
            f"Returns fall outside support={support} and are being clipped, so the Q-values will be wrong. Widen it, "
            "or set support=None to have it follow the rewards.",
            RuntimeWarning,
            stacklevel=2,
        )


def reopen_logger(directory: str, tensorboard_log: str, name: str, verbose: int) -> Logger | None:
    """Return a logger that continues in ``directory``, if that is a run of ``name`` in ``tensorboard_log``.

    SB3 would continue in the highest-numbered directory, whichever run that is.
    """
    if Path(directory.rpartition("_")[0]) != Path(tensorboard_log, name):
        return None
    return configure(directory, ["stdout", "tensorboard"] if verbose else ["tensorboard"])


def dump_without_clearing(logger: Logger, dump_logs: Callable[[], None]) -> None:
    """Write the pending values, and leave them readable on ``logger``, as they are after SB3's ``learn``."""
    tables: list[dict] = [logger.name_to_value, logger.name_to_count, logger.name_to_excluded]
    pending = [dict(table) for table in tables]
    dump_logs()
    for table, values in zip(tables, pending, strict=True):
        table.update(values)
