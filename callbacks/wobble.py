"""Measure wobble, the drops of a learning curve from its peak, during training or afterwards."""

import html
import math
import warnings
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .best_model import BestModelCallback
from .support.base import TopLevelCallback, require_step_locals
from .support.checks import check_integer
from .support.dip_finder import DipFinder
from .support.episodes import EpisodeTracker
from .support.logs import flush_tensorboard, log_scalars

# A dip ends when at most this fraction of its depth remains. It is just over 0.1, so that a curve of
# integers never equals it, which would leave the result to rounding.
RECOVERY_FRACTION = 0.100_001
MIN_VALUE_COUNT = 11  # No ordering of fewer values is statistically significant.
MAX_DIPS_SHOWN = 20


class Dip(NamedTuple):
    """A drop that exceeds the curve's noise. Positions are indices into the curve, from 0.

    :param start: The first low value.
    :param detected: The value with which the drop became significant.
    :param recovery: Where the moving mean had regained 90% of the depth; None while it has not. If it took a
        longer segment to detect the dip, the mean of that segment must have recovered too.
    :param level: The moving mean just before the start.
    :param depth: How far the moving mean has been below ``level``.
    """

    start: int
    detected: int
    recovery: int | None
    level: float
    depth: float


@dataclass(frozen=True)
class WobbleReport:
    """The wobble of one curve; ``str()`` formats it as text.

    :param count: The values in the curve.
    :param window: The values in the moving mean.
    :param peak: The highest moving mean. Until a window is full it is the mean so far, and NaN for an empty curve.
    :param final: The last moving mean.
    :param max_drawdown: The furthest that the moving mean has been below its running peak, noise included.
    :param dips: The drops that exceed the noise, in order.
    :param unit: What one value is called.
    """

    count: int
    window: int
    peak: float
    final: float
    max_drawdown: float
    dips: list[Dip]
    unit: str = "episode"

    def __str__(self) -> str:
        return self.describe()

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self.describe())}</pre>"

    def describe(self, timesteps: Sequence[int] | np.ndarray | None = None) -> str:
        """Format the report as text.

        :param timesteps: The environment step of each value, to name beside each position.
        """

        def format_position(index: int) -> str:
            return f"{self.unit} {index:,}" + ("" if timesteps is None else f" (step {timesteps[index]:,})")

        if self.count < self.window:
            return f"Too few {self.unit}s to measure wobble: {self.count}, with a window of {self.window}."
        if self.dips:
            verdict = f"{_format_count(len(self.dips), 'dip')} beyond the noise:"
        elif self.count < max(MIN_VALUE_COUNT, 1.5 * self.window):
            verdict = f"Too few {self.unit}s to tell a dip from noise."
        else:
            verdict = "No dip stands out from the noise."
        lines = [
            f"{_format_count(self.count, self.unit)}, moving mean of {self.window}: peak {_format_number(self.peak)}, "
            f"final {_format_number(self.final)}, largest drawdown {_format_number(self.max_drawdown)}.",
            verdict,
        ]
        for dip in sorted(sorted(self.dips, key=lambda dip: -dip.depth)[:MAX_DIPS_SHOWN]):
            end = "not recovered" if dip.recovery is None else f"recovered at {format_position(dip.recovery)}"
            depth, level = _format_number(dip.depth), _format_number(dip.level)
            lines.append(f"  {format_position(dip.start)}: fell {depth} from {level}, {end}")
        if len(self.dips) > MAX_DIPS_SHOWN:
            lines.append(f"  and {len(self.dips) - MAX_DIPS_SHOWN:,} shallower")
        return "\n".join(lines)


class _Trough(NamedTuple):
    """A dip as the mean of ``span`` values shows it."""

    span: int
    level: float
    depth: float


class WobbleMeter:
    """Receive a curve one value at a time, and track its moving mean, running peak, drawdown and dips.

    :param window: The values in the moving mean.
    """

    def __init__(self, window: int) -> None:
        self.window = check_integer("window", window)
        self.mean = self.peak = math.nan
        self.max_drawdown = 0.0
        self.dips: list[Dip] = []
        self.in_dip = False
        self._finder = DipFinder(self.window)
        self.values: array[float] = self._finder.values
        self._total = 0.0
        self._earliest = self.window
        self._segment = _Trough(self.window, 0.0, 0.0)

    def add(self, value: float) -> Dip | None:
        """Add the next value, and return the dip that it reveals, if any."""
        values, window = self.values, self.window
        if not math.isfinite(value):
            raise ValueError(f"returns[{len(values)}] must be finite, got {value}. Remove or correct it.")
        self._finder.append_value(value)
        n = len(values)
        if n % window == 0:  # Recompute the sum periodically, so that rounding errors do not accumulate.
            self._total = math.fsum(values[-window:])
        else:
            self._total += value - values[-window - 1] if n > window else value
        # An incomplete window sets no peak; otherwise one high first return would.
        self.mean = mean = self._total / (window if n > window else n)
        if n <= window or mean > self.peak:
            self.peak = mean
        elif self.peak - mean > self.max_drawdown:
            self.max_drawdown = self.peak - mean
        if self.in_dip:
            self._update_dip(n)
        elif drop := self._finder.find_drop(self._earliest):
            return self._open_dip(drop.start, max(drop.span, window), n)
        return None

    def add_all(self, values: Iterable[float]) -> None:
        """Add many values."""
        curve = np.array(list(values), float)
        if curve.ndim != 1:
            raise ValueError(f"returns must have one number per episode, got shape {curve.shape}. Average its rows.")
        for value in curve.tolist():
            self.add(value)

    def make_report(self, unit: str = "episode") -> WobbleReport:
        """Describe the curve so far."""
        return WobbleReport(len(self.values), self.window, self.peak, self.mean, self.max_drawdown, [*self.dips], unit)

    def _open_dip(self, start: int, span: int, n: int) -> Dip | None:
        windowed, segment = (self._measure_trough(start, length, n) for length in (self.window, span))
        # On a steeply rising curve, the mean need not have dropped at all.
        if min(windowed.depth, segment.depth) <= 1e-9 * abs(segment.level - self.values[0]):
            return None
        self.in_dip, self._segment = True, segment
        self.dips.append(Dip(start, n - 1, None, windowed.level, windowed.depth))
        return self.dips[-1]

    def _measure_trough(self, start: int, span: int, n: int) -> _Trough:
        level = self._finder.get_mean(start, span)
        return _Trough(span, level, level - min(self._finder.get_mean(stop, span) for stop in range(start + 1, n + 1)))

    def _update_dip(self, n: int) -> None:
        """Deepen the dip, or end it. Noise alone would end a shallow one if only the window had to recover."""
        dip, segment = self.dips[-1], self._segment
        shortfall = dip.level - self._finder.get_mean(n, self.window)
        long_shortfall = segment.level - self._finder.get_mean(n, segment.span)
        if long_shortfall > segment.depth:
            self._segment = segment._replace(depth=long_shortfall)
        if shortfall > dip.depth:
            self.dips[-1] = dip._replace(depth=shortfall)
        elif shortfall <= RECOVERY_FRACTION * dip.depth and long_shortfall <= RECOVERY_FRACTION * segment.depth:
            self.dips[-1] = dip._replace(recovery=n - 1)
            self.in_dip, self._earliest = False, n


def measure_wobble(returns: Iterable[float], window: int = 25, *, unit: str = "episode") -> WobbleReport:
    """Measure the peak, drawdown and dips of a learning curve.

    :param returns: One return per episode, or one score per evaluation, in order and not smoothed.
    :param window: The values in the moving mean.
    :param unit: What the report calls one value.
    """
    meter = WobbleMeter(window)
    meter.add_all(returns)
    return meter.make_report(unit)


class WobbleCallback(TopLevelCallback):
    """Log the moving mean, peak, drawdown and dips of a run under ``wobble/``, and keep them in ``report``.

    :param window: The episodes, or evaluations, in the moving mean.
    :param evaluations: Measure this callback's greedy scores instead of the training returns. Pass both to ``learn``.
    :param on_dip: Called with each new dip. As with any SB3 callback, returning False stops training.
    :param earlier_returns: The returns or scores from before a resume. They count in the report, but are not logged
        again and do not call ``on_dip``.
    :param prefix: The prefix of every tag. Two of these callbacks in one run need different ones.
    :param verbose: 1 prints the report when training ends.
    """

    read_only = True

    def __init__(
        self,
        window: int = 25,
        evaluations: BestModelCallback | None = None,
        on_dip: Callable[[Dip], bool | None] | None = None,
        *,
        earlier_returns: Iterable[float] = (),
        prefix: str = "wobble/",
        verbose: int = 0,
    ) -> None:
        super().__init__(verbose)
        if evaluations is not None and not hasattr(evaluations, "evaluations"):
            raise TypeError(f"evaluations must be a BestModelCallback, got a {type(evaluations).__name__}.")
        if on_dip is not None and not callable(on_dip):
            raise TypeError(f"on_dip must be a function that takes the dip, got {on_dip!r}.")
        self.evaluations = evaluations
        self.on_dip = on_dip
        self.read_only = self.read_only and on_dip is None
        self.prefix = prefix
        self._meter = WobbleMeter(window)
        self._meter.add_all(earlier_returns)
        self._episodes = EpisodeTracker()
        self._evaluations_read = 0

    @property
    def report(self) -> WobbleReport:
        """The wobble so far, over every ``learn`` call that this callback has run in."""
        return self._meter.make_report("episode" if self.evaluations is None else "evaluation")

    def _on_training_start(self) -> None:
        super()._on_training_start()
        if self.evaluations is None:
            require_step_locals("WobbleCallback", self.model)
            self._episodes.start(self.model)
        elif getattr(self.evaluations, "model", None) is not self.model:
            raise ValueError(
                "The BestModelCallback in evaluations= is not running. Pass both: callback=[best, wobble]."
            )

    def _on_step(self) -> bool:
        continue_training = True
        if self.evaluations is None:
            for episode in self._episodes.step(self.locals):
                continue_training &= self._add_value(episode.reward, self.num_timesteps)
        else:
            while self._evaluations_read < len(self.evaluations.evaluations):
                timestep, score = self.evaluations.evaluations[self._evaluations_read]
                self._evaluations_read += 1
                continue_training &= self._add_value(score, timestep)
        return continue_training

    def _on_training_end(self) -> None:
        if self.evaluations is not None:
            # Its last evaluation is still to come if it is later in the list. It ignores the second call.
            self.evaluations.on_training_end()
            self._on_step()
        flush_tensorboard(self.logger)
        if self.verbose:
            print(self.report)

    def _add_value(self, value: float, timestep: int) -> bool:
        """Add one return or score, and return whether training should continue."""
        if not math.isfinite(value):
            warnings.warn(f"WobbleCallback skips a non-finite return of {value}.", RuntimeWarning, stacklevel=1)
            return True
        meter = self._meter
        dip = meter.add(value)
        if len(meter.values) >= meter.window:
            scalars = {
                "mean": meter.mean,
                "peak": meter.peak,
                "drawdown": meter.peak - meter.mean,
                "max_drawdown": meter.max_drawdown,
                "dips": len(meter.dips),
                "dip_depth": meter.dips[-1].depth if meter.in_dip else 0.0,
            }
            log_scalars(self.logger, {self.prefix + name: scalar for name, scalar in scalars.items()}, timestep)
        result = self.on_dip(dip) if dip and self.on_dip else None
        return result is None or bool(result)


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _format_number(value: float) -> str:
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"
